/* The sampler on the emulator, at both widths of warp, against a sort in FP64. */
#include "emulator.h"

#include "ops/rows/tiles/tiles.h"
#include "support/sampling.h"

#include <stdlib.h>
#include <string.h>

/* The last bucket of rows has the smallest blocks, which are the quickest to emulate. */
static void as_many_rows(km_problem *problem, int how) {
    (void)how;
    problem->field[KM_TILES_ROWS] = KM_TILES_MANY_ROWS;
}

/* Runs each hard row with each of the first `kinds` settings. `variant` chooses the options. */
static int count_wrong(kmint_dtype dtype, int64_t columns, int64_t patterns, int64_t kinds, int variant,
                       km_emulation emulation) {
    const int64_t rows = patterns * kinds;
    const logits source = logits_make(dtype, patterns, columns);
    const size_t bytes = (size_t)(patterns * columns) * (dtype == KMINT_F32 ? 4 : 2);
    char *input = km_emulated_memory(bytes * (size_t)kinds);
    for (size_t kind = 0; kind < (size_t)kinds; kind++)
        memcpy(input + kind * bytes, source.host, bytes);
    km_draw *draws = km_draws_make(rows, patterns, (uint64_t)variant);
    int64_t *tokens = km_emulated_memory((size_t)rows * sizeof *tokens);
    float *logs = km_emulated_memory((size_t)rows * sizeof *logs);

    kmint_sample_args args = km_sample_args(kmint_matrix(input, dtype, rows, columns), draws, tokens, logs);
    args.filter_order = (kmint_filter_order)variant;
    args.log_probability_kind = (kmint_log_probability_kind)((variant + 2) % 3);
    emulation.rebucket = as_many_rows;
    km_emulate(KM_OP_SAMPLE, &args, emulation);
    const int wrong = km_count_wrong_draws(&source, &args, draws, tokens, logs, !emulation.mutation);
    free(source.host);
    free(input);
    free(draws);
    free(tokens);
    free(logs);
    return wrong;
}

/* A constant row of this length overflows the radix select's list. */
enum { COLUMNS = 4501 };

Test(emulated_sample, warp_32) {
    cr_expect_eq(
        count_wrong(KMINT_F32, COLUMNS, LOGITS_PATTERNS, KM_DRAW_KINDS, 0, (km_emulation){.target = "sm_86"}),
        0);
    cr_expect_eq(
        count_wrong(KMINT_F32, COLUMNS, 7, 8, 1, (km_emulation){.target = "sm_86", .reversed = true}), 0);
}

Test(emulated_sample, warp_64) {
    cr_expect_eq(
        count_wrong(KMINT_BF16, COLUMNS, 11, 8, 2, (km_emulation){.target = "gfx942", .reversed = true}), 0);
}

Test(emulated_sample, a_biased_draw_is_caught) {
    const km_mutation bias = {"rows/tiles/kernels/sample/distribution.cuh", "{1, settings(p).random}",
                              "{1, settings(p).random / 16 * 15}"};
    cr_expect_gt(
        count_wrong(KMINT_F32, COLUMNS, 2, 4, 0, (km_emulation){.target = "sm_86", .mutation = &bias}), 0);
}
