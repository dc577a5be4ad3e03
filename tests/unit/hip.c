/* The HIP driver table, over a fake runtime. */
#include "runtime/runtime.h"
#include "support/calls.h"
#include "support/fake_hip/state.h"
#include "support/hiprtc.h"
#include "support/test.h"

#include <dlfcn.h>
#include <stdlib.h>

/* The library takes the copy that is already loaded, once it has found no NVIDIA GPU. */
static km_fake_hip *install_fake(void) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    void *library = dlopen(KM_FAKE_HIP, RTLD_NOW);
    cr_assert_not_null(library, "%s", dlerror());
    return dlsym(library, "km_fake_hip_state");
}

Test(hip, the_device_chooses_the_target) {
    km_fake_hip *fake = install_fake();
    kmint_context *context = km_test_context();
    km_device device;
    KM_ASSERT_OK(km_context_device(context, &device));
    cr_expect_str_eq(device.arch->name, "gfx942");
    cr_expect_str_eq(device.name, "Fake Instinct");
    cr_expect_eq(device.sms, 304);
    cr_expect_eq(device.driver_version, 7020);

    fake->architecture = "gfx1100";
    const kmint_gemm_args args = km_small_gemm(1);
    KM_ASSERT_FAILS(kmint_gemm(context, &args, NULL), KMINT_ERROR_UNSUPPORTED, "Fake Instinct is gfx1100");
    kmint_destroy(context);
}

Test(hip, a_call_compiles_once_and_loads_on_each_device) {
    km_fake_hip *fake = install_fake();
    km_need_hiprtc();
    kmint_context *context = km_test_context();
    const kmint_gemm_args args = km_small_gemm(3);
    for (int call = 0; call < 4; call++) {
        fake->device = call % 2;
        KM_ASSERT_OK(kmint_gemm(context, &args, km_fake_address(call)));
        cr_expect_eq(fake->stream, km_fake_address(call));
    }
    cr_expect_eq(km_test_stats(context).compiled, 1);
    cr_expect_eq(fake->loaded, 2);
    cr_expect_eq(fake->launches, 4);
    cr_expect_eq(fake->capture_mode, 0);

    /* More blocks than one dimension of a grid can hold. */
    kmint_gemm_args many = args;
    many.a = kmint_matrices(km_fake_address(16), KMINT_BF16, 1 << 26, 1, 128);
    many.out = kmint_matrices(km_fake_address(32), KMINT_BF16, 1 << 26, 1, 64);
    KM_ASSERT_OK(kmint_gemm(context, &many, NULL));
    cr_expect_geq((uint64_t)fake->grid[0] * fake->grid[1], 1 << 26);
    kmint_destroy(context);
    cr_expect_eq(fake->loaded, 0);
}

Test(hip, a_launch_passes_its_geometry_or_reports_the_refusal) {
    const km_fake_hip *fake = install_fake();
    km_need_hiprtc();
    kmint_context *context = km_test_context();
    const kmint_constant value = {"VALUE", 7};
    const kmint_kernel_source source = km_small_kernel(&value);
    const kmint_kernel *kernel;
    KM_ASSERT_OK(kmint_kernel_load(context, &source, &kernel));
    void *address = km_fake_address(0), *arguments[] = {&address};
    kmint_launch_args launch = {sizeof launch, {2, 3, 4}, {5, 6, 7}, 512, arguments};
    KM_ASSERT_OK(kmint_kernel_launch(kernel, &launch, NULL));
    cr_expect_arr_eq(fake->grid, launch.grid, sizeof launch.grid);
    cr_expect_arr_eq(fake->block, launch.block, sizeof launch.block);
    cr_expect_eq(fake->shared_bytes, 512);

    launch.grid[0] = 1 << 30;
    KM_ASSERT_FAILS(kmint_kernel_launch(kernel, &launch, NULL), KMINT_ERROR_DRIVER, "hipErrorInvalidValue");
    kmint_destroy(context);
}
