/* Small expert layers through the C API, one for each kind of kernel, for compute-sanitizer. Every operand
 * has guard bands, and the workspace has exactly the size that kmint asks for. */
#include "base/dtype.h"
#include "base/util.h"
#include "support/gpu.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { EXPERTS = 4, CHOSEN = 3, INTERMEDIATE = 128, MOST_TOKENS = 150 };

static kmint_tensor random_tensor(kmint_dtype dtype, int64_t batch, int64_t rows, int64_t columns) {
    static uint64_t state = 1;
    const size_t bytes = (size_t)km_dtype_bytes(dtype), count = (size_t)(batch * rows * columns);
    unsigned char *host = malloc(count * bytes);
    for (size_t i = 0; i < count; i++) {
        /* A third of the choices lie on either side of this rank's experts. */
        const uint32_t bits = dtype == KMINT_I32
                                  ? (uint32_t)km_random_between(&state, -1, EXPERTS)
                                  : km_encode(dtype, (double)km_random_between(&state, -64, 64) / 64);
        memcpy(host + i * bytes, &bits, bytes);
    }
    const void *data = km_gpu_copy_of(host, count * bytes);
    free(host);
    return batch > 1 ? kmint_matrices(data, dtype, batch, rows, columns)
                     : kmint_matrix(data, dtype, rows, columns);
}

/* INT4 with groups of 32. The codes are the bytes of random FP8. */
static kmint_tensor random_packed(kmint_context *context, int64_t n, int64_t k) {
    int64_t row_bytes = 0;
    KM_ASSERT_OK(kmint_packed_row_bytes(KMINT_WEIGHT_INT4, 32, k, &row_bytes));
    void *packed = km_gpu_alloc((size_t)(EXPERTS * n * row_bytes));
    kmint_pack_weight_args args = {.size = sizeof args,
                                   .codes = random_tensor(KMINT_E4M3, EXPERTS, n, k / 2),
                                   .scales = random_tensor(KMINT_BF16, EXPERTS, n, k / 32),
                                   .out = kmint_matrices(packed, KMINT_U8, EXPERTS, n, row_bytes),
                                   .format = KMINT_WEIGHT_INT4};
    args.codes.dtype = KMINT_U8;
    KM_ASSERT_OK(kmint_pack_weight(context, &args, NULL));
    return args.out;
}

/* Runs the first `tokens` of the layer, and downloads their results. */
static void run(kmint_context *context, kmint_moe_args args, int64_t tokens, uint16_t *results) {
    const size_t out_bytes = (size_t)(tokens * args.x.shape[1]) * sizeof *results;
    args.x.shape[0] = args.weights.shape[0] = args.experts.shape[0] = tokens;
    args.out = kmint_matrix(km_gpu_alloc(out_bytes), KMINT_BF16, tokens, args.x.shape[1]);
    size_t bytes = 0;
    KM_ASSERT_OK(kmint_moe_workspace(&args, &bytes));
    args.workspace = kmint_vector(km_gpu_alloc(bytes), KMINT_U8, (int64_t)bytes);
    KM_ASSERT_OK(kmint_moe(context, &args, NULL));
    km_gpu_download(results, args.out.data, out_bytes);
    km_gpu_free(args.out.data);
    km_gpu_free(args.workspace.data);
}

static void expect_same_bits_in_every_batch(kmint_dtype weight_dtype, int64_t hidden) {
    kmint_context *context = km_gpu_start();
    kmint_moe_args args = {.size = sizeof args,
                           .x = random_tensor(KMINT_BF16, 1, MOST_TOKENS, hidden),
                           .weights = random_tensor(KMINT_F32, 1, MOST_TOKENS, CHOSEN),
                           .experts = random_tensor(KMINT_I32, 1, MOST_TOKENS, CHOSEN),
                           .down_bias = random_tensor(KMINT_BF16, 1, EXPERTS, hidden)};
    if (weight_dtype == KMINT_U8) {
        args.gate_up = random_packed(context, 2 * INTERMEDIATE, hidden);
        args.down = random_packed(context, hidden, INTERMEDIATE);
        args.weight_format = KMINT_WEIGHT_INT4;
        args.weight_group = 32;
        args.weight_scale_dtype = KMINT_BF16;
    } else {
        args.gate_up = random_tensor(weight_dtype, EXPERTS, 2 * INTERMEDIATE, hidden);
        args.down = random_tensor(weight_dtype, EXPERTS, hidden, INTERMEDIATE);
    }
    if (km_dtype_is_fp8(weight_dtype)) {
        args.gate_up_scale = random_tensor(KMINT_F32, EXPERTS, 2, km_ceil_div(hidden, 128));
        args.down_scale = random_tensor(KMINT_F32, EXPERTS, km_ceil_div(hidden, 128), 1);
    }
    uint16_t *all = calloc(2 * (size_t)(MOST_TOKENS * hidden), sizeof *all),
             *some = all + MOST_TOKENS * hidden;
    run(context, args, MOST_TOKENS, all);
    int64_t ordinary = 0;
    for (int64_t i = 0; i < MOST_TOKENS * hidden; i++)
        ordinary += isnormal(km_decode(KMINT_BF16, all[i]));
    cr_expect_gt(ordinary, MOST_TOKENS * hidden * 8 / 10);
    for (int64_t tokens = 1; tokens < MOST_TOKENS / 2; tokens *= 5) {
        run(context, args, tokens, some);
        cr_expect_arr_eq(some, all, (size_t)(tokens * hidden) * sizeof *all, "%ld tokens have other bits",
                         tokens);
    }
    free(all);
}

Test(experts_small, bf16) {
    expect_same_bits_in_every_batch(KMINT_BF16, 328);
}

Test(experts_small, fp8_blocks) {
    expect_same_bits_in_every_batch(KMINT_E4M3, 400);
}

/* Few tokens take the relay, and many the wide tile. */
Test(experts_small, four_bit) {
    expect_same_bits_in_every_batch(KMINT_U8, 1504);
}

Test(experts_small, unaligned) {
    expect_same_bits_in_every_batch(KMINT_BF16, 75);
}
