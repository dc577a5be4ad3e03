/* The compiler table for NVIDIA: NVRTC, from CUDA 12.0 on.
 *
 * Loading NVRTC takes far longer than a cache hit, so it is identified from its files and loaded only to
 * compile. */
#include "backend/backend.h"
#include "backend/exit_gate.h"
#include "backend/library.h"
#include "backend/rtc.h"
#include "base/error.h"
#include "base/util.h"

#include <dlfcn.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OLDEST_VERSION = 12000, FIRST_WITH_MINIMAL = 12040, FIRST_WITH_OWN_CACHE = 12090 };

static km_rtc nvrtc;

/* The NVRTC of the environment's PyTorch, so that the kmint program warms with the one that a server will
 * use. torch/version.py has a line such as `cuda: Optional[str] = '12.8'`. */
static const char *used_by_pytorch(const char *site_packages) {
    char path[PATH_MAX], line[256];
    snprintf(path, sizeof path, "%s/torch/version.py", site_packages);
    FILE *file = fopen(path, "re");
    if (!file)
        return NULL;
    long major = 0;
    while (major == 0 && fgets(line, sizeof line, file))
        if (strncmp(line, "cuda", 4) == 0)
            major = strtol(line + strcspn(line, "0123456789"), NULL, 10);
    fclose(file);
    return major == 12 ? "libnvrtc.so.12" : major == 13 ? "libnvrtc.so.13" : NULL;
}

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
    .wanted_in = used_by_pytorch,
};

static km_compiler_info installed;
static km_build_id installed_id;
static km_once opened = KM_ONCE, loaded = KM_ONCE;
static int loaded_version;

static int folder_length(void) {
    return (int)(strrchr(installed.path, '/') - installed.path);
}

static kmint_status bind_functions(void *library, km_rtc *rtc) {
    const km_symbol symbols[] = {
        {"nvrtcGetErrorString", &rtc->error_text},  {"nvrtcCreateProgram", &rtc->create},
        {"nvrtcDestroyProgram", &rtc->destroy},     {"nvrtcCompileProgram", &rtc->compile},
        {"nvrtcGetProgramLogSize", &rtc->log_size}, {"nvrtcGetProgramLog", &rtc->log},
        {"nvrtcGetCUBINSize", &rtc->code_size},     {"nvrtcGetCUBIN", &rtc->code},
    };
    *(void **)&rtc->set_flow_callback = dlsym(library, "nvrtcSetFlowCallback"); /* from 12.8 on */
    return km_library_bind(&search, library, symbols, KM_COUNT(symbols));
}

/* Writes at most four. */
static void add_common_options(const char **options, bool built_in) {
    /* A file in the working folder could otherwise reach the code but not the key. */
    *options++ = "--no-source-include";
    /* NVRTC's own cache initialises the driver, after which a forked child cannot use the GPU. */
    if (loaded_version >= FIRST_WITH_OWN_CACHE)
        *options++ = "--no-cache";
    /* This leaves out textures and the device runtime, which no template uses. A user's kernel may. */
    if (loaded_version >= FIRST_WITH_MINIMAL && built_in)
        *options++ = "--minimal";
    /* NVRTC would lift the whole process's limit on the stack while it parses. No template needs that. */
    if (built_in)
        *options = "--modify-stack-limit=false";
}

/* Up to NVRTC 13.0, a library's first compile replaces three signals' handlers while it parses, and puts them
 * back with signal(). That loses their flags: SA_SIGINFO goes, and SA_RESTART keeps Ctrl-C from interrupting
 * a read. Two libraries that do so at once put back each other's handlers. So each one first compiles an
 * empty program, alone, before any other thread can use it. */
static void compile_first_program(const km_rtc *rtc) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static const int signals[] = {SIGINT, SIGTERM, SIGXFSZ};
    struct sigaction before[KM_COUNT(signals)], after;
    const char *options[KM_RTC_MAX_OPTIONS] = {0};
    add_common_options(options, true);
    km_buffer code = {0}, log = {0};

    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < KM_COUNT(signals); i++)
        sigaction(signals[i], NULL, &before[i]);
    km_rtc_compile(rtc, &(km_unit){0}, options, &code, &log);
    /* Another handler is one that the program has installed meanwhile. */
    for (size_t i = 0; i < KM_COUNT(signals); i++)
        if (sigaction(signals[i], NULL, &after) == 0 && after.sa_handler == before[i].sa_handler)
            sigaction(signals[i], &before[i], NULL);
    pthread_mutex_unlock(&mutex);

    km_buffer_free(&code);
    km_buffer_free(&log);
}

static kmint_status load(void) {
    void *library;
    int (*nvrtc_version)(int *major, int *minor);
    KM_TRY(km_library_load(&search, installed.path, &library));
    KM_TRY(km_library_bind(&search, library, &(km_symbol){"nvrtcVersion", &nvrtc_version}, 1));
    KM_TRY(bind_functions(library, &nvrtc));
    int major = 0, minor = 0;
    nvrtc_version(&major, &minor);
    loaded_version = 1000 * major + 10 * minor;

    /* NVRTC opens libnvrtc-builtins by its bare name, which fails in a folder off the loader's path. */
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%.*s/libnvrtc-builtins.so.%d.%d", folder_length(), installed.path, major,
             minor);
    dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    compile_first_program(&nvrtc);
    return KMINT_OK;
}

/* The version in the file name of libnvrtc-builtins, or 0 unless NVRTC's folder has exactly one. */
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

/* A CUDA 12 driver cannot load NVRTC 13's code. Without NVRTC 12, such a host can still warm for others. */
static kmint_status locate(char path[PATH_MAX]) {
    km_library_search only_12 = search;
    only_12.names = (const char *const[]){"libnvrtc.so.12", NULL};
    only_12.wanted_in = NULL;
    if (km_cuda_version() / 1000 == 12 && km_library_locate(&only_12, path) == KMINT_OK)
        return KMINT_OK;
    return km_library_locate(&search, path);
}

static kmint_status find(void) {
    KM_TRY(locate(installed.path));
    installed.version = version_by_name();
    if (installed.version == 0) {
        KM_TRY(km_once_run(&loaded, load));
        installed.version = loaded_version;
    }
    const int major = installed.version / 1000, minor = installed.version % 1000 / 10;
    if (installed.version < OLDEST_VERSION)
        return km_fail(KMINT_ERROR_NO_COMPILER, "%s is NVRTC %d.%d, which is too old; %s", installed.path,
                       major, minor, search.advice);
    /* Updates within a release report one version and make different code. */
    installed_id = km_file_build_id(installed.path);
    snprintf(installed.build, sizeof installed.build, "nvrtc %d.%d %s", major, minor, installed_id.hex);
    return KMINT_OK;
}

static kmint_status open_nvrtc(const km_compiler_info **info) {
    *info = &installed;
    return km_once_run(&opened, find);
}

/* NVRTC parses one program at a time, under a lock that a second copy of the library does not share. */
struct km_compiler_copy {
    km_rtc rtc;
    void *library;
    int file;
};

static void close_copy(km_compiler_copy *copy) {
    if (copy->library && km_exit_gate_enter() == KMINT_OK) {
        dlclose(copy->library);
        km_exit_gate_leave();
    }
    if (copy->file >= 0)
        close(copy->file);
    free(copy);
}

static km_compiler_copy *open_copy(void) {
    km_compiler_copy *copy = calloc(1, sizeof *copy);
    if (!copy)
        return NULL;
    char path[PATH_MAX];
    copy->file = km_library_copy(installed.path, path);
    /* An upgrade may have replaced the file, and code is stored under the build that was found at first. */
    const bool same_build = copy->file >= 0 && strcmp(km_file_build_id(path).hex, installed_id.hex) == 0;
    if (same_build && km_exit_gate_enter() == KMINT_OK) {
        km_library_load(&search, path, &copy->library);
        km_exit_gate_leave();
    }
    if (!copy->library || bind_functions(copy->library, &copy->rtc) != KMINT_OK) {
        close_copy(copy);
        return NULL;
    }
    compile_first_program(&copy->rtc);
    return copy;
}

static kmint_status compile(const km_unit *unit, km_buffer *code, km_buffer *log) {
    const km_compiler_info *info;
    KM_TRY(open_nvrtc(&info));
    KM_TRY(km_once_run(&loaded, load));

    char architecture[64];
    snprintf(architecture, sizeof architecture, "--gpu-architecture=%s", unit->arch->name);
    const char *options[KM_RTC_MAX_OPTIONS] = {architecture, "--ptxas-options=-v"};
    add_common_options(options + 2, unit->built_in);
    const int result =
        km_rtc_compile(unit->compiler_copy ? &unit->compiler_copy->rtc : &nvrtc, unit, options, code, log);
    if (result == KM_RTC_INVALID_OPTION)
        return km_fail(KMINT_ERROR_COMPILE, "NVRTC %d.%d (%s) cannot compile for %s; install a newer one: %s",
                       info->version / 1000, info->version % 1000 / 10, info->path, unit->arch->name,
                       km_buffer_text(log));
    return km_rtc_status(&nvrtc, result, unit, log, "entry function '", "'");
}

const km_compiler km_nvrtc = {
    .name = "NVRTC",
    .options = (const char *const[]){"--std=c++17", "--device-as-default-execution-space", NULL},
    .compiles_in_parallel = true,
    .open = open_nvrtc,
    .compile = compile,
    .open_copy = open_copy,
    .close_copy = close_copy,
};
