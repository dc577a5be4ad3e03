/* Bad arguments and entries of grouped_matmul and moe are refused with the rule. */
#include "calls.h"

#include "base/util.h"
#include "manifest/manifest.h"
#include "ops/sequence.h"
#include "support/program.h"
#include "support/test.h"

#include <stdlib.h>

static kmint_status describe(const km_op *op, const void *args) {
    km_sequence sequence;
    return km_sequence_describe(op, args, &sequence);
}

/* Makes one change to `args`, a copy of the call `good`. */
#define REFUSED(op, change, status, part)                                                                    \
    do {                                                                                                     \
        args = good;                                                                                         \
        change;                                                                                              \
        KM_ASSERT_FAILS(describe(&km_op_##op, &args), KMINT_ERROR_##status, part);                           \
    } while (0)

#define BAD_PRODUCT(...) REFUSED(grouped_matmul, __VA_ARGS__)
#define BAD_LAYER(...) REFUSED(moe, __VA_ARGS__)

Test(experts, a_bad_grouped_product_is_refused_with_the_rule) {
    const km_problem entry = {KM_OP_GROUPED_MATMUL, {4, 64, 32, KMINT_BF16}};
    const kmint_grouped_matmul_args good = grouped_call(&entry, 10, false);
    kmint_grouped_matmul_args args;
    KM_ASSERT_OK(describe(&km_op_grouped_matmul, &good));
    BAD_PRODUCT(args.counts = args.offsets, INVALID, "offsets and counts are both given; give one");
    BAD_PRODUCT(args.offsets = (kmint_tensor){0}, INVALID, "offsets and counts are both missing");
    BAD_PRODUCT(args.offsets.shape[0] = 5, INVALID, "offsets is [5] but b is [4, 32, 64]; it must be [4]");
    BAD_PRODUCT(args.offsets.dtype = KMINT_I64, UNSUPPORTED, "i32");
    BAD_PRODUCT(args.offsets.data = args.out.data, INVALID, "overlaps");
    BAD_PRODUCT(args.b.shape[0] = args.offsets.shape[0] = 1025, UNSUPPORTED,
                "1025 experts; the most is 1024");
    BAD_PRODUCT(args.a = grouped_call(&entry, 10, true).a, INVALID, "with offsets, a must be [M, K]");
    BAD_PRODUCT((args = grouped_call(&entry, 10, true)).a.shape[0] = 3, INVALID, "a must be [E, M, K]");
    BAD_PRODUCT(args.a.shape[1] = 24, INVALID, "the inner sizes must match");
    BAD_PRODUCT(args.out.shape[0] = 9, INVALID, "it must be [10, 64]");
    BAD_PRODUCT(args.activation = KMINT_ACTIVATION_SILU, INVALID, "it must be [10, 32]");
    BAD_PRODUCT((args.activation = 9, args.out.shape[1] = 32), INVALID, "activation is 9");
    BAD_PRODUCT(args = grouped_call(&entry, 1 << 29, true), INVALID, "under 2^31 rows");
    BAD_PRODUCT(args.expected_rows = -1, INVALID, "expected_rows is -1; it must not be negative");
    BAD_PRODUCT(args.bias = kmint_matrix(address(WEIGHTS), KMINT_F32, 1, 64), INVALID, "it must be [4, 64]");
    BAD_PRODUCT(args.b.dtype = KMINT_F16, UNSUPPORTED, "a is bf16 and b is f16");
    BAD_PRODUCT(args.b_scale = weight_scales(B_SCALE, 0, 4, 64, 32), INVALID, "only FP8 has scales");
}

Test(experts, bad_scales_of_a_grouped_product_are_refused_with_the_rule) {
    km_problem entry = {KM_OP_GROUPED_MATMUL, {4, 256, 256, KMINT_E4M3, [KM_GEMM_SCALES] = KM_SCALES_BLOCK}};
    const kmint_grouped_matmul_args good = grouped_call(&entry, 10, false);
    kmint_grouped_matmul_args args;
    KM_ASSERT_OK(describe(&km_op_grouped_matmul, &good));
    BAD_PRODUCT(args.a_scale = (kmint_tensor){0}, INVALID, "a_scale is missing");
    BAD_PRODUCT(args.b_scale = (kmint_tensor){0}, INVALID, "b_scale is missing");
    BAD_PRODUCT(args.b_scale.shape[0] = 3, INVALID, "[4, 256] per row of the weight, or [4, 2, 2] per block");
    BAD_PRODUCT(args.b_scale = kmint_transposed(args.b_scale), INVALID, "or that transposed");
    BAD_PRODUCT(args.a_scale.shape[2] = 1, INVALID, "a last size of ceil(K / 128)");
    BAD_PRODUCT(args.b_scale = weight_scales(B_SCALE, KM_SCALES_ROW, 4, 256, 256), INVALID,
                "a last size of 1");
    entry.field[KM_GEMM_K] = 0; /* the scales are empty, so a kernel must not read them */
    BAD_PRODUCT(args = grouped_call(&entry, 10, false), INVALID, "K is 0");
}

Test(experts, a_bad_layer_is_refused_with_the_rule) {
    km_problem entry = {KM_OP_MOE, {4, 256, 128, KMINT_BF16}};
    kmint_moe_args good = moe_call(&entry, 10, 2), args;
    KM_ASSERT_OK(describe(&km_op_moe, &good));
    BAD_LAYER(args.gate_up.shape[1] = 128, INVALID, "must be [tokens, h], [E, 2 I, h] and [E, h, I]");
    BAD_LAYER(args.down.shape[0] = 3, INVALID, "down is [3, 256, 128]");
    BAD_LAYER(args.x.shape[1] = args.out.shape[1] = 128, INVALID, "x is [10, 128]");
    BAD_LAYER(args.down.shape[0] = args.gate_up.shape[0] = 1025, UNSUPPORTED, "the most is 1024");
    BAD_LAYER(args.down.dtype = KMINT_F16, UNSUPPORTED, "the dtypes must match");
    BAD_LAYER(args.down.dtype = args.gate_up.dtype = KMINT_F16, UNSUPPORTED, "the same or FP8");
    BAD_LAYER(args.out.shape[0] = 9, INVALID, "out is [9, 256] in bf16; they must match");
    BAD_LAYER(args.out.data = (char *)args.x.data + 16, INVALID, "overlaps");
    BAD_LAYER(args.weights.shape[1] = 1, INVALID, "the last two must be [tokens, k]");
    BAD_LAYER(args = moe_call(&entry, 10, 0), INVALID, "with k at least 1");
    BAD_LAYER(args = moe_call(&entry, 1 << 20, 1 << 11), INVALID, "under 2^31 elements");
    BAD_LAYER(args.activation = 9, INVALID, "activation is 9");
    BAD_LAYER(args.down_bias = kmint_matrix(address(B), KMINT_F32, 4, 128), INVALID, "it must be [4, 256]");
    BAD_LAYER(args.workspace.shape[0] = 100, INVALID, "as kmint_moe_workspace tells");
    BAD_LAYER(args.down_scale = weight_scales(B_SCALE, 0, 4, 1, 1), INVALID, "only FP8 has scales");
    BAD_LAYER(args.ue8m0 = true, INVALID, "ue8m0 is set");

    entry.field[KM_MOE_WEIGHT_DTYPE] = KMINT_E4M3;
    entry.field[KM_MOE_SCALES] = KM_SCALES_BLOCK;
    good = moe_call(&entry, 10, 2);
    KM_ASSERT_OK(describe(&km_op_moe, &good));
    const kmint_tensor one = kmint_vector(address(WEIGHTS), KMINT_F32, 1);
    BAD_LAYER(args.down_scale = (kmint_tensor){0}, INVALID, "down_scale is missing");
    BAD_LAYER(args.down_scale = weight_scales(B_SCALE, 0, 4, 1, 1), INVALID, "both must be");
    BAD_LAYER(args.down_input_scale = one, INVALID, "give both or neither");
    BAD_LAYER(args.down_input_scale = args.gate_up_input_scale = one, INVALID, "those need none");
    entry.field[KM_MOE_INTERMEDIATE] = 192;
    BAD_LAYER(args = moe_call(&entry, 10, 2), UNSUPPORTED, "192 rows each; with block scales");
}

Test(experts, a_bad_entry_is_refused_with_the_rule) {
#define PRODUCT "{'op': 'grouped_matmul', 'experts': 8, 'k': 256"
#define LAYER "{'op': 'moe', 'experts': 8, 'hidden': 256"
    static const char *const cases[][2] = {
        {PRODUCT "}", "n is missing; it must be at least 1"},
        {PRODUCT ", 'n': 64, 'rows': 8}", "rows"},
        {PRODUCT ", 'n': 63, 'activation': 'silu'}", "it must be even"},
        {PRODUCT ", 'n': 64, 'scales': 'block'}", "only FP8 has scales"},
        {PRODUCT ", 'n': 64, 'out_dtype': 'f16'}", "it must be the same or f32"},
        {"{'op': 'moe', 'experts': 1025, 'hidden': 8, 'intermediate': 8}", "1024"},
        {LAYER "}", "intermediate is missing; it must be at least 1"},
        {LAYER ", 'intermediate': 64, 'dtype': 'f32'}", "it must be bf16 or f16"},
        {LAYER ", 'intermediate': 64, 'weight_dtype': 'f16'}", "the same or FP8"},
        {LAYER ", 'intermediate': 64, 'scales': 'static'}", "only FP8 has scales"},
        {LAYER ", 'intermediate': 64, 'weight_dtype': 'e4m3', 'scales': 'block'}", "whole blocks of 128"},
    };
    for (size_t i = 0; i < KM_COUNT(cases); i++) {
        char *text = km_double_quoted(cases[i][0]);
        km_workload workload = {0};
        cr_assert_neq(km_manifest_parse_entry("a test", text, &workload), KMINT_OK, "%s", text);
        km_assert_contains(kmint_last_error(), cases[i][1]);
        km_workload_free(&workload);
        free(text);
    }
}
