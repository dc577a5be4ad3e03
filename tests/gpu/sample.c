/* The sampler on a GPU: the draws that a sort in FP64 gives, and the same bits however a row is dealt out.
 * Its frequencies are tested in tests/python/test_sample.py. */
#include "gpu/logits.h"
#include "support/sampling.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_ROWS = LOGITS_PATTERNS * KM_DRAW_KINDS };

typedef struct answer {
    kmint_sample_args args;
    int64_t tokens[MOST_ROWS];
    float logs[MOST_ROWS];
} answer;

/* `variant` chooses the options. A geometry of zero is the library's own. */
static answer run(kmint_context *context, kmint_tensor input, const km_draw *draws, int variant,
                  logits_geometry geometry) {
    const size_t rows = (size_t)input.shape[0];
    km_draw *settings = km_gpu_copy_of(draws, rows * sizeof *draws);
    int64_t *tokens = km_gpu_alloc(rows * sizeof *tokens);
    float *logs = km_gpu_alloc(rows * sizeof *logs);
    answer got = {.args = km_sample_args(input, settings, tokens, logs)};
    got.args.filter_order = (kmint_filter_order)variant;
    got.args.log_probability_kind = (kmint_log_probability_kind)((variant + 2) % 3);
    if (geometry.blocks)
        logits_launch_with(context, KM_OP_SAMPLE, &got.args, geometry);
    else
        KM_ASSERT_OK(kmint_sample(context, &got.args, NULL));
    km_gpu_download(got.tokens, tokens, rows * sizeof *tokens);
    km_gpu_download(got.logs, logs, rows * sizeof *logs);
    km_gpu_free(settings);
    km_gpu_free(tokens);
    km_gpu_free(logs);
    return got;
}

static void assert_same(const answer *got, const answer *all, int64_t first_row, logits_geometry geometry) {
    const size_t rows = (size_t)got->args.logits.shape[0];
    cr_assert(memcmp(got->tokens, all->tokens + first_row, rows * sizeof *got->tokens) == 0 &&
                  memcmp((const void *)got->logs, all->logs + first_row, rows * sizeof *got->logs) == 0,
              "%zu rows from %ld, %d blocks of %d warps: the bits changed", rows, first_row, geometry.blocks,
              geometry.warps);
}

/* The first `patterns` hard rows with the first `kinds` settings. A block of one warp takes a top-k of 50 by
 * a radix select, so the geometries also compare the kernel's two methods. */
static void check(kmint_dtype dtype, int64_t columns, int64_t patterns, int64_t kinds, int variant) {
    kmint_context *context = km_gpu_start();
    const logits_geometry chosen = {0};
    const logits_layout packed = {.rows = patterns * kinds};
    const logits source = logits_make(dtype, patterns, columns);
    const kmint_tensor input = logits_upload(&source, packed);
    km_draw *draws = km_draws_make(packed.rows, patterns, (uint64_t)columns);
    const answer all = run(context, input, draws, variant, chosen);
    cr_expect_eq(km_count_wrong_draws(&source, &all.args, draws, all.tokens, all.logs, true), 0);

    for (size_t i = 0; logits_geometry_at(i).blocks; i++) {
        const answer got = run(context, input, draws, variant, logits_geometry_at(i));
        assert_same(&got, &all, 0, logits_geometry_at(i));
    }
    for (int64_t rows = 1, turn = 0; 3 * rows <= packed.rows; rows = 2 * rows + 1, turn++) {
        const logits_layout layout = {rows, (packed.rows - rows) / (turn + 2), turn % 8, turn % 3};
        const kmint_tensor some = logits_upload(&source, layout);
        const answer got = run(context, some, draws + layout.first_row, variant, chosen);
        assert_same(&got, &all, layout.first_row, chosen);
        logits_release(some, layout);
    }
    logits_release(input, packed);
    free(draws);
    free(source.host);
}

Test(sample, sequential_filters) {
    check(KMINT_F32, 129280, LOGITS_PATTERNS, KM_DRAW_KINDS, KMINT_FILTER_SEQUENTIAL);
}

Test(sample, joint_filters_on_misaligned_bf16) {
    check(KMINT_BF16, 50257, LOGITS_PATTERNS, KM_DRAW_KINDS, KMINT_FILTER_JOINT);
}

Test(sample, min_p_first) {
    check(KMINT_F32, 32000, LOGITS_PATTERNS, KM_DRAW_KINDS, KMINT_FILTER_MIN_P_FIRST);
}

Test(sample, short_rows) {
    check(KMINT_F32, 1, LOGITS_PATTERNS, KM_DRAW_KINDS, KMINT_FILTER_SEQUENTIAL);
    check(KMINT_F16, 200, LOGITS_PATTERNS, KM_DRAW_KINDS, KMINT_FILTER_MIN_P_FIRST);
}

Test(sample, parts_of_several_tiles) {
    check(KMINT_BF16, 600001, LOGITS_SOME_INFINITY + 1, 4, KMINT_FILTER_MIN_P_FIRST);
}

Test(sample, golden_hash_on_sm_90) {
    kmint_context *context = km_gpu_start();
    const logits source = logits_make(KMINT_F32, LOGITS_PATTERNS, 32000);
    km_draw *draws = km_draws_make(MOST_ROWS, LOGITS_PATTERNS, 1);
    const answer got = run(context, logits_upload(&source, (logits_layout){.rows = MOST_ROWS}), draws, 0,
                           (logits_geometry){0});
    logits_assert_golden(got.tokens, sizeof got.tokens + sizeof got.logs, 0x78a0900818d9427c);
    free(draws);
    free(source.host);
}

/* Small enough for compute-sanitizer. */
Test(sanitize, sample) {
    check(KMINT_F32, 4501, LOGITS_CONSTANT + 1, 4, KMINT_FILTER_MIN_P_FIRST);
}
