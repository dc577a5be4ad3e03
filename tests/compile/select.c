/* The row kernels and the quantiser compile for Hopper with no spill, and with the accesses that they rely
 * on. */
#include "ops/rows/tiles/tiles.h"

#include "ops/rows/teams/quantize.h"
#include "support/compiled.h"

static void check(km_problem problem, const char *instructions) {
    km_compiled compiled = km_compile_problem(&problem, "sm_90a");
    km_assert_instructions(&compiled, instructions);
    km_compiled_free(&compiled);
}

static km_problem rows_of(km_op_id op, kmint_dtype dtype, int32_t columns, int32_t k) {
    km_problem problem = {
        op, {[KM_TILES_COLUMNS] = columns, [KM_TILES_K] = k, [KM_TILES_DTYPE] = dtype, [KM_TILES_ROWS] = 1}};
    km_tiles_bucket(&problem);
    return problem;
}

/* STAS is a store into another block's shared memory. */
Test(select, top1) {
    check(rows_of(KM_OP_ARGMAX, KMINT_BF16, 50257, 0), "LDG.E.64 STAS");
    check(rows_of(KM_OP_SOFTMAX_TOPK, KMINT_F32, 129280, 1), "LDG.E.128 STAS MUFU.EX2");
    check(rows_of(KM_OP_SOFTMAX_TOPK, KMINT_F32, 1 << 24, 1), "LDG.E.128 STAS MUFU.EX2");
}

Test(select, topk) {
    check(rows_of(KM_OP_TOPK, KMINT_F32, 16, 4), "ATOMS");
    check(rows_of(KM_OP_SOFTMAX_TOPK, KMINT_F32, 262144, 64), "LDG.E.128 STAS MUFU.EX2");
    check(rows_of(KM_OP_SOFTMAX_TOPK, KMINT_F32, 600001, 8), "LDG.E.128 STAS MUFU.EX2");
    check(rows_of(KM_OP_SOFTMAX_TOPK, KMINT_F16, 32000, 8), "LDG.E.64 STAS MUFU.EX2");
}

Test(select, topk_by_radix_select) {
    check(rows_of(KM_OP_TOPK, KMINT_F32, 131072, 2048), "LDG.E.128 ATOMS.POPC.INC");
    check(rows_of(KM_OP_SOFTMAX_TOPK, KMINT_BF16, 131072, 2048), "LDG.E.64 STAS MUFU.EX2");
}

Test(select, sample) {
    check(rows_of(KM_OP_SAMPLE, KMINT_BF16, 600001, 0), "LDG.E.64 STAS ATOMS.ADD UCGABAR_ARV");
}

Test(select, softmax_and_row_sum) {
    km_problem open = rows_of(KM_OP_LOG_SOFTMAX, KMINT_F32, 4096, 0);
    check(open, "LDG.E.128 STG.E.128");
    open.field[KM_TILES_OPEN_SHAPE] = 1;
    check(open, "LDG.E.128 STG.E.128");
    check(rows_of(KM_OP_LOG_SOFTMAX, KMINT_BF16, 128256, 0), "LDG.E.64 STG.E.64");
    check(rows_of(KM_OP_SOFTMAX, KMINT_F32, 500, 0), "LDG.E.128 STG.E.128");
    check((km_problem){KM_OP_ROW_SUM, {0, KMINT_F32}}, "LDG.E.128");
}

Test(quantize, short_and_long_segments) {
    km_problem problem = {KM_OP_QUANTIZE_FP8,
                          {[KM_QUANTIZE_COLUMNS] = 70001,
                           [KM_QUANTIZE_DTYPE] = KMINT_F16,
                           [KM_QUANTIZE_OUT_DTYPE] = KMINT_E5M2FNUZ}};
    check(problem, "LDG.E.128 STG.E.64");
    problem.field[KM_QUANTIZE_OUT_DTYPE] = KMINT_E4M3;
    problem.field[KM_QUANTIZE_SCALES] = 1;
    check(problem, "LDG.E.128 STG.E.64 F2FP.SATFINITE.E4M3");
}
