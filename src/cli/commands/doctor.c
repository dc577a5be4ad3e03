/* kmint doctor: what kmint finds on this machine, and what would keep it from working. Changes nothing. */
#include "base/error.h"
#include "base/util.h"
#include "cli/places.h"
#include "jit/packs.h"
#include "jit/user/source.h"
#include "manifest/stored.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct findings {
    km_buffer text;
    json_object *json;
    json_object *problems;
    const km_compiler_info *compilers[KM_AMD + 1]; /* by vendor; NULL if not installed */
    const km_arch *arch;                           /* of the GPU; NULL if there is none */
    int driver_version;
} findings;

#define say(f, label, format, ...) km_buffer_printf(&(f)->text, "%-9s " format "\n", label, __VA_ARGS__)

/* Records the thread's error message as something that the user must put right. */
static void note_problem(findings *f) {
    km_put_text(f->problems, NULL, kmint_last_error());
}

static void examine_compilers(findings *f) {
    static const char *const variables[] = {[KM_NVIDIA] = "KMINT_NVRTC", [KM_AMD] = "KMINT_HIPRTC"};
    json_object *all = km_put_object(f->json, "compilers");
    for (km_vendor vendor = 0; vendor < KM_COUNT(f->compilers); vendor++) {
        const km_compiler *compiler = km_compiler_for(vendor);
        json_object *json = km_put_object(all, compiler->name);
        const km_compiler_info *info = NULL;
        const bool found = compiler->open(&info) == KMINT_OK;
        km_put_flag(json, "found", found);
        if (found) {
            f->compilers[vendor] = info;
            km_put_text(json, "build", info->build);
            km_put_text(json, "path", info->path);
            say(f, compiler->name, "%s, at %s", info->build, info->path);
        } else {
            km_put_text(json, "reason", kmint_last_error());
            say(f, compiler->name, "%s", kmint_last_error());
            const char *path = getenv(variables[vendor]);
            if (path && path[0])
                note_problem(f);
        }
    }
}

static void examine_gpu(findings *f) {
    json_object *json = km_put_object(f->json, "gpu");
    const km_driver *driver = NULL;
    km_device device;
    const bool found = km_driver_find(&driver) == KMINT_OK && driver->describe(&device) == KMINT_OK;
    km_put_flag(json, "found", found);
    if (!found) {
        km_put_text(json, "reason", kmint_last_error());
        say(f, "GPU", "%s. Warming needs none: give --target", kmint_last_error());
        return;
    }
    f->arch = device.arch;
    f->driver_version = device.driver_version;
    char version[32];
    snprintf(version, sizeof version, "%d.%d", device.driver_version / 1000,
             device.driver_version % 1000 / 10);
    km_put_text(json, "name", device.name);
    km_put_text(json, "target", device.arch->name);
    km_put_count(json, "multiprocessors", (uint64_t)device.sms);
    km_put_text(json, "driver", version);
    say(f, "GPU", "%s (%s, %d multiprocessors), %s driver %s", device.name, device.arch->name, device.sms,
        driver->name, version);
}

/* Returns how reading the store went. */
static km_outcome examine_store(findings *f, const char *label, km_store *store, json_object *json) {
    km_store_totals totals = {0};
    const km_outcome outcome = km_store_total(store, &totals);
    km_put_text(json, "path", km_store_name(store));
    km_put_count(json, "kernels", (uint64_t)totals.kernels);
    km_put_count(json, "bytes", (uint64_t)totals.bytes);
    say(f, label, "%s: %" PRId64 " kernel%s, %.1f MiB", km_store_name(store), totals.kernels,
        km_plural((size_t)totals.kernels), (double)totals.bytes / (1 << 20));
    return outcome;
}

static kmint_status check_writable(const km_folder *folder) {
    if (!folder->path[0])
        return km_fail(KMINT_ERROR_CACHE, "there is no home folder for a cache; set KMINT_CACHE");
    char database[PATH_MAX];
    snprintf(database, sizeof database, "%s/" KM_STORE_FILE, folder->path);
    const int error = access(database, W_OK) != 0 && errno != ENOENT ? errno : km_folder_try_writing(folder);
    if (error == 0)
        return KMINT_OK;
    return km_fail(KMINT_ERROR_CACHE, "cannot write to %s: %s; %sset KMINT_CACHE to another folder",
                   folder->path, strerror(error),
                   error == ENOSPC || error == EDQUOT ? "make room, as with kmint prune, or " : "");
}

static void examine_cache(findings *f, const km_settings *settings, km_store *cache) {
    json_object *json = km_put_object(f->json, "cache");
    if (examine_store(f, "cache", cache, json) > KM_ABSENT ||
        (settings->may_compile && check_writable(km_store_folder(cache)) != KMINT_OK))
        note_problem(f);
    km_put_count(json, "cap_bytes", settings->cache_bytes);
    if (km_store_folder(cache)->diverted)
        say(f, "", "%s", "on this node, because the folder asked for is on a network file system");
}

static void note_pack_problem(const char *message, void *user) {
    const findings *f = user;
    km_put_text(f->problems, NULL, message);
}

static void examine_packs(findings *f, km_jit *jit) {
    json_object *packs = km_put_array(f->json, "packs");
    for (size_t i = 0; i < jit->pack_count; i++)
        examine_store(f, "pack", jit->packs[i], km_put_object(packs, NULL));
    km_jit_review_packs(jit, f->arch, f->driver_version, km_record_is_current, note_pack_problem, f);
}

static void examine_remote(findings *f, km_remote *remote) {
    km_put_text(f->json, "remote", remote ? km_remote_name(remote) : NULL);
    if (!remote)
        return;
    km_buffer sealed = {0};
    km_record record;
    const bool answers = km_remote_find(remote, &(km_query){0}, &sealed, &record) != KM_UNAVAILABLE;
    if (!answers)
        note_problem(f);
    say(f, "remote", "%s %s", km_remote_name(remote), answers ? "answers" : "does not answer");
    km_buffer_free(&sealed);
}

/* A compiler is found by its files. Only a compile shows that it loads, and knows this GPU. */
static void try_compiler(findings *f) {
    const km_compiler_info *compiler = f->compilers[f->arch->vendor];
    if (!km_driver_loads(f->driver_version, compiler->version)) {
        km_set_error(
            "this driver cannot load what %s compiles, which needs %s; update it, or use an older compiler",
            compiler->build, km_oldest_driver(f->arch->vendor, compiler->version).text);
        note_problem(f);
        return;
    }
    const kmint_kernel_source source = {sizeof source, "trial",
                                        .text = "extern \"C\" __global__ void trial() {}"};
    km_unit unit = {0};
    km_buffer code = {0}, log = {0};
    if (km_unit_from_source(&source, f->arch, &unit) != KMINT_OK ||
        km_compiler_for(f->arch->vendor)->compile(&unit, &code, &log) != KMINT_OK)
        note_problem(f);
    km_unit_free(&unit);
    km_buffer_free(&code);
    km_buffer_free(&log);
}

typedef struct usable_search {
    const findings *findings;
    bool in_pack;
    bool found;
} usable_search;

/* As a call would: a pack's code from any compiler that the driver loads, but the cache's only from the
 * installed one, if that suits the driver. */
static void look_for_usable(const km_row *row, void *user) {
    usable_search *search = user;
    const findings *f = search->findings;
    const km_arch *arch;
    if (search->found || !row->intact || km_arch_find(row->record.target, &arch) != KMINT_OK ||
        (f->arch && arch != f->arch))
        return;
    const km_compiler_info *compiler = f->compilers[arch->vendor];
    km_query query = {.key = row->record.key, .driver_version = f->driver_version};
    if (!search->in_pack && compiler && km_driver_loads(f->driver_version, compiler->version))
        query.compiler = compiler->build;
    search->found = km_query_judge(&query, &row->record) == KM_DONE && km_record_is_current(&row->record);
}

static bool has_usable_kernel(const findings *f, const km_jit *jit) {
    usable_search search = {.findings = f};
    for (size_t i = 0; i <= jit->pack_count && !search.found; i++) {
        search.in_pack = i < jit->pack_count;
        km_store_each(search.in_pack ? jit->packs[i] : jit->cache, "", look_for_usable, &search);
    }
    return search.found;
}

static kmint_status examine(findings *f, const km_settings *settings, km_jit *jit) {
    km_put_text(f->json, "version", kmint_version());
    km_put_count(f->json, "numerics_version", (uint64_t)kmint_numerics_version());
    say(f, "kmint", "%s, numerics version %d", kmint_version(), kmint_numerics_version());
    examine_compilers(f);
    examine_gpu(f);
    examine_cache(f, settings, jit->cache);
    if (km_require_named_packs(settings) != KMINT_OK)
        note_problem(f);
    examine_packs(f, jit);
    examine_remote(f, jit->remote);
    km_put_flag(f->json, "may_compile", settings->may_compile);
    say(f, "compiling", "%s",
        settings->compiles_ahead ? "on a miss, and ahead"
        : settings->may_compile  ? "on a miss"
                                 : "never");

    const bool has_compiler =
        f->arch ? f->compilers[f->arch->vendor] != NULL : f->compilers[KM_NVIDIA] || f->compilers[KM_AMD];
    const bool compiles = settings->may_compile && has_compiler;
    if (compiles && f->arch)
        try_compiler(f);
    if (!compiles && !jit->remote && !has_usable_kernel(f, jit)) {
        km_set_error("no stored kernel can be used here, and %s",
                     !settings->may_compile ? "KMINT_COMPILE forbids compiling"
                     : f->arch              ? "no compiler is installed for this GPU"
                                            : "no compiler is installed");
        note_problem(f);
    }
    return km_buffer_status(&f->text);
}

static kmint_status run(const km_args *args) {
    findings f = {.json = km_new_report()};
    f.problems = km_put_array(f.json, "problems");
    km_jit *jit = NULL;
    km_settings settings;
    kmint_status status = km_settings_read(&args->options, &settings);
    settings.mode = KM_STORE_FROZEN;
    if (status == KMINT_OK)
        status = km_jit_open_with(&settings, &jit);
    if (status == KMINT_OK)
        status = examine(&f, &settings, jit);
    const size_t problems = json_object_array_length(f.problems);
    for (size_t i = 0; i < problems; i++)
        say(&f, "problem", "%s", json_object_get_string(json_object_array_get_idx(f.problems, i)));
    if (status == KMINT_OK && args->json)
        km_print_report(json_object_get(f.json));
    else if (status == KMINT_OK)
        km_print_line(stdout, "%s%zu problem%s", f.text.data, problems, km_plural(problems));
    km_jit_close(jit);
    json_object_put(f.json);
    km_buffer_free(&f.text);
    return status == KMINT_OK && problems > 0
               ? km_fail(KMINT_ERROR_CACHE, "doctor found %zu problem%s", problems, km_plural(problems))
               : status;
}

const km_command km_command_doctor = {
    .name = "doctor",
    .summary = "Show the compilers, GPU and caches that kmint finds, and what is wrong",
    .takes = KM_TAKES_CACHE,
    .cache_role = KM_FOLLOWS_CALLS,
    .run = run,
};
