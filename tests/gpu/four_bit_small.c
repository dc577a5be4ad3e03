/* Small linear layers with 4-bit weights through the C API, for compute-sanitizer. Between them they take
 * every main loop, and K is long enough for a second lap of the ring. */
#include "base/util.h"
#include "support/gpu.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_TOKENS = 300 };

/* A matrix of random bytes from `least` to `most`. Those from 0x30 to 0x3f make ordinary numbers in every
 * format. */
static kmint_tensor random_matrix(kmint_dtype dtype, int64_t rows, int64_t columns, int least, int most) {
    static uint64_t state = 1;
    const size_t bytes = (size_t)(rows * columns) * (dtype == KMINT_BF16 ? 2 : 1);
    unsigned char *host = malloc(bytes);
    for (size_t i = 0; i < bytes; i++)
        host[i] = (unsigned char)km_random_between(&state, least, most);
    const kmint_tensor matrix = kmint_matrix(km_gpu_copy_of(host, bytes), dtype, rows, columns);
    free(host);
    return matrix;
}

static void expect_same_bits_in_every_batch(kmint_weight_format format, int group, kmint_dtype scale_dtype,
                                            int64_t n, int64_t k) {
    kmint_context *context = km_gpu_start();
    int64_t row_bytes = 0;
    KM_ASSERT_OK(kmint_packed_row_bytes(format, group, k, &row_bytes));
    kmint_pack_weight_args pack = {
        .size = sizeof pack,
        .codes = random_matrix(KMINT_U8, n, k / 2, 0, 255),
        .scales = random_matrix(scale_dtype, n, k / group, 0x30, 0x3f),
        .out = kmint_matrix(km_gpu_alloc((size_t)(n * row_bytes)), KMINT_U8, n, row_bytes),
        .format = format};
    if (format == KMINT_WEIGHT_INT4_ZEROS)
        pack.zeros = random_matrix(KMINT_U8, n, k / group, 0, 15);
    KM_ASSERT_OK(kmint_pack_weight(context, &pack, NULL));

    kmint_linear_args args = {.size = sizeof args,
                              .input = random_matrix(KMINT_BF16, MOST_TOKENS, k, 0x30, 0x3f),
                              .weight = pack.out,
                              .weight_format = format,
                              .weight_group = group,
                              .weight_scale_dtype = scale_dtype};
    uint16_t *all = calloc(2 * (size_t)(MOST_TOKENS * n), sizeof *all), *some = all + MOST_TOKENS * n;
    for (int64_t tokens = MOST_TOKENS; tokens > 0; tokens /= 5) {
        const size_t bytes = (size_t)(tokens * n) * sizeof *all;
        args.input.shape[0] = tokens;
        args.out = kmint_matrix(km_gpu_alloc(bytes), KMINT_BF16, tokens, n);
        KM_ASSERT_OK(kmint_linear(context, &args, NULL));
        km_gpu_download(tokens == MOST_TOKENS ? all : some, args.out.data, bytes);
        km_gpu_free(args.out.data);
        if (tokens < MOST_TOKENS)
            cr_expect_arr_eq(some, all, bytes, "%ld tokens have other bits", tokens);
    }
    cr_expect(isnormal(km_decode(KMINT_BF16, all[0])));
    free(all);
}

Test(four_bit_small, narrow_int4_with_zeros) {
    expect_same_bits_in_every_batch(KMINT_WEIGHT_INT4_ZEROS, 128, KMINT_BF16, 72, 7296);
}

Test(four_bit_small, mxfp4) {
    expect_same_bits_in_every_batch(KMINT_WEIGHT_MXFP4, 32, KMINT_U8, 4360, 1056);
}

Test(four_bit_small, wide_nvfp4) {
    expect_same_bits_in_every_batch(KMINT_WEIGHT_NVFP4, 16, KMINT_E4M3, 17000, 272);
}
