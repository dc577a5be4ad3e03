/* The compiler table for NVIDIA: NVRTC, from CUDA 12.0 on.
 *
 * Loading NVRTC takes far longer than a cache hit, so it is identified from its files and loaded only to
 * compile. */
#include "backend/backend.h"
#include "backend/library.h"
#include "base/error.h"
#include "base/util.h"

#include <dlfcn.h>
#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_MEMORY = 1, INVALID_OPTION = 5 };
enum { OLDEST_VERSION = 12000, FIRST_WITH_OWN_CACHE = 12090 };

static struct {
    int (*version)(int *major, int *minor);
    const char *(*error_text)(int result);
    int (*create)(void **program, const char *source, const char *name, int header_count,
                  const char *const *texts, const char *const *names);
    int (*destroy)(void **program);
    int (*compile)(void *program, int option_count, const char *const *options);
    int (*log_size)(void *program, size_t *size);
    int (*log)(void *program, char *text);
    int (*code_size)(void *program, size_t *size);
    int (*code)(void *program, char *bytes);
} nvrtc;

static const km_symbol symbols[] = {
    {"nvrtcVersion", &nvrtc.version},        {"nvrtcGetErrorString", &nvrtc.error_text},
    {"nvrtcCreateProgram", &nvrtc.create},   {"nvrtcDestroyProgram", &nvrtc.destroy},
    {"nvrtcCompileProgram", &nvrtc.compile}, {"nvrtcGetProgramLogSize", &nvrtc.log_size},
    {"nvrtcGetProgramLog", &nvrtc.log},      {"nvrtcGetCUBINSize", &nvrtc.code_size},
    {"nvrtcGetCUBIN", &nvrtc.code},
};

static const km_library_search search = {
    .title = "NVRTC",
    .variable = "KMINT_NVRTC",
    .names = (const char *const[]){"libnvrtc.so.13", "libnvrtc.so.12", NULL},
    .wheels = (const char *const[]){"nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", NULL},
    .folders = (const char *const[]){"$LD_LIBRARY_PATH", "$CUDA_HOME/lib64", "$CUDA_PATH/lib64",
                                     "/usr/local/cuda/lib64", "/opt/cuda/lib64", NULL},
    .advice = "run `pip install nvidia-cuda-nvrtc` in the active environment, or set KMINT_NVRTC to the "
              "path of libnvrtc from CUDA 12 or 13",
    .missing = KMINT_ERROR_NO_COMPILER,
};

static km_compiler_info installed;
static km_outcome opened, loaded;
static int loaded_version;

static int folder_length(void) {
    return (int)(strrchr(installed.path, '/') - installed.path);
}

static kmint_status load(void) {
    void *library;
    KM_TRY(km_library_load(&search, installed.path, &library));
    KM_TRY(km_library_bind(&search, library, symbols, KM_COUNT(symbols)));
    int major = 0, minor = 0;
    nvrtc.version(&major, &minor);
    loaded_version = 1000 * major + 10 * minor;

    /* NVRTC opens this companion by its bare name, which fails in a folder off the loader's path. */
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%.*s/libnvrtc-builtins.so.%d.%d", folder_length(), installed.path, major,
             minor);
    dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    return KMINT_OK;
}

static void keep_load(void) {
    km_outcome_keep(&loaded, load());
}

static kmint_status load_once(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, keep_load);
    return km_outcome_report(&loaded);
}

/* The version in the name of the companion library, or 0 unless the folder has exactly one. */
static int version_by_name(void) {
    static const char prefix[] = "/libnvrtc.so.";
    const char *name = installed.path + folder_length();
    if (strncmp(name, prefix, sizeof prefix - 1) != 0)
        return 0;
    const int major = (int)strtol(name + sizeof prefix - 1, NULL, 10);
    char pattern[PATH_MAX + 64];
    snprintf(pattern, sizeof pattern, "%.*s/libnvrtc-builtins.so.%d.[0-9]", folder_length(), installed.path,
             major);
    glob_t matches = {0};
    glob(pattern, 0, NULL, &matches);
    const int version =
        matches.gl_pathc == 1 ? 1000 * major + 10 * (strrchr(matches.gl_pathv[0], '.')[1] - '0') : 0;
    globfree(&matches);
    return version;
}

static kmint_status find(void) {
    KM_TRY(km_library_locate(&search, installed.path));
    installed.version = version_by_name();
    if (installed.version == 0) {
        KM_TRY(load_once());
        installed.version = loaded_version;
    }
    const int major = installed.version / 1000, minor = installed.version % 1000 / 10;
    if (installed.version < OLDEST_VERSION)
        return km_fail(KMINT_ERROR_NO_COMPILER, "%s is NVRTC %d.%d, which is too old; %s", installed.path,
                       major, minor, search.advice);
    /* Updates within a release report one version and make different code. */
    snprintf(installed.build, sizeof installed.build, "nvrtc %d.%d %s", major, minor,
             km_file_build_id(installed.path).hex);
    return KMINT_OK;
}

static void find_once(void) {
    km_outcome_keep(&opened, find());
}

static kmint_status open_nvrtc(const km_compiler_info **info) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_once);
    *info = &installed;
    return km_outcome_report(&opened);
}

static int create_program(const km_unit *unit, void **program) {
    const size_t count = unit->header_count;
    const char **texts = calloc(2 * count + 1, sizeof *texts);
    if (!texts)
        return OUT_OF_MEMORY;
    const char **names = texts + count;
    for (size_t i = 0; i < count; i++) {
        texts[i] = unit->headers[i].text;
        names[i] = unit->headers[i].name;
    }
    const int result =
        nvrtc.create(program, km_buffer_text(&unit->source), "unit.cu", (int)count, texts, names);
    free(texts);
    return result;
}

static int compile_program(const km_unit *unit, void *program) {
    char architecture[64];
    snprintf(architecture, sizeof architecture, "--gpu-architecture=%s", unit->arch->name);
    /* Without --no-source-include, a file in the working folder could reach the code but not the key. */
    const char *options[KM_MAX_OPTIONS + 4] = {architecture, "--ptxas-options=-v", "--no-source-include"};
    int count = 3;
    /* NVRTC's own cache initialises the driver, after which a forked child cannot use the GPU. */
    if (loaded_version >= FIRST_WITH_OWN_CACHE)
        options[count++] = "--no-cache";
    for (size_t i = 0; unit->options[i]; i++)
        options[count++] = unit->options[i];
    return nvrtc.compile(program, count, options);
}

static void read_log(void *program, km_buffer *log) {
    size_t size = 0;
    nvrtc.log_size(program, &size);
    /* The size counts a final NUL, for which a buffer always has room. */
    char *text = size > 1 ? km_buffer_extend(log, size - 1) : NULL;
    if (text)
        nvrtc.log(program, text);
}

static int read_code(void *program, km_buffer *code) {
    size_t size = 0;
    const int result = nvrtc.code_size(program, &size);
    if (result != 0)
        return result;
    char *bytes = km_buffer_extend(code, size);
    return bytes ? nvrtc.code(program, bytes) : OUT_OF_MEMORY;
}

/* ptxas reports every kernel that it compiles. Catching a wrong name here keeps the code out of the cache. */
static kmint_status check_entry(const km_unit *unit, const km_buffer *log) {
    char report[320];
    snprintf(report, sizeof report, "entry function '%s'", unit->entry);
    if (strstr(km_buffer_text(log), report))
        return KMINT_OK;
    return km_fail(KMINT_ERROR_COMPILE, "the source defines no extern \"C\" __global__ function named %s",
                   unit->entry);
}

static kmint_status compile(const km_unit *unit, km_buffer *code, km_buffer *log) {
    const km_compiler_info *info;
    KM_TRY(open_nvrtc(&info));
    KM_TRY(load_once());

    void *program = NULL;
    int result = create_program(unit, &program);
    if (result == 0) {
        result = compile_program(unit, program);
        read_log(program, log);
        if (result == 0)
            result = read_code(program, code);
        nvrtc.destroy(&program);
    }

    if (result == OUT_OF_MEMORY || log->failed)
        return km_out_of_memory();
    if (result == INVALID_OPTION)
        return km_fail(KMINT_ERROR_COMPILE, "NVRTC %d.%d (%s) cannot compile for %s; install a newer one: %s",
                       info->version / 1000, info->version % 1000 / 10, info->path, unit->arch->name,
                       km_buffer_text(log));
    if (result != 0)
        return km_fail(KMINT_ERROR_COMPILE, "%s did not compile for %s (%s):\n%s", unit->entry,
                       unit->arch->name, nvrtc.error_text(result), km_buffer_text(log));
    return check_entry(unit, log);
}

const km_compiler km_nvrtc = {
    .name = "NVRTC",
    .options = (const char *const[]){"--std=c++17", "--device-as-default-execution-space", NULL},
    .open = open_nvrtc,
    .compile = compile,
};
