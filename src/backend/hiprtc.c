/* The compiler table for AMD: hipRTC, from ROCm 6.0 on. */
#include "backend/hip_api.h"
#include "backend/library.h"
#include "backend/rtc.h"
#include "base/error.h"
#include "base/util.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static km_rtc hiprtc;
static km_comgr_api comgr;

static const km_symbol hiprtc_symbols[] = {
    {"hiprtcGetErrorString", &hiprtc.error_text},  {"hiprtcCreateProgram", &hiprtc.create},
    {"hiprtcDestroyProgram", &hiprtc.destroy},     {"hiprtcCompileProgram", &hiprtc.compile},
    {"hiprtcGetProgramLogSize", &hiprtc.log_size}, {"hiprtcGetProgramLog", &hiprtc.log},
    {"hiprtcGetCodeSize", &hiprtc.code_size},      {"hiprtcGetCode", &hiprtc.code},
};

static const km_symbol comgr_symbols[] = {
    {"amd_comgr_get_isa_count", &comgr.isa_count},
    {"amd_comgr_get_isa_name", &comgr.isa_name},
};

#define ADVICE                                                                                               \
    "install ROCm 6.0 or newer, or conda-forge's hip-runtime-amd, or set KMINT_HIPRTC to the path of "       \
    "libhiprtc"

static const km_library_search hiprtc_search = {
    .title = "hipRTC",
    .variable = "KMINT_HIPRTC",
    .names = (const char *const[]){"libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so", NULL},
    .wheels = KM_ROCM_WHEELS,
    .folders = KM_ROCM_FOLDERS,
    .advice = ADVICE,
    .missing = KMINT_ERROR_NO_COMPILER,
};

static km_compiler_info installed;
static km_once opened = KM_ONCE;

/* hipRTC opens the code object manager by its bare name and crashes if that fails, so it is loaded first. */
static kmint_status find_comgr(void **library) {
    char folder[sizeof installed.path];
    snprintf(folder, sizeof folder, "%.*s", (int)(basename(installed.path) - installed.path), installed.path);
    const km_library_search search = {
        .title = "hipRTC's code object manager",
        .names = (const char *const[]){"libamd_comgr.so.3", "libamd_comgr.so.2", "libamd_comgr.so", NULL},
        .folders = (const char *const[]){folder, NULL},
        .advice = ADVICE,
        .missing = KMINT_ERROR_NO_COMPILER,
    };
    KM_TRY(km_library_open(&search, library));
    return km_library_bind(&search, *library, comgr_symbols, KM_COUNT(comgr_symbols));
}

/* hiprtcVersion says 9.0 in every release, and asking the runtime would start the GPU. The file's name has
 * the release, except in a Python wheel, where the name that the library answers to still has the major
 * version. */
static int release_of(void *library) {
    const char *numbers = strstr(basename(installed.path), ".so.");
    if (numbers) {
        char *end;
        const long major = strtol(numbers + strlen(".so."), &end, 10);
        return (int)(1000 * major + (*end == '.' ? 10 * strtol(end + 1, NULL, 10) : 0));
    }
    return dlopen("libhiprtc.so.7", RTLD_LAZY | RTLD_NOLOAD) == library ? 7000 : 6000;
}

static kmint_status find(void) {
    void *library, *comgr_library;
    KM_TRY(km_library_open(&hiprtc_search, &library));
    KM_TRY(km_library_bind(&hiprtc_search, library, hiprtc_symbols, KM_COUNT(hiprtc_symbols)));
    if (!realpath(km_library_path(library), installed.path))
        snprintf(installed.path, sizeof installed.path, "%s", km_library_path(library));
    installed.version = release_of(library);
    if (installed.version < 6000)
        return km_fail(KMINT_ERROR_NO_COMPILER, "%s is from ROCm %d, which is too old; " ADVICE,
                       installed.path, installed.version / 1000);
    KM_TRY(find_comgr(&comgr_library));
    snprintf(installed.build, sizeof installed.build, "hiprtc %d.%d %.20s%.20s", installed.version / 1000,
             installed.version % 1000 / 10, km_file_build_id(km_library_path(library)).hex,
             km_file_build_id(km_library_path(comgr_library)).hex);
    return KMINT_OK;
}

static kmint_status open_hiprtc(const km_compiler_info **info) {
    *info = &installed;
    return km_once_run(&opened, find);
}

/* hipRTC crashes on an architecture that it does not know. */
static kmint_status check_architecture(const km_arch *arch) {
    char wanted[64];
    snprintf(wanted, sizeof wanted, "amdgcn-amd-amdhsa--%s", arch->name);
    size_t count = 0;
    comgr.isa_count(&count);
    for (size_t i = 0; i < count; i++) {
        const char *name;
        if (comgr.isa_name(i, &name) == 0 && strcmp(name, wanted) == 0)
            return KMINT_OK;
    }
    return km_fail(KMINT_ERROR_COMPILE, "hipRTC %d.%d (%s) cannot compile for %s; install a newer one",
                   installed.version / 1000, installed.version % 1000 / 10, installed.path, arch->name);
}

/* hipRTC works in the folder that LLVM takes for temporary, and fails without a word if it cannot. */
static kmint_status check_temporary_folder(void) {
    static const char *const variables[] = {"TMPDIR", "TMP", "TEMP", "TEMPDIR"};
    const char *folder = NULL;
    for (size_t i = 0; !folder && i < KM_COUNT(variables); i++)
        folder = getenv(variables[i]);
    folder = folder ? folder : "/tmp";
    if (!folder[0] || access(folder, W_OK | X_OK) == 0)
        return KMINT_OK;
    return km_fail(KMINT_ERROR_COMPILE, "hipRTC cannot write in \"%s\"; TMPDIR must name a writable folder",
                   folder);
}

static kmint_status compile(const km_unit *unit, km_buffer *code, km_buffer *log) {
    const km_compiler_info *info;
    KM_TRY(open_hiprtc(&info));
    KM_TRY(check_architecture(unit->arch));
    KM_TRY(check_temporary_folder());
    char architecture[64];
    snprintf(architecture, sizeof architecture, "--offload-arch=%s", unit->arch->name);
    /* Every runtime from ROCm 6.0 on loads code objects of version 5. Newer compilers default to 6. */
    const char *const options[] = {architecture, "-mcode-object-version=5",
                                   "-Rpass-analysis=kernel-resource-usage", NULL};
    const int result = km_rtc_compile(&hiprtc, unit, options, code, log);
    return km_rtc_status(&hiprtc, result, unit, log, "Function Name: ", " ");
}

const km_compiler km_hiprtc = {
    .name = "hipRTC",
    /* Without -fuse-cuid=none, every compile names its symbols differently. */
    .options = (const char *const[]){"-std=c++17", "-O3", "-fuse-cuid=none", NULL},
    .open = open_hiprtc,
    .compile = compile,
};
