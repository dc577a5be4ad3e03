/* The FP8 quantiser, without a GPU: what it refuses, and which entry a call belongs to. */
#include "ops/rows/teams/quantize.h"

#include "base/util.h"
#include "jit/unit.h"
#include "support/test.h"

enum { ROWS = 3, COLUMNS = 300 };

static kmint_quantize_args valid(int64_t columns, int64_t groups) {
    static uint16_t input[ROWS * COLUMNS];
    static uint8_t out[ROWS * COLUMNS];
    static float scales[ROWS * COLUMNS];
    return (kmint_quantize_args){.size = sizeof(kmint_quantize_args),
                                 .input = kmint_matrix(input, KMINT_BF16, ROWS, columns),
                                 .out = kmint_matrix(out, KMINT_E4M3, ROWS, columns),
                                 .scales = kmint_matrix(scales, KMINT_F32, ROWS, groups)};
}

static void assert_refused(kmint_quantize_args args, kmint_status status, const char *part) {
    km_call call;
    KM_ASSERT_FAILS(km_op_quantize_fp8.describe(&args, &call), status, part);
}

Test(quantize, refuses_bad_tensors) {
    assert_refused(valid(COLUMNS, 2), KMINT_ERROR_INVALID, "last size of 1 (a scale per row) or 3 (per 128");
    const kmint_quantize_args good = valid(COLUMNS, 1);
    kmint_quantize_args args[] = {good, good, good, good, good, good, good, good};
    args[0].input.dtype = KMINT_E4M3;
    assert_refused(args[0], KMINT_ERROR_UNSUPPORTED, "input's dtype is e4m3");
    args[1].out = kmint_matrix(good.out.data, KMINT_BF16, 1, 1);
    assert_refused(args[1], KMINT_ERROR_UNSUPPORTED, "output's dtype is bf16");
    args[2].scales.dtype = KMINT_F16;
    assert_refused(args[2], KMINT_ERROR_UNSUPPORTED, "scales is f16");
    args[3].out.shape[1] = 299;
    assert_refused(args[3], KMINT_ERROR_INVALID, "input is [3, 300] but out is [3, 299]");
    args[4].scales.shape[0] = 1;
    assert_refused(args[4], KMINT_ERROR_INVALID, "scales is [1, 1]");
    args[5].out.data = good.input.data;
    assert_refused(args[5], KMINT_ERROR_INVALID, "overlaps input");
    args[7].static_scale = kmint_vector(&(float){1}, KMINT_F32, 1);
    assert_refused(args[7], KMINT_ERROR_INVALID, "both scales and static_scale are given");
    args[6].scales.strides[0] = 0;
    assert_refused(args[6], KMINT_ERROR_INVALID, "must not overlap");
}

Test(quantize, a_call_is_the_problem_of_its_entry) {
    const struct {
        int32_t columns, groups, blocks;
    } cases[] = {{COLUMNS, 1, 0}, {COLUMNS, 3, 1}, {128, 1, 0}, {128, 1, 1}, {129, 2, 1}};
    for (size_t i = 0; i < KM_COUNT(cases); i++) {
        km_problem entry = {
            KM_OP_QUANTIZE_FP8,
            {[KM_QUANTIZE_COLUMNS] = cases[i].columns, [KM_QUANTIZE_SCALES] = cases[i].blocks}};
        const kmint_quantize_args args = valid(cases[i].columns, cases[i].groups);
        km_call call;
        KM_ASSERT_OK(km_op_quantize_fp8.complete(&entry));
        KM_ASSERT_OK(km_op_quantize_fp8.describe(&args, &call));
        cr_assert_not(call.empty);
        cr_assert_arr_eq(&entry, &call.problem, sizeof entry, "case %zu", i);
    }
}

Test(quantize, no_rows_is_empty) {
    kmint_quantize_args args = valid(COLUMNS, 1);
    args.input.shape[0] = args.out.shape[0] = args.scales.shape[0] = 0;
    km_call call;
    KM_ASSERT_OK(km_op_quantize_fp8.describe(&args, &call));
    cr_assert(call.empty);
}

typedef struct search {
    km_key key;
    bool found;
} search;

static km_key key_of(const km_problem *problem) {
    const km_arch *arch;
    km_recipe recipe = {0};
    km_unit unit;
    KM_ASSERT_OK(km_arch_find("sm_90a", &arch));
    KM_ASSERT_OK(km_op_at((km_op_id)problem->op)->choose(problem, arch, &recipe));
    KM_ASSERT_OK(km_unit_from_recipe(&recipe, arch, &unit));
    const km_key key = km_unit_key(&unit);
    km_unit_free(&unit);
    return key;
}

static kmint_status match(const km_problem *problem, void *user) {
    search *sought = user;
    const km_key key = key_of(problem);
    sought->found |= memcmp(&key, &sought->key, sizeof key) == 0;
    return KMINT_OK;
}

Test(quantize, an_open_entry_has_the_kernel_of_every_width) {
    const km_op_id ops[] = {KM_OP_QUANTIZE_FP8, KM_OP_RMS_NORM, KM_OP_ACT_AND_MUL};
    const int32_t widths[] = {1, 128, 129, 7168, 16384, 16385, 1 << 20};
    for (int form = 0; form < 3 * 3; form++) {
        const km_op *op = km_op_at(ops[form / 3]);
        const km_problem base = {ops[form / 3],
                                 {[KM_QUANTIZE_OUT_DTYPE] = KMINT_E4M3, [KM_QUANTIZE_SCALES] = form % 3}};
        km_problem open = base;
        open.field[KM_QUANTIZE_OPEN_SHAPE] = 1;
        KM_ASSERT_OK(op->complete(&open));
        for (size_t i = 0; i < KM_COUNT(widths); i++) {
            km_problem exact = base;
            exact.field[KM_QUANTIZE_COLUMNS] = widths[i];
            KM_ASSERT_OK(op->complete(&exact));
            search sought = {.key = key_of(&exact)};
            KM_ASSERT_OK(op->expand(&open, match, &sought));
            cr_expect(sought.found, "%s, scales %d, %d columns", op->name, form % 3, widths[i]);
        }
    }
}
