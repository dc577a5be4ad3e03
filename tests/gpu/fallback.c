/* A call has the same bits with its own kernels and with each that can stand in for them. */
#include "support/fallback.h"

#include "base/util.h"
#include "runtime/runtime.h"
#include "support/gpu.h"
#include "support/numbers.h"

#include <stdlib.h>
#include <string.h>

enum { INPUT_BYTES = 8 << 20, OUT_BYTES = 2 << 20, WORKSPACE_BYTES = 8 << 20 };

static kmint_context *with_own;
static char *inputs;
static void *out;

/* Every input is a window onto these bytes, which are moderate numbers of either sign in any dtype. */
static void start(void) {
    static unsigned char bytes[INPUT_BYTES];
    with_own = km_gpu_start();
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (unsigned char)((km_random(&seed) & 0x87) | 0x38);
    inputs = km_gpu_copy_of(bytes, sizeof bytes);
    out = km_gpu_alloc(OUT_BYTES);
}

static void *input(int index) {
    return inputs + (ptrdiff_t)index * 4096;
}

static void run(kmint_context *context, const km_op *op, const void *args, unsigned char *result) {
    km_gpu_fill(out, KM_POISON, OUT_BYTES);
    KM_ASSERT_OK(km_run(context, op, args, NULL));
    km_gpu_download(result, out, OUT_BYTES);
    km_gpu_check_guards(out);
}

/* The most general kernel comes first, so that each new one is the nearest that the cache holds. */
static void expect_same_bits_after(int most_steps, const km_op *op, const void *args) {
    static unsigned char wanted[OUT_BYTES], found[OUT_BYTES];
    run(with_own, op, args, wanted);
    cr_assert(wanted[1] != KM_POISON && wanted[1] != 0, "the result starts with a NaN, a zero or poison");
    for (int steps = most_steps; steps > 0; steps--) {
        km_buffer log = {0};
        km_warm_fallbacks(op, args, steps);
        kmint_context *server = km_server_context(KMINT_COMPILE_NEVER, &log);
        run(server, op, args, found);
        cr_expect_eq(km_test_stats(server).fallbacks, 1);
        cr_expect(steps == most_steps || !strstr(km_buffer_text(&log), "unaligned"), "%s", log.data);
        cr_expect(memcmp(wanted, found, OUT_BYTES) == 0, "other bits after %s", km_buffer_text(&log));
        kmint_destroy(server);
        km_buffer_free(&log);
    }
}

/* [m, k] by an [n, k] weight. */
static kmint_gemm_args product(kmint_dtype dtype, kmint_dtype out_dtype, int64_t m, int64_t n, int64_t k) {
    start();
    return (kmint_gemm_args){.size = sizeof(kmint_gemm_args),
                             .a = kmint_matrix(input(0), dtype, m, k),
                             .b = kmint_transposed(kmint_matrix(input(1), dtype, n, k)),
                             .out = kmint_matrix(out, out_dtype, m, n),
                             .bias = kmint_vector(input(2), KMINT_BF16, n)};
}

Test(fallback, bf16_with_a_gate) {
    kmint_gemm_args args = product(KMINT_BF16, KMINT_BF16, 300, 1056, 1000);
    args.activation = KMINT_ACTIVATION_SILU;
    args.out.shape[1] /= 2;
    expect_same_bits_after(2, &km_op_gemm, &args);
}

Test(fallback, f16_transposed_in_a_batch) {
    kmint_gemm_args args = product(KMINT_F16, KMINT_F32, 0, 200, 0);
    args.a = kmint_transposed(kmint_matrices(input(0), KMINT_F16, 3, 328, 72));
    args.b = kmint_matrices(input(1), KMINT_F16, 3, 328, 200);
    args.out = kmint_matrices(out, KMINT_F32, 3, 72, 200);
    expect_same_bits_after(2, &km_op_gemm, &args);
}

Test(fallback, f32_router) {
    const kmint_gemm_args args = product(KMINT_F32, KMINT_F32, 5, 256, 3072);
    expect_same_bits_after(2, &km_op_gemm, &args);
}

Test(fallback, one_column) {
    const kmint_gemm_args args = product(KMINT_BF16, KMINT_BF16, 9, 1, 2048);
    expect_same_bits_after(1, &km_op_gemm, &args);
}

Test(fallback, fp8_with_row_scales) {
    kmint_gemm_args args = product(KMINT_E4M3, KMINT_BF16, 7, 520, 2064);
    args.a_scale = kmint_vector(input(3), KMINT_F32, 7);
    args.b_scale = kmint_vector(input(4), KMINT_F32, 520);
    expect_same_bits_after(2, &km_op_gemm, &args);
}

Test(fallback, fp8_with_one_block_of_k) {
    kmint_gemm_args args = product(KMINT_E4M3, KMINT_F32, 130, 384, 128);
    args.a_scale = kmint_matrix(input(3), KMINT_F32, 130, 1);
    args.b_scale = kmint_matrix(input(4), KMINT_F32, 3, 1);
    expect_same_bits_after(2, &km_op_gemm, &args);
}

Test(fallback, log_softmax) {
    start();
    const kmint_row_args args = {.size = sizeof args,
                                 .input = kmint_matrix(input(0), KMINT_BF16, 5, 50257),
                                 .out = kmint_matrix(out, KMINT_BF16, 5, 50257)};
    expect_same_bits_after(1, &km_op_log_softmax, &args);
}

static kmint_tensor workspace(void) {
    return kmint_vector(km_gpu_alloc(WORKSPACE_BYTES), KMINT_U8, WORKSPACE_BYTES);
}

Test(fallback, linear_with_block_scales_and_a_gate) {
    start();
    const kmint_linear_args args = {.size = sizeof args,
                                    .input = kmint_matrix(input(0), KMINT_BF16, 200, 1152),
                                    .weight = kmint_matrix(input(1), KMINT_E4M3, 512, 1152),
                                    .weight_scale = kmint_matrix(input(2), KMINT_F32, 4, 9),
                                    .out = kmint_matrix(out, KMINT_BF16, 200, 256),
                                    .workspace = workspace(),
                                    .activation = KMINT_ACTIVATION_GELU_TANH};
    expect_same_bits_after(2, &km_op_linear, &args);
}

static void expect_same_layer(kmint_dtype weight_dtype) {
    enum { TOKENS = 50, K = 3, EXPERTS = 6, H = 384, I = 256 };
    start();
    int32_t experts[TOKENS * K];
    for (size_t i = 0; i < KM_COUNT(experts); i++)
        experts[i] = (int32_t)(i * i % (EXPERTS + 1));
    kmint_moe_args args = {.size = sizeof args,
                           .x = kmint_matrix(input(0), KMINT_BF16, TOKENS, H),
                           .gate_up = kmint_matrices(input(1), weight_dtype, EXPERTS, 2 * (int64_t)I, H),
                           .down = kmint_matrices(input(2), weight_dtype, EXPERTS, H, I),
                           .weights = kmint_matrix(input(3), KMINT_F32, TOKENS, K),
                           .experts =
                               kmint_matrix(km_gpu_copy_of(experts, sizeof experts), KMINT_I32, TOKENS, K),
                           .out = kmint_matrix(out, KMINT_BF16, TOKENS, H),
                           .workspace = workspace()};
    if (weight_dtype == KMINT_E4M3) {
        args.gate_up_scale = kmint_matrices(input(4), KMINT_F32, EXPERTS, 2 * I / 128, H / 128);
        args.down_scale = kmint_matrices(input(5), KMINT_F32, EXPERTS, H / 128, I / 128);
    }
    expect_same_bits_after(1, &km_op_moe, &args);
}

Test(fallback, bf16_experts) {
    expect_same_layer(KMINT_BF16);
}

Test(fallback, fp8_experts) {
    expect_same_layer(KMINT_E4M3);
}
