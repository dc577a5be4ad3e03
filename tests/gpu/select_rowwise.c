/* log_softmax and row_mean on a GPU: close to FP64, and the same bits however a row is reached. */
#include "base/dtype.h"
#include "base/util.h"
#include "gpu/logits.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct request {
    km_op_id op;
    kmint_dtype out_dtype;
    bool open_shape;
    int64_t spacing;          /* untouched elements after each of the output's */
    logits_geometry geometry; /* zero for the library's own */
} request;

static int64_t width_of(km_op_id op, int64_t columns) {
    return op == KM_OP_ROW_MEAN ? 1 : columns;
}

/* Returns the output on the host, packed. */
static char *run(kmint_context *context, kmint_tensor input, request ask) {
    const int64_t width = width_of(ask.op, input.shape[1]);
    const int64_t step = 1 + ask.spacing;
    const int64_t bytes = km_dtype_bytes(ask.out_dtype);
    const int64_t count = input.shape[0] * width;
    const size_t size = (size_t)(count * step * bytes);
    const kmint_row_args args = {sizeof args,
                                 input,
                                 {km_gpu_alloc(size),
                                  ask.out_dtype,
                                  ask.op == KM_OP_ROW_MEAN ? 1 : 2,
                                  {input.shape[0], width},
                                  {width * step, step}},
                                 ask.open_shape};
    if (ask.geometry.blocks)
        logits_launch_with(context, ask.op, &args, ask.geometry);
    else
        KM_ASSERT_OK((ask.op == KM_OP_ROW_MEAN ? kmint_row_mean : kmint_log_softmax)(context, &args, NULL));
    char *out = malloc(size);
    km_gpu_download(out, args.out.data, size);
    km_gpu_free(args.out.data);
    for (int64_t i = 0; ask.spacing && i < count; i++) {
        if ((unsigned char)out[(i * step + 1) * bytes] != KM_POISON)
            cr_assert_fail("a gap was written");
        memmove(out + i * bytes, out + i * step * bytes, (size_t)bytes);
    }
    return out;
}

/* Asserts that a result is what some value within `error` of the reference rounds to. */
static void check_rounded(double found, double wanted, double error, kmint_dtype dtype, const logits *source,
                          int64_t row) {
    const double low = km_decode(dtype, km_encode(dtype, wanted - error));
    const double high = km_decode(dtype, km_encode(dtype, wanted + error));
    if (!(low <= found && found <= high))
        logits_assert_close(found, wanted, 0, source, row);
}

static void check_log_softmax(const logits *source, int64_t row, const char *out, kmint_dtype dtype) {
    const logits_mass mass = logits_mass_of(source, row, 1);
    for (int64_t column = 0; column < source->columns; column++) {
        const double wanted = logits_log_probability(mass, logits_at(source, row, column));
        check_rounded(km_get(out, dtype, (size_t)(row * source->columns + column)), wanted,
                      2e-6 + 4e-7 * fabs(wanted), dtype, source, row);
    }
}

static void check_mean(const logits *source, int64_t row, const char *out, kmint_dtype dtype) {
    double sum = 0;
    double magnitude = 0;
    for (int64_t column = 0; column < source->columns; column++) {
        sum += logits_at(source, row, column);
        magnitude += fabs(logits_at(source, row, column));
    }
    const double count = (double)source->columns;
    const double error = isfinite(sum) ? 5e-6 * magnitude / count : 0;
    if (magnitude < 0x1p127 || !isfinite(magnitude)) /* between the two, FP32 sums may overflow */
        check_rounded(km_get(out, dtype, (size_t)row), sum / count, error, dtype, source, row);
}

static void check_same(kmint_context *context, const logits *source, logits_layout layout, request ask,
                       const char *first) {
    const kmint_tensor input = logits_upload(source, layout);
    char *out = run(context, input, ask);
    const int64_t bytes = width_of(ask.op, source->columns) * km_dtype_bytes(ask.out_dtype);
    for (int64_t row = 0; row < layout.rows; row++)
        if (memcmp(out + row * bytes, first + (row + layout.first_row) % source->distinct_rows * bytes,
                   (size_t)bytes) != 0)
            cr_assert_fail("row %ld of [%ld, %ld], %d blocks of %d warps: the bits changed", row, layout.rows,
                           source->columns, ask.geometry.blocks, ask.geometry.warps);
    logits_release(input, layout);
    free(out);
}

/* Checks `rows` patterns against FP64, and then their bits in every other setting up to `most_rows`. */
static void check(kmint_context *context, request ask, kmint_dtype dtype, int64_t columns, int64_t rows,
                  int64_t most_rows) {
    const logits source = logits_make(dtype, rows, columns);
    const logits_layout packed = {.rows = rows};
    const kmint_tensor input = logits_upload(&source, packed);
    char *first = run(context, input, ask);
    for (int64_t row = 0; row < rows; row++)
        (ask.op == KM_OP_ROW_MEAN ? check_mean : check_log_softmax)(&source, row, first, ask.out_dtype);
    for (int64_t count = 1, turn = 0; count <= most_rows; count = 3 * count + 1, turn++) {
        const request varied = {ask.op, ask.out_dtype, turn % 2 == 0, .spacing = turn == 1};
        check_same(context, &source, (logits_layout){count, 3 * turn, turn % 8, turn % 3}, varied, first);
    }
    for (size_t i = 0; ask.op != KM_OP_ROW_MEAN && (ask.geometry = logits_geometry_at(i)).blocks; i++)
        check_same(context, &source, packed, ask, first);
    km_gpu_free(input.data);
    free(first);
    free(source.host);
}

static void check_shapes(km_op_id op) {
    kmint_context *context = km_gpu_start();
    const request wide = {.op = op, .out_dtype = KMINT_F32};
    check(context, wide, KMINT_F32, 1, LOGITS_PATTERNS, 100000);
    check(context, wide, KMINT_BF16, 21, LOGITS_PATTERNS, 400);
    check(context, wide, KMINT_F16, 500, LOGITS_PATTERNS, 400);
    check(context, wide, KMINT_F32, 130, LOGITS_PATTERNS, 400);
    check(context, wide, KMINT_F32, 4096, LOGITS_PATTERNS, 400);
    check(context, wide, KMINT_F32, 129280, LOGITS_PATTERNS, 150);
    check(context, wide, KMINT_BF16, 600001, LOGITS_PATTERNS, 4);
    check(context, (request){.op = op, .out_dtype = KMINT_BF16}, KMINT_BF16, 50257, LOGITS_PATTERNS, 400);
    check(context, (request){.op = op, .out_dtype = KMINT_F16}, KMINT_F16, 2880, LOGITS_PATTERNS, 40);
}

Test(log_softmax, values_and_bits) {
    check_shapes(KM_OP_LOG_SOFTMAX);
}

Test(row_mean, values_and_bits) {
    check_shapes(KM_OP_ROW_MEAN);
}

Test(log_softmax, longest_row) {
    check(km_gpu_start(), (request){.op = KM_OP_LOG_SOFTMAX, .out_dtype = KMINT_F32}, KMINT_F32, 1 << 24, 2,
          1);
}

Test(row_mean, longest_row) {
    check(km_gpu_start(), (request){.op = KM_OP_ROW_MEAN, .out_dtype = KMINT_F32}, KMINT_F32, 1 << 24, 2, 1);
}

Test(log_softmax, golden_hash_on_sm_90) {
    kmint_context *context = km_gpu_start();
    const logits source = logits_make(KMINT_BF16, LOGITS_PATTERNS, 600001); /* has parts of several tiles */
    const kmint_tensor input = logits_upload(&source, (logits_layout){.rows = LOGITS_PATTERNS});
    char *out = run(context, input, (request){.op = KM_OP_LOG_SOFTMAX, .out_dtype = KMINT_F32});
    logits_assert_golden(out, sizeof(float) * LOGITS_PATTERNS * (size_t)source.columns, 0xf455f78bea6532ff);
    free(out);
    free(source.host);
}

Test(log_softmax, offsets_past_32_bits) {
    enum { COLUMNS = 2880, ROW_BYTES = 2 * COLUMNS };
    kmint_context *context = km_gpu_start();
    const int64_t stride = (INT64_C(1) << 32) + 8;
    const logits source = logits_make(KMINT_F16, 1, COLUMNS);
    char *memory = km_gpu_alloc((size_t)(stride + COLUMNS) * 2 + ROW_BYTES);
    km_gpu_upload(memory + stride * 2, source.host, ROW_BYTES);
    const kmint_row_args args = {.size = sizeof args,
                                 .input = {memory, KMINT_F16, 2, {2, COLUMNS}, {stride, 1}},
                                 .out = {memory + ROW_BYTES, KMINT_F16, 2, {2, COLUMNS}, {stride, 1}}};
    KM_ASSERT_OK(kmint_log_softmax(context, &args, NULL));
    char out[ROW_BYTES];
    km_gpu_download(out, memory + stride * 2 + ROW_BYTES, ROW_BYTES);
    check_log_softmax(&source, 0, out, KMINT_F16);
    km_gpu_free(memory);
    free(source.host);
}

Test(sanitize, log_softmax_and_row_mean) {
    kmint_context *context = km_gpu_start();
    check(context, (request){.op = KM_OP_LOG_SOFTMAX, .out_dtype = KMINT_F32}, KMINT_F32, 8193, 3, 4);
    check(context, (request){.op = KM_OP_ROW_MEAN, .out_dtype = KMINT_F32}, KMINT_F32, 8193, 3, 4);
}
