/* The CUDA driver table over the fake driver: what a stream can use, and what old drivers lack. */
#include "jit/user/source.h"
#include "support/calls.h"
#include "support/fake_cuda/state.h"
#include "support/test.h"

static km_fake_cuda *fake;
static kmint_context *context;

static void start(void) {
    fake = km_fake_cuda_install();
    context = km_test_context();
}

static void finish(void) {
    kmint_destroy(context);
}

TestSuite(cuda, .init = start, .fini = finish);

static uint32_t argmax_cluster(void *stream) {
    const kmint_select_args args = km_small_argmax(1, 129280);
    KM_ASSERT_OK(kmint_argmax(context, &args, stream));
    return fake->last_launch()->cluster;
}

Test(cuda, clusters_fit_each_green_context_which_is_asked_once) {
    void *wide = fake->green_stream(0, 104, 8), *narrow = fake->green_stream(1, 4, 2);
    for (int round = 0; round < 3; round++) {
        fake->slow_queries = 0;
        cr_assert_eq(argmax_cluster(wide), 8); /* on a thread that has no context yet */
        cr_assert_eq(argmax_cluster(narrow), 2);
        cr_assert_eq(argmax_cluster(NULL), 16);
        cr_assert_eq(fake->slow_queries > 0, round == 0);
    }
    cr_assert_eq(fake->loads, 1);
    cr_assert_eq(fake->green_stream(0, 12, 6), wide);
    cr_assert_eq(argmax_cluster(wide), 4);
}

Test(cuda, a_current_green_context_shares_its_kernels_with_the_primary_one) {
    void *green = fake->green_stream(0, 16, 8);
    fake->swap_context(green);
    cr_assert_eq(argmax_cluster(NULL), 8);
    cr_assert_eq(fake->swap_context(fake->stream_of(0)), green);
    cr_assert_eq(argmax_cluster(NULL), 16);
    cr_assert_eq(fake->loads, 1);
}

Test(cuda, clusters_fit_a_card_with_small_gpcs) {
    fake->largest_cluster = 14;
    cr_assert_eq(argmax_cluster(NULL), 8);
}

Test(cuda, a_persistent_grid_fits_the_streams_sms) {
    const kmint_gemm_args args = km_small_gemm(1 << 17);
    KM_ASSERT_OK(kmint_gemm(context, &args, NULL));
    cr_assert_eq(fake->last_launch()->grid[0], 132);
    KM_ASSERT_OK(kmint_gemm(context, &args, fake->green_stream(0, 104, 8)));
    cr_assert_eq(fake->last_launch()->grid[0], 104);
}

static bool launches_as_dependent(int driver_version) {
    fake->version = driver_version;
    const kmint_constant value = {"VALUE", 1};
    const kmint_kernel_source source = km_small_kernel(&value);
    const km_arch *arch;
    km_unit unit;
    km_buffer code = {0}, log = {0};
    KM_ASSERT_OK(km_arch_find("h100", &arch));
    KM_ASSERT_OK(km_unit_from_source(&source, arch, &unit));
    KM_ASSERT_OK(km_nvrtc.compile(&unit, &code, &log));

    km_function function = {0};
    KM_ASSERT_OK(km_cuda.open());
    KM_ASSERT_OK(km_cuda.current(NULL, &(uint64_t){0}));
    KM_ASSERT_OK(km_cuda.load(code.data, code.size, unit.entry, &function));
    const km_block block = {.threads = {1, 1, 1}, .dependent_launch = true};
    KM_ASSERT_OK(km_cuda.launch(&function, block.threads, &block, NULL, NULL));
    km_cuda.unload(&function);
    km_unit_free(&unit);
    km_buffer_free(&code);
    km_buffer_free(&log);
    return fake->last_launch()->dependent_launch;
}

Test(cuda, a_driver_whose_graphs_lack_dependent_launch_gets_ordinary_ones) {
    cr_assert(!launches_as_dependent(12020));
}

Test(cuda, cuda_12_3_gets_dependent_launches) {
    cr_assert(launches_as_dependent(12030));
}

static bool argmax_is_dependent(void) {
    argmax_cluster(NULL);
    return fake->last_launch()->dependent_launch;
}

Test(cuda, in_a_graph_a_launch_is_dependent_only_behind_a_kernel_that_releases_it_early) {
    cr_expect(argmax_is_dependent(), "outside a capture");
    fake->begin_capture();
    cr_expect(!argmax_is_dependent(), "with nothing before it");
    cr_expect(argmax_is_dependent(), "behind kmint's own");
    fake->capture_foreign(false);
    cr_expect(!argmax_is_dependent(), "behind a plain kernel");
    cr_expect(argmax_is_dependent(), "behind kmint's own, which was no dependent launch");
    fake->capture_foreign(true);
    cr_expect(argmax_is_dependent(), "behind someone else's dependent launch");

    fake->begin_capture();
    fake->capture_foreign(false);
    cr_expect(!argmax_is_dependent(), "behind a plain kernel whose node has the address of an earlier one");
}
