#include "unit/cache_support.h"
#include "jit/user/source.h"

#include <pthread.h>
#include <signal.h>
#include <sqlite3.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

km_path km_test_path(const char *name) {
    km_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", km_test_folder(), name);
    return path;
}

static pthread_mutex_t warnings_mutex = PTHREAD_MUTEX_INITIALIZER;
static km_buffer warnings;
static int warning_count;

static void keep_warning(void *user, kmint_log_level level, const char *line) {
    (void)user, (void)level;
    pthread_mutex_lock(&warnings_mutex);
    km_buffer_printf(&warnings, "%s\n", line);
    warning_count++;
    pthread_mutex_unlock(&warnings_mutex);
}

const char *km_warnings(void) {
    return km_buffer_text(&warnings);
}

int km_warning_count(void) {
    return warning_count;
}

void km_forget_warnings(void) {
    km_buffer_free(&warnings);
    warning_count = 0;
}

void km_assert_one_warning(const char *part) {
    cr_assert(warning_count == 1 && strstr(km_warnings(), part), "expected one warning with \"%s\", got:\n%s",
              part, km_warnings());
    km_forget_warnings();
}

km_settings km_cache_settings(const char *name) {
    static km_path folder;
    folder = km_test_path(name);
    const kmint_options options = {.size = sizeof options,
                                   .cache = folder.text,
                                   .packs = "",
                                   .remote = "",
                                   .cache_bytes = 1 << 30,
                                   .compile = KMINT_COMPILE_ON_MISS,
                                   .log_level = KMINT_LOG_WARNING,
                                   .log = keep_warning};
    km_settings settings;
    KM_ASSERT_OK(km_settings_read(&options, &settings));
    return settings;
}

km_jit *km_jit_of(km_settings settings) {
    km_jit *jit;
    KM_ASSERT_OK(km_jit_open_with(&settings, &jit));
    return jit;
}

void km_tiny_unit(int number, const char *target, km_unit *unit) {
    const kmint_kernel_source source = {
        .size = sizeof source,
        .name = "tiny",
        .text = "#include \"step.h\"\nextern \"C\" __global__ void tiny(int *out) { *out = NUMBER * STEP; }",
        .constants = &(kmint_constant){"NUMBER", number},
        .constant_count = 1,
        .headers = &(kmint_header){"step.h", "#define STEP 3"},
        .header_count = 1,
    };
    const km_arch *arch;
    KM_ASSERT_OK(km_arch_find(target, &arch));
    KM_ASSERT_OK(km_unit_from_source(&source, arch, unit));
}

km_request km_request_for(const km_unit *unit) {
    return (km_request){
        .unit = unit, .key = km_unit_key(unit), .problem = "{\"op\": \"kernel\", \"name\": \"tiny\"}"};
}

km_fetched km_fetch(km_jit *jit, km_request request) {
    km_buffer code = {0};
    km_fetched fetched;
    fetched.status = km_jit_fetch(jit, &request, &code, &fetched.origin);
    fetched.digest = km_checksum(code.data, code.size);
    km_buffer_free(&code);
    return fetched;
}

static km_fetched fetch_tiny(km_jit *jit, int number, bool must_store) {
    km_unit unit;
    km_tiny_unit(number, "sm_90a", &unit);
    km_request request = km_request_for(&unit);
    request.must_store = must_store;
    const km_fetched fetched = km_fetch(jit, request);
    km_unit_free(&unit);
    return fetched;
}

km_fetched km_fetch_tiny(km_jit *jit, int number) {
    return fetch_tiny(jit, number, false);
}

km_fetched km_warm_tiny(km_jit *jit, int number) {
    return fetch_tiny(jit, number, true);
}

void km_assert_from(km_fetched fetched, km_origin expected, int line) {
    if (fetched.status != KMINT_OK || fetched.origin != expected)
        cr_assert_fail("line %d: status %d, origin %d, expected origin %d; last error: %s; warnings: %s",
                       line, fetched.status, fetched.origin, expected, kmint_last_error(), km_warnings());
}

kmint_stats km_stats_of(const km_jit *jit) {
    kmint_stats stats = {.size = sizeof stats};
    km_jit_stats(jit, &stats);
    return stats;
}

km_path km_bake_tiny_pack(const char *name, int count) {
    enum { MOST = 8 };
    cr_assert_leq(count, MOST);
    km_buffer sealed[MOST] = {0};
    km_record records[MOST];
    km_jit *jit = km_jit_of(km_cache_settings("bakery"));
    for (int i = 0; i < count; i++) {
        km_unit unit;
        km_origin origin;
        km_tiny_unit(i, "sm_90a", &unit);
        const km_request request = km_request_for(&unit);
        KM_ASSERT_OK(km_jit_fetch_record(jit, &request, &sealed[i], &records[i], &origin));
        km_unit_free(&unit);
    }
    km_jit_close(jit);
    const km_path path = km_test_path(name);
    km_write_pack_of(path.text, records, (size_t)count);
    for (int i = 0; i < count; i++)
        km_buffer_free(&sealed[i]);
    return path;
}

km_record km_made_up_record(int number, size_t code_bytes) {
    static km_buffer code;
    code.size = 0;
    memset(km_buffer_extend(&code, code_bytes), number, code_bytes);
    return (km_record){.key = km_checksum(&number, sizeof number),
                       .compiler_version = 13000,
                       .compiler = "made up",
                       .target = "sm_90a",
                       .function = "kernel",
                       .problem = "{}",
                       .options = "",
                       .source = "",
                       .headers = "",
                       .code = code.data,
                       .code_size = code_bytes};
}

km_outcome km_find_made_up(km_store *store, int number) {
    km_buffer sealed = {0};
    km_record record;
    const km_query query = {.key = km_checksum(&number, sizeof number)};
    const km_outcome outcome = km_store_find(store, &query, &sealed, &record);
    km_buffer_free(&sealed);
    return outcome;
}

km_buffer km_read_bytes(const char *path) {
    km_buffer bytes = {0};
    struct stat status;
    FILE *file = fopen(path, "rb");
    cr_assert(file && fstat(fileno(file), &status) == 0, "cannot read %s", path);
    const size_t size = (size_t)status.st_size;
    cr_assert_eq(fread(km_buffer_extend(&bytes, size), 1, size, file), size);
    fclose(file);
    return bytes;
}

void km_write_bytes(const char *path, const void *bytes, size_t size) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(bytes, 1, size, file) != size || fclose(file) != 0)
        cr_assert_fail("cannot write %s", path);
}

bool km_file_holds(const char *path, const km_buffer *bytes) {
    km_buffer now = km_read_bytes(path);
    const bool same = now.size == bytes->size && memcmp(now.data, bytes->data, now.size) == 0;
    km_buffer_free(&now);
    return same;
}

void km_run_sql(const char *path, const char *sql) {
    sqlite3 *db;
    cr_assert_eq(sqlite3_open(path, &db), SQLITE_OK);
    const int result = sqlite3_exec(db, sql, NULL, NULL, NULL);
    cr_assert_eq(result, SQLITE_OK, "%s: %s", sql, sqlite3_errmsg(db));
    sqlite3_close(db);
}

pid_t km_fork_child(void) {
    const pid_t child = fork();
    if (child < 0)
        cr_assert_fail("cannot fork");
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

int km_exit_status_of(pid_t child) {
    int status;
    return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

void *km_shared_memory(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert_neq(memory, MAP_FAILED);
    return memory;
}
