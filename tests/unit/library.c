/* Finding and identifying vendors' libraries. */
#include "backend/library.h"

#include "backend/backend.h"
#include "support/fake_cuda/state.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const km_library_search search = {
    .title = "the sample",
    .variable = "SAMPLE",
    .names = (const char *const[]){"libsample.so.2", "libsample.so.1", NULL},
    .wheels = (const char *const[]){"vendor/lib", NULL},
    .folders = (const char *const[]){"$SAMPLE_HOMES/lib64", NULL},
    .advice = "install it",
    .missing = KMINT_ERROR_NO_COMPILER,
};

static void run_in_folder(const char *script) {
    cr_assert_eq(chdir(km_test_folder()), 0);
    cr_assert_eq(system(script), 0);
}

static void assert_found(const km_library_search *wanted, const char *part) {
    char path[PATH_MAX];
    KM_ASSERT_OK(km_library_locate(wanted, path));
    cr_assert(strstr(path, part), "found %s, not %s", path, part);
}

Test(library, is_found_in_a_toolkit_a_conda_prefix_or_a_wheel) {
    run_in_folder("for file in kit/lib64/libsample.so.1 kit/lib64/libsample.so.2 conda/lib/libsample.so.1 "
                  "venv/lib/python3.12/site-packages/vendor/lib/libsample.so.1 pinned.so; "
                  "do install -D /dev/null $file; done");
    char path[PATH_MAX];
    KM_ASSERT_FAILS(km_library_locate(&search, path), KMINT_ERROR_NO_COMPILER,
                    "the sample (libsample.so.2) was not found; install it");
    setenv("SAMPLE_HOMES", "none::kit", 1);
    assert_found(&search, "/kit/lib64/libsample.so.2");
    setenv("CONDA_PREFIX", "conda", 1);
    assert_found(&search, "/conda/lib/");
    setenv("VIRTUAL_ENV", "venv", 1);
    assert_found(&search, "/site-packages/vendor/lib/");
    setenv("SAMPLE", "./pinned.so", 1);
    assert_found(&search, "/pinned.so");

    setenv("SAMPLE", "./absent.so", 1);
    KM_ASSERT_FAILS(km_library_locate(&search, path), KMINT_ERROR_NO_COMPILER, "SAMPLE is \"./absent.so\"");
}

Test(library, a_loaded_copy_comes_first) {
    run_in_folder("install -D /dev/null kit/lib64/libcuda.so.1");
    setenv("SAMPLE_HOMES", "kit", 1);
    km_library_search driver = search;
    driver.names = (const char *const[]){"libcuda.so.1", NULL};
    assert_found(&driver, "/kit/");
    km_fake_cuda_install();
    assert_found(&driver, "/fake_cuda/");
}

Test(library, a_build_is_known_by_its_contents) {
    run_in_folder("cp '" KM_FAKE_CUDA_DIR "/libcuda.so.1' copy; seq 99999 >a; cp a b; seq 2 100000 >c");
    const km_build_id original = km_file_build_id(KM_FAKE_CUDA_DIR "/libcuda.so.1"),
                      copy = km_file_build_id("copy"), other = km_file_build_id("/proc/self/exe"),
                      a = km_file_build_id("a"), b = km_file_build_id("b"), c = km_file_build_id("c");
    cr_assert_eq(strlen(original.hex), 40);
    cr_assert_str_eq(original.hex, copy.hex);
    cr_assert_str_neq(original.hex, other.hex);
    cr_assert_str_eq(a.hex, b.hex);
    cr_assert_str_neq(a.hex, c.hex);
}

Test(library, another_library_is_not_taken_for_nvrtc) {
    setenv("KMINT_NVRTC", "libm.so.6", 1);
    const km_compiler_info *info;
    KM_ASSERT_FAILS(km_nvrtc.open(&info), KMINT_ERROR_NO_COMPILER, "lacks nvrtcVersion");
}

Test(library, nvrtc_is_identified_without_being_loaded) {
    const km_compiler_info *info;
    KM_ASSERT_OK(km_nvrtc.open(&info));
    cr_assert_null(dlopen(info->path, RTLD_LAZY | RTLD_NOLOAD));

    int (*version)(int *, int *), major, minor;
    *(void **)&version = dlsym(dlopen(info->path, RTLD_LAZY), "nvrtcVersion");
    cr_assert_eq(version(&major, &minor), 0);
    cr_assert_eq(info->version, 1000 * major + 10 * minor);
}

/* A virtual environment that has NVRTC 12.8 and 13.0, and PyTorch for the given CUDA. */
static void install_both(const char *cuda) {
    setenv("CUDA", cuda, 1);
    run_in_folder(
        "mkdir -p venv/lib/python3.12/site-packages/torch && cd venv/lib/python3.12/site-packages && "
        "for file in cu13/lib/libnvrtc.so.13 cu13/lib/libnvrtc-builtins.so.13.0 "
        "cuda_nvrtc/lib/libnvrtc.so.12 cuda_nvrtc/lib/libnvrtc-builtins.so.12.8; "
        "do install -D /dev/null nvidia/$file; done; "
        "printf \"__version__ = '2.8.0'\\ncuda: Optional[str] = $CUDA\\n\" >torch/version.py");
    setenv("VIRTUAL_ENV", "venv", 1);
    unsetenv("KMINT_NVRTC");
    unsetenv("CONDA_PREFIX");
}

static int chosen_under_driver(int version) {
    km_fake_cuda *fake = km_fake_cuda_install();
    fake->version = version;
    const km_compiler_info *info;
    KM_ASSERT_OK(km_nvrtc.open(&info));
    cr_assert_eq(fake->inits, 0, "choosing a compiler initialised the driver");
    return info->version;
}

Test(library, of_two_nvrtcs_pytorchs_is_taken_before_it_is_loaded) {
    install_both("'12.8'");
    cr_assert_eq(chosen_under_driver(13000), 12080);
}

Test(library, of_two_nvrtcs_the_newer_is_taken_otherwise) {
    install_both("None");
    cr_assert_eq(chosen_under_driver(13000), 13000);
}

Test(library, of_two_nvrtcs_a_cuda_12_driver_gets_its_own) {
    install_both("'13.0'");
    cr_assert_eq(chosen_under_driver(12040), 12080);
}
