/* The entry points and the registry of plans, against the fake driver. */
#include "runtime/runtime.h"

#include "store/store.h"
#include "support/calls.h"
#include "support/fake_cuda/state.h"
#include "support/test.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static km_fake_cuda *fake;
static kmint_context *context;

static void start(void) {
    fake = km_fake_cuda_install();
    context = km_test_context();
}

static void finish(void) {
    kmint_destroy(context);
}

TestSuite(runtime, .init = start, .fini = finish);

static kmint_status argmax(int64_t rows, void *stream) {
    const kmint_select_args args = km_small_argmax(rows, 100);
    return kmint_argmax(context, &args, stream);
}

Test(runtime, a_first_call_compiles_and_a_new_context_hits) {
    cr_assert_eq(fake->inits, 0);
    const kmint_gemm_args args = km_small_gemm(4);
    void *stream = fake->stream_of(0);
    for (int i = 0; i < 3; i++)
        KM_ASSERT_OK(kmint_gemm(context, &args, stream));
    cr_assert(fake->launches == 3 && fake->loads == 1);
    cr_assert_eq(fake->last_launch()->stream, stream);
    cr_assert_eq(km_test_stats(context).compiled, 1);

    kmint_context *second = km_test_context();
    KM_ASSERT_OK(kmint_gemm(second, &args, NULL));
    const kmint_stats stats = km_test_stats(second);
    cr_assert(stats.compiled == 0 && stats.cache_hits == 1 && stats.loaded == 1);
    kmint_destroy(second);
    cr_assert_eq(fake->unloads, 1);
    KM_ASSERT_OK(kmint_gemm(context, &args, stream));
}

static km_fake_tensor_map map_of_a(const kmint_gemm_args *args) {
    km_fake_tensor_map map;
    fake->argument_bytes = sizeof map;
    KM_ASSERT_OK(kmint_gemm(context, args, NULL));
    memcpy(&map, fake->last_launch()->argument, sizeof map);
    return map;
}

Test(runtime, tensor_maps_follow_each_calls_address_sizes_and_strides) {
    kmint_gemm_args args = km_small_gemm(4);
    cr_assert_eq(map_of_a(&args).base, args.a.data);
    const int encoded = fake->tensor_maps;
    args.a.data = km_fake_address(7);
    cr_assert_eq(map_of_a(&args).base, args.a.data);
    cr_assert_eq(fake->tensor_maps, encoded, "a new address alone needs no encoding");

    args.a.strides[0] = 256;
    cr_assert_eq(map_of_a(&args).strides[0], 512);
    args = km_small_gemm(3);
    cr_assert_eq(map_of_a(&args).sizes[1], 3);
    args = km_small_gemm(4);
    const km_fake_tensor_map again = map_of_a(&args);
    cr_assert(again.base == args.a.data && again.sizes[1] == 4 && again.strides[0] == 256);
}

Test(runtime, plans_with_equal_keys_share_a_kernel) {
    for (int64_t rows = 1; rows <= 4096; rows *= 2)
        KM_ASSERT_OK(argmax(rows, NULL));
    const kmint_stats stats = km_test_stats(context);
    cr_assert(fake->launches == 13 && fake->loads == 1 && stats.loaded == 1 && stats.cache_hits == 0);
}

Test(runtime, each_device_context_loads_its_own_kernel) {
    fake->device_count = 3;
    fake->capability[2] = 80;
    for (int i = 0; i < 6; i++) {
        fake->set_device(i % 3);
        KM_ASSERT_OK(argmax(1, NULL));
        cr_assert_eq(fake->last_launch()->device, i % 3);
    }
    cr_assert_eq(fake->loads, 3);
    fake->reset_device(2);
    KM_ASSERT_OK(argmax(1, NULL));
    cr_assert_eq(fake->loads, 4);
    cr_assert_eq(km_test_stats(context).compiled, 2);
}

Test(runtime, a_thread_without_a_device_context_leaves_unused_devices_alone) {
    fake->device_count = 3;
    fake->set_device(1);
    fake->set_device(-1);
    KM_ASSERT_OK(argmax(1, NULL));
    cr_assert_eq(fake->last_launch()->device, 1);

    fake->set_device(-1);
    KM_ASSERT_OK(argmax(1, fake->stream_of(2)));
    cr_assert_eq(fake->last_launch()->device, 2);
    cr_assert_not(fake->active[0]);
}

Test(runtime, empty_problems_succeed_without_a_driver) {
    const kmint_gemm_args args = km_small_gemm(0);
    KM_ASSERT_OK(kmint_gemm(context, &args, NULL));
    KM_ASSERT_OK(argmax(0, NULL));
    cr_assert_eq(fake->inits, 0);
}

Test(runtime, bad_arguments_launch_nothing) {
    kmint_gemm_args args = km_small_gemm(4);
    KM_ASSERT_FAILS(kmint_gemm(NULL, &args, NULL), KMINT_ERROR_INVALID, "kmint_gemm: context is null");
    KM_ASSERT_FAILS(kmint_topk(context, NULL, NULL), KMINT_ERROR_INVALID, "kmint_topk: args is null");
    KM_ASSERT_FAILS(kmint_create(NULL, NULL), KMINT_ERROR_INVALID, "context is null");
    KM_ASSERT_FAILS(kmint_get_stats(context, NULL), KMINT_ERROR_INVALID, "stats is null");
    args.a.shape[1] = 120;
    KM_ASSERT_FAILS(kmint_gemm(context, &args, NULL), KMINT_ERROR_INVALID, "[4, 120]");
    args.size = 0;
    KM_ASSERT_FAILS(kmint_gemm(context, &args, NULL), KMINT_ERROR_INVALID, "args->size is 0; set it");
    kmint_destroy(NULL);
    cr_assert_eq(fake->launches, 0);
}

Test(runtime, a_newer_headers_struct_passes_if_its_new_fields_are_zero) {
    struct {
        kmint_gemm_args known;
        int64_t added;
    } args = {km_small_gemm(0), 0};
    args.known.size = sizeof args;
    KM_ASSERT_OK(kmint_gemm(context, &args.known, NULL));
    args.added = 1;
    KM_ASSERT_FAILS(kmint_gemm(context, &args.known, NULL), KMINT_ERROR_UNSUPPORTED, "sets a field at byte");
}

/* A struct that ends before `member`, followed by bytes that must be neither read nor written. */
#define SHORTEN(value, member)                                                                               \
    do {                                                                                                     \
        (value).size = (size_t)((char *)&(value).member - (char *)&(value));                                 \
        memset((char *)&(value) + (value).size, 0xff, sizeof(value) - (value).size);                         \
    } while (0)

Test(runtime, an_older_headers_shorter_struct_passes) {
    kmint_gemm_args args = km_small_gemm(4);
    SHORTEN(args, bias);
    KM_ASSERT_OK(kmint_gemm(context, &args, NULL));
    cr_assert_eq(fake->launches, 1);
    args.size -= 8;
    KM_ASSERT_FAILS(kmint_gemm(context, &args, NULL), KMINT_ERROR_INVALID, "set it to the struct's sizeof");

    kmint_stats stats = {0};
    SHORTEN(stats, pack_hits);
    KM_ASSERT_OK(kmint_get_stats(context, &stats));
    cr_assert(stats.loaded == 1 && stats.pack_hits == UINT64_MAX);

    kmint_kernel_source source = km_small_kernel(&(kmint_constant){"VALUE", 1});
    SHORTEN(source, headers);
    const kmint_kernel *kernel = NULL;
    KM_ASSERT_OK(kmint_kernel_load(context, &source, &kernel));
    kmint_launch_args launch = {.grid = {3}};
    SHORTEN(launch, block[1]);
    KM_ASSERT_OK(kmint_kernel_launch(kernel, &launch, NULL));
    cr_assert(fake->last_launch()->grid[0] == 3 && fake->last_launch()->shared_bytes == 0);

    kmint_options options = {.cache = km_test_folder()};
    SHORTEN(options, packs);
    kmint_context *older = NULL;
    KM_ASSERT_OK(kmint_create(&options, &older));
    kmint_destroy(older);
}

Test(runtime, no_gpu) {
    fake->device_count = 0;
    KM_ASSERT_FAILS(argmax(1, NULL), KMINT_ERROR_NO_DEVICE, "no usable GPU: CUDA could not start: no device");
}

Test(runtime_alone, no_driver) {
    if (dlopen("libcuda.so.1", RTLD_LAZY))
        cr_skip_test("this machine has a driver");
    context = km_test_context();
    KM_ASSERT_FAILS(argmax(1, NULL), KMINT_ERROR_NO_DEVICE, "the NVIDIA driver (libcuda.so.1) was not found");
    finish();
}

Test(runtime, a_gpu_that_is_too_old) {
    fake->capability[0] = 70;
    KM_ASSERT_FAILS(argmax(1, NULL), KMINT_ERROR_UNSUPPORTED, "7.0");
}

Test(runtime, no_compiler) {
    setenv("KMINT_NVRTC", "/nowhere/libnvrtc.so", 1);
    KM_ASSERT_FAILS(argmax(1, NULL), KMINT_ERROR_NO_COMPILER, "KMINT_NVRTC is \"/nowhere/libnvrtc.so\"");
    cr_assert_eq(fake->launches, 0);
}

Test(runtime, a_driver_older_than_the_compiler) {
    fake->version = 11080;
    KM_ASSERT_FAILS(argmax(1, NULL), KMINT_ERROR_DRIVER, "11.8");
    cr_assert_eq(fake->loads, 0);
}

Test(runtime, a_failed_load_is_tried_again) {
    fake->load_result = 2;
    KM_ASSERT_FAILS(argmax(1, NULL), KMINT_ERROR_DRIVER, "FAKE_ERROR_2");
    cr_assert(fake->launches == 0 && km_test_stats(context).loaded == 0);
    fake->load_result = 0;
    KM_ASSERT_OK(argmax(1, NULL));
}

static void append_entry(const char *entry, void *text) {
    km_buffer_printf(text, "%s\n", entry);
}

static bool was_seen(const char *part) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/cache", km_test_folder());
    km_store *store = km_store_open_cache(
        &(km_store_options){.folder = folder, .mode = KM_STORE_FROZEN, .busy_seconds = 5});
    km_buffer entries = {0};
    cr_assert_eq(km_store_each_seen(store, append_entry, &entries), KM_DONE);
    const bool found = strstr(km_buffer_text(&entries), part);
    km_buffer_free(&entries);
    km_store_close(store);
    return found;
}

static const char manifest[] = "{\"problems\": [{\"op\": \"argmax\", \"columns\": 100}]}";

Test(runtime, a_call_is_recorded_at_once) {
    KM_ASSERT_OK(argmax(1, NULL));
    cr_assert(was_seen("\"columns\": 100"));
}

Test(runtime, a_preloaded_problem_is_recorded_only_after_a_call) {
    KM_ASSERT_OK(kmint_preload_json(context, manifest));
    km_record_seen(context);
    cr_assert_not(was_seen("argmax"));

    KM_ASSERT_OK(argmax(3, NULL));
    for (int i = 0; i < 300 && !was_seen("argmax"); i++)
        usleep(100000);
    cr_assert(was_seen("argmax"), "a server that is killed would have recorded nothing");
}

Test(runtime, a_call_of_several_launches_is_recorded_as_its_own_entry) {
    KM_ASSERT_OK(kmint_preload_json(context, "{\"problems\": [{\"op\": \"linear\", \"n\": 256, \"k\": 256, "
                                             "\"scales\": \"block\", \"max_m\": 8}]}"));
    const int loads = fake->loads;
    km_record_seen(context);
    cr_assert_not(was_seen("linear"));
    const kmint_linear_args args = km_small_linear(4);
    KM_ASSERT_OK(kmint_linear(context, &args, NULL));
    cr_assert(fake->launches == 2 && fake->loads == loads);
    km_record_seen(context);
    cr_assert(was_seen("{\"op\": \"linear\", \"n\": 256, \"k\": 256"));
    cr_assert_not(was_seen("quantize_fp8") || was_seen("bmm_fp8") || was_seen("max_m"));
}

Test(runtime, destroying_records_what_is_left) {
    KM_ASSERT_OK(kmint_preload_json(context, manifest));
    KM_ASSERT_OK(argmax(3, NULL));
    kmint_destroy(context);
    context = NULL;
    cr_assert(was_seen("argmax"));
}
