/* Calls whose own kernel is missing and cannot be compiled, against the fake driver. */
#include "support/fallback.h"

#include "base/error.h"
#include "base/util.h"
#include "gemm/params.h"
#include "jit/probe.h"
#include "manifest/kernels.h"
#include "manifest/manifest.h"
#include "support/calls.h"
#include "support/fake_cuda/state.h"
#include "support/program.h"
#include "support/test.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define OWN_ENTRY "{\"op\": \"gemm\", \"n\": 64, \"k\": 128, \"dtype\": \"bf16\"}"

static km_fake_cuda *fake;
static kmint_context *server;
static km_buffer warnings;

static void start(void) {
    fake = km_fake_cuda_install();
    server = km_server_context(KMINT_COMPILE_NEVER, &warnings);
}

static void finish(void) {
    kmint_destroy(server);
    km_buffer_free(&warnings);
}

TestSuite(fallback, .init = start, .fini = finish);

static kmint_status gemm(int64_t m) {
    const kmint_gemm_args args = km_small_gemm(m);
    return kmint_gemm(server, &args, NULL);
}

static void warm_gemm_fallback(int steps) {
    const kmint_gemm_args args = km_small_gemm(4);
    km_warm_fallbacks(&km_op_gemm, &args, steps);
}

static void assert_one_fallback(const char *part) {
    km_assert_contains(km_buffer_text(&warnings), part);
    cr_assert_eq(strcspn(warnings.data, "\n") + 1, warnings.size, "%s", warnings.data);
    cr_assert_eq(km_test_stats(server).fallbacks, 1);
}

static void append_entry(const char *entry, void *text) {
    km_buffer_printf(text, "%s", entry);
}

static void assert_only_seen(const char *entry) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/cache", km_test_folder());
    km_buffer seen = {0};
    KM_ASSERT_OK(km_seen_each(folder, append_entry, &seen));
    cr_assert_str_eq(km_buffer_text(&seen), entry);
    km_buffer_free(&seen);
}

Test(fallback, the_open_shape_serves_with_one_warning_one_count_and_a_record) {
    warm_gemm_fallback(1);
    warm_gemm_fallback(2);
    fake->device_count = 2;
    for (int i = 0; i < 8; i++) {
        fake->set_device(i % 2);
        KM_ASSERT_OK(gemm(i < 4 ? 4 : 12)); /* two of the shape's own buckets */
    }
    cr_assert(fake->launches == 8 && fake->tensor_maps > 0);
    assert_one_fallback("\"open_shape\": true, \"m\": 16}, which is slower but gives the same bits");
    km_assert_contains(warnings.data, "echo '{\"problems\": [" OWN_ENTRY "]}'");
    cr_assert_eq(km_test_stats(server).compiled, 0);
    assert_only_seen(OWN_ENTRY);
}

Test(fallback, the_unaligned_kernel_is_the_last_resort) {
    warm_gemm_fallback(2);
    fake->argument_bytes = sizeof(km_gemm_params);
    KM_ASSERT_OK(gemm(300));
    km_gemm_params params;
    memcpy(&params, fake->last_launch()->argument, sizeof params);
    cr_assert(params.m == 300 && params.n == 64 && params.k == 128 && fake->tensor_maps == 0);
    assert_one_fallback("\"unaligned\": true");
}

Test(fallback, without_any_kernel_the_error_is_about_the_calls_own) {
    KM_ASSERT_FAILS(gemm(4), KMINT_ERROR_NOT_CACHED,
                    "\"k\": 128, \"dtype\": \"bf16\", \"m\": 8} for sm_90a is not");
    cr_assert(fake->launches == 0 && warnings.size == 0 && km_test_stats(server).fallbacks == 0);
}

Test(fallback, preloading_never_takes_it_for_a_hit_and_ends_it_once_the_shape_is_warm) {
    static const char manifest[] =
        "{\"problems\": [{\"op\": \"gemm\", \"n\": 64, \"k\": 128, \"max_m\": 4}]}";
    warm_gemm_fallback(2);
    KM_ASSERT_OK(gemm(4));
    KM_ASSERT_FAILS(kmint_preload_json(server, manifest), KMINT_ERROR_NOT_CACHED, "\"m\": 8");

    warm_gemm_fallback(0);
    KM_ASSERT_OK(gemm(4));
    cr_assert_eq(fake->tensor_maps, 0, "a repeated call looks in no cache");
    KM_ASSERT_OK(kmint_preload_json(server, manifest));
    KM_ASSERT_OK(gemm(4));
    cr_assert_gt(fake->tensor_maps, 0);
}

Test(fallback, a_host_that_can_compile_does_so) {
    warm_gemm_fallback(2);
    kmint_destroy(server);
    server = km_server_context(KMINT_COMPILE_ON_MISS, &warnings);
    fake->load_result = 2;
    KM_ASSERT_FAILS(gemm(4), KMINT_ERROR_DRIVER, "FAKE_ERROR_2");
    const kmint_stats stats = km_test_stats(server);
    cr_assert(stats.compiled == 1 && stats.misses_absent == 1 && stats.cache_hits == 0 &&
              stats.fallbacks == 0);
}

Test(fallback, a_part_of_a_sequence_is_reported_as_the_whole) {
    static const char entry[] = "{\"op\": \"linear\", \"n\": 256, \"k\": 256, \"dtype\": \"bf16\", "
                                "\"weight_dtype\": \"e4m3\", \"scales\": \"block\"}";
    const kmint_linear_args args = km_small_linear(4);
    km_warm_fallbacks(&km_op_linear, &args, 1);
    KM_ASSERT_OK(kmint_linear(server, &args, NULL));
    KM_ASSERT_OK(kmint_linear(server, &args, NULL));
    cr_assert_eq(fake->launches, 4);
    assert_one_fallback(entry);
    assert_only_seen(entry);
}

Test(fallback, the_quantisers_open_shape_is_every_widths_own_kernel) {
    kmint_context *baker = km_test_context();
    KM_ASSERT_OK(kmint_preload_json(
        baker, "{\"problems\": [{\"op\": \"quantize_fp8\", \"open_shape\": true, \"scales\": \"row\"}]}"));
    kmint_destroy(baker);
    for (int64_t columns = 1; columns < 100000; columns = 3 * columns + 1) {
        const kmint_quantize_args args = {.size = sizeof args,
                                          .input = kmint_matrix(km_fake_address(0), KMINT_BF16, 3, columns),
                                          .out = kmint_matrix(km_fake_address(1), KMINT_E4M3, 3, columns),
                                          .scales = kmint_matrix(km_fake_address(2), KMINT_F32, 3, 1)};
        KM_ASSERT_OK(kmint_quantize_fp8(server, &args, NULL));
    }
    cr_assert_eq(km_test_stats(server).fallbacks, 0);
}

/* ---- Which entries hold the kernels that a problem falls back to ---- */

typedef struct search {
    const km_arch *arch;
    km_kernel_list held;
    int steps;
} search;

static km_workload workload_of(const char *entry) {
    char *text = km_double_quoted(entry);
    km_workload workload = {0};
    KM_ASSERT_OK(km_manifest_parse_entry("a test", text, &workload));
    free(text);
    return workload;
}

static kmint_status assert_falls_into(const km_problem *own, void *user) {
    search *in = user;
    const km_op *op = km_op_at((km_op_id)own->op);
    km_problem problem = *own;
    for (int step = 0; step < in->steps && op->generalize; step++)
        op->generalize(&problem);
    km_recipe recipe = {0};
    km_unit unit;
    KM_TRY(op->choose(&problem, in->arch, &recipe));
    KM_TRY(km_unit_from_recipe(&recipe, in->arch, &unit));
    bool is_other = false;
    KM_TRY(km_key_set_add(&in->held.keys, km_unit_key(&unit), &is_other));
    km_unit_free(&unit);
    cr_assert_not(is_other, "%s on %s", op->name, in->arch->name);
    return KMINT_OK;
}

/* After so many steps, each problem of the entry `missing` has one of the kernels of `held`. */
static void assert_stands_in(const char *held, int steps, const char *missing) {
    static const char *const targets[] = {"sm_90a", "sm_80", "gfx950"};
    km_workload of_held = workload_of(held), of_missing = workload_of(missing);
    for (size_t i = 0; i < KM_COUNT(targets); i++) {
        search in = {.steps = steps};
        KM_ASSERT_OK(km_arch_find(targets[i], &in.arch));
        KM_ASSERT_OK(km_kernel_list_add(&in.held, &of_held, in.arch));
        KM_ASSERT_OK(km_workload_expand(&of_missing, assert_falls_into, &in));
        km_kernel_list_free(&in.held);
    }
    km_workload_free(&of_held);
    km_workload_free(&of_missing);
}

#define OPEN_SERVES(sizes, kind)                                                                             \
    assert_stands_in("{'op': 'gemm', 'open_shape': true, " kind "}", 1, "{'op': 'gemm', " sizes ", " kind "}")

Test(fallback, an_open_entry_stands_in_for_each_layer_of_its_kind) {
    OPEN_SERVES("'n': 5000, 'k': 72, 'batch': 5", "'dtype': 'f16', 'a_layout': 'column', 'b_layout': 'row'");
    OPEN_SERVES("'n': 1, 'k': 2048", "'dtype': 'bf16', 'out_dtype': 'f32'");
    OPEN_SERVES("'n': 256, 'k': 3072", "'dtype': 'f32'");
    OPEN_SERVES("'n': 768, 'k': 7168", "'dtype': 'e4m3', 'scales': 'block', 'activation': 'silu'");
    OPEN_SERVES("'n': 768, 'k': 128", "'dtype': 'e4m3', 'b_dtype': 'e5m2', 'scales': 'block'");
}

Test(fallback, an_open_entry_stands_in_for_rows_of_any_length) {
    assert_stands_in("{'op': 'log_softmax', 'open_shape': true}", 1,
                     "{'op': 'log_softmax', 'columns': 50257}");
    assert_stands_in("{'op': 'softmax', 'open_shape': true}", 1, "{'op': 'softmax', 'columns': 3}");
    assert_stands_in("{'op': 'softmax', 'open_shape': true}", 1, "{'op': 'softmax', 'columns': 200}");
}

Test(fallback, any_layer_stands_in_for_all_of_its_dtypes_in_any_layout) {
    assert_stands_in(
        "{'op': 'gemm', 'n': 64, 'k': 64, 'max_m': 1}", 2,
        "{'op': 'gemm', 'n': 999, 'k': 40, 'batch': 3, 'a_layout': 'column', 'b_layout': 'row'}");
    assert_stands_in("{'op': 'moe', 'experts': 2, 'hidden': 64, 'intermediate': 64}", 1,
                     "{'op': 'moe', 'experts': 300, 'hidden': 2048, 'intermediate': 768}");
}
