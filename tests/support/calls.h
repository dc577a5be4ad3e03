/* Small valid calls for the fake driver, which never follows their addresses. */
#pragma once

#include <kmint.h>

static inline void *km_fake_address(int index) {
    return (void *)((uintptr_t)(index + 1) << 32);
}

/* BF16: [m, 128] by a [64, 128] weight. */
static inline kmint_gemm_args km_small_gemm(int64_t m) {
    return (kmint_gemm_args){.size = sizeof(kmint_gemm_args),
                             .a = kmint_matrix(km_fake_address(0), KMINT_BF16, m, 128),
                             .b = kmint_transposed(kmint_matrix(km_fake_address(1), KMINT_BF16, 64, 128)),
                             .out = kmint_matrix(km_fake_address(2), KMINT_BF16, m, 64)};
}

/* BF16 [m, 256] by a [256, 256] FP8 weight with block scales. */
static inline kmint_linear_args km_small_linear(int64_t m) {
    return (kmint_linear_args){.size = sizeof(kmint_linear_args),
                               .input = kmint_matrix(km_fake_address(0), KMINT_BF16, m, 256),
                               .weight = kmint_matrix(km_fake_address(1), KMINT_E4M3, 256, 256),
                               .weight_scale = kmint_matrix(km_fake_address(2), KMINT_F32, 2, 2),
                               .out = kmint_matrix(km_fake_address(3), KMINT_BF16, m, 256),
                               .workspace = kmint_vector(km_fake_address(4), KMINT_U8, 1 << 20)};
}

static inline kmint_select_args km_small_argmax(int64_t rows, int64_t columns) {
    return (kmint_select_args){.size = sizeof(kmint_select_args),
                               .input = kmint_matrix(km_fake_address(0), KMINT_F32, rows, columns),
                               .indices = kmint_vector(km_fake_address(1), KMINT_I64, rows)};
}

/* A kernel named "store" whose one parameter is an int pointer. It compiles far faster than any op's. */
static inline kmint_kernel_source km_small_kernel(const kmint_constant *value) {
    return (kmint_kernel_source){.size = sizeof(kmint_kernel_source),
                                 .name = "store",
                                 .text = "extern \"C\" __global__ void store(int *to) { *to = VALUE; }",
                                 .constants = value,
                                 .constant_count = 1};
}
