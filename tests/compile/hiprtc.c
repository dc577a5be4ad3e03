/* The hipRTC table, with the real compiler, and kmint's declarations of HIP against HIP's own. */
#include "support/hiprtc.h"

#include "jit/user/source.h"
#include "support/calls.h"
#include "support/test.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const kmint_constant seven = {"VALUE", 7};

static kmint_status compile(kmint_kernel_source source, const char *architecture, km_buffer *code) {
    km_need_hiprtc();
    const km_arch arch = {.name = architecture, .vendor = KM_AMD};
    km_unit unit;
    km_buffer log = {0};
    KM_ASSERT_OK(km_unit_from_source(&source, &arch, &unit));
    const kmint_status status = km_hiprtc.compile(&unit, code, &log);
    km_unit_free(&unit);
    km_buffer_free(&log);
    return status;
}

static void assert_refused(kmint_kernel_source source, const char *architecture, const char *message) {
    km_buffer code = {0};
    KM_ASSERT_FAILS(compile(source, architecture, &code), KMINT_ERROR_COMPILE, message);
    km_buffer_free(&code);
}

Test(hiprtc, output_is_reproducible) {
    km_buffer first = {0}, second = {0};
    KM_ASSERT_OK(compile(km_small_kernel(&seven), "gfx942", &first));
    setenv("TMPDIR", km_test_folder(), 1);
    KM_ASSERT_OK(compile(km_small_kernel(&seven), "gfx942", &second));
    cr_assert(first.size > 0 && first.size == second.size);
    cr_assert_arr_eq(first.data, second.data, first.size);
    km_buffer_free(&first);
    km_buffer_free(&second);
}

Test(hiprtc, failures_name_their_cause) {
    kmint_kernel_source source = km_small_kernel(&seven);
    assert_refused(source, "gfx9999", "cannot compile for gfx9999; install a newer one");
    source.name = "stor";
    assert_refused(source, "gfx90a", "no extern \"C\" __global__ function named stor");
    source.constant_count = 0;
    assert_refused(source, "gfx90a", "undeclared identifier 'VALUE'");
    setenv("TMPDIR", "/no/such/folder", 1);
    assert_refused(source, "gfx90a", "cannot write in \"/no/such/folder\"");
}

/* conda-forge's hipRTC comes without headers; KMINT_HIP_INCLUDE may name a folder that has them. */
Test(hiprtc, declarations_match_the_headers) {
    km_need_hiprtc();
    setenv("KM_SOURCE", KM_SOURCE_DIR, 1);
#define HEADERS "\"${KMINT_HIP_INCLUDE:-$KM_ROCM/include}\""
    if (system("test -f " HEADERS "/hip/hip_runtime_api.h") != 0)
        cr_skip_test("HIP's headers are not installed");
    cr_assert_eq(system("c++ -std=c++17 -fsyntax-only -isystem " HEADERS
                        " -isystem \"$KM_ROCM/include\" -I \"$KM_SOURCE/include\" -I \"$KM_SOURCE/src\""
                        " \"$KM_SOURCE/tests/compile/hip_declarations.cpp\""),
                 0);
}
