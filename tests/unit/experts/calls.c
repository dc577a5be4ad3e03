#include "calls.h"

#include "base/dtype.h"
#include "base/util.h"

void *address(int role) {
    return (void *)((uintptr_t)(role + 1) << 50); // NOLINT(performance-no-int-to-ptr): never read
}

kmint_tensor weight_scales(int role, int scales, int64_t experts, int64_t n, int64_t k) {
    if (scales == KM_SCALES_BLOCK)
        return kmint_matrices(address(role), KMINT_F32, experts, km_ceil_div(n, KM_FP8_BLOCK),
                              km_ceil_div(k, KM_FP8_BLOCK));
    return scales == KM_SCALES_ROW ? kmint_matrix(address(role), KMINT_F32, experts, n)
                                   : kmint_vector(address(role), KMINT_F32, experts);
}

kmint_grouped_matmul_args grouped_call(const km_problem *entry, int64_t m, bool counts) {
    const int32_t *field = entry->field;
    const int64_t experts = field[KM_GEMM_BATCH], n = field[KM_GEMM_N], k = field[KM_GEMM_K];
    const int64_t batch = counts ? experts : 1, columns = field[KM_GEMM_ACTIVATION] ? n / 2 : n;
    const kmint_dtype dtype = (kmint_dtype)field[KM_GEMM_DTYPE];
    const kmint_dtype out = field[KM_GEMM_OUT_DTYPE] ? KMINT_F32 : km_gemm_default_out(dtype);
    const int64_t blocks = field[KM_GEMM_SCALES] == KM_SCALES_BLOCK ? km_ceil_div(k, KM_FP8_BLOCK) : 1;
    kmint_grouped_matmul_args args = {.size = sizeof args,
                                      .a = counts ? kmint_matrices(address(A), dtype, batch, m, k)
                                                  : kmint_matrix(address(A), dtype, m, k),
                                      .b = kmint_transposed(kmint_matrices(address(B), dtype, experts, n, k)),
                                      .out = counts ? kmint_matrices(address(OUT), out, batch, m, columns)
                                                    : kmint_matrix(address(OUT), out, m, columns),
                                      .activation = (kmint_activation)field[KM_GEMM_ACTIVATION]};
    *(counts ? &args.counts : &args.offsets) = kmint_vector(address(GROUPS), KMINT_I32, experts);
    if (km_dtype_is_fp8(dtype)) {
        args.a_scale = kmint_matrices(address(A_SCALE), KMINT_F32, batch, m, blocks);
        args.b_scale = weight_scales(B_SCALE, field[KM_GEMM_SCALES], experts, n, k);
    }
    if (field[KM_GEMM_B_LAYOUT]) {
        args.b = kmint_matrices(address(B), dtype, experts, k, n);
        if (blocks > 1)
            args.b_scale = kmint_transposed(weight_scales(B_SCALE, KM_SCALES_BLOCK, experts, k, n));
    }
    return args;
}

kmint_moe_args moe_call(const km_problem *entry, int64_t tokens, int64_t k) {
    const int32_t *field = entry->field;
    const int64_t experts = field[KM_MOE_EXPERTS], h = field[KM_MOE_HIDDEN],
                  inner = field[KM_MOE_INTERMEDIATE];
    const kmint_dtype dtype = (kmint_dtype)field[KM_MOE_DTYPE];
    const kmint_dtype weight = field[KM_MOE_WEIGHT_DTYPE] ? (kmint_dtype)field[KM_MOE_WEIGHT_DTYPE] : dtype;
    /* The largest layers need a workspace of far more than 2^31 bytes. */
    kmint_moe_args args = {.size = sizeof args,
                           .x = kmint_matrix(address(A), dtype, tokens, h),
                           .gate_up = kmint_matrices(address(B), weight, experts, 2 * inner, h),
                           .down = kmint_matrices(address(DOWN), weight, experts, h, inner),
                           .weights = kmint_matrix(address(WEIGHTS), KMINT_F32, tokens, k),
                           .experts = kmint_matrix(address(GROUPS), KMINT_I32, tokens, k),
                           .out = kmint_matrix(address(OUT), dtype, tokens, h),
                           .workspace = kmint_vector(address(WORKSPACE), KMINT_U8, INT64_C(1) << 40),
                           .activation = field[KM_MOE_ACTIVATION] ? KMINT_ACTIVATION_GELU_TANH : 0};
    if (weight != dtype) {
        args.gate_up_scale = weight_scales(A_SCALE, field[KM_MOE_SCALES], experts, 2 * inner, h);
        args.down_scale = weight_scales(B_SCALE, field[KM_MOE_SCALES], experts, h, inner);
    }
    if (field[KM_MOE_SCALES] == KM_MOE_STATIC_SCALES)
        args.gate_up_input_scale = args.down_input_scale = kmint_vector(address(WEIGHTS), KMINT_F32, 1);
    return args;
}
