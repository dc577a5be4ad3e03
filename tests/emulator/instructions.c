/* The instructions that pass data between lanes. Matrix instructions have the manuals' layouts, and add their
 * products in order with one rounding at the end; real ones round in ways of their own. */
#include "machine.h"

#include "base/dtype.h"
#include "support/numbers.h"

#include <math.h>
#include <string.h>

typedef struct shuffle_lane {
    uint32_t offered, taken;
    int source;
} shuffle_lane;

static void shuffle(void *const *lanes, int count) {
    for (int i = 0; i < count; i++) {
        shuffle_lane *lane = lanes[i];
        lane->taken = ((const shuffle_lane *)lanes[lane->source & (count - 1)])->offered;
    }
}

uint32_t km_shuffle(uint32_t value, int lane) {
    shuffle_lane own = {.offered = value, .source = lane};
    km_warp_step(&own, shuffle);
    return own.taken;
}

typedef struct ldmatrix_lane {
    uint16_t row[8];
    uint16_t taken[4][2];
    bool transpose;
} ldmatrix_lane;

static void ldmatrix(void *const *lanes, int count) {
    for (int i = 0; i < count; i++) {
        ldmatrix_lane *lane = lanes[i];
        for (int matrix = 0; matrix < 4; matrix++) {
            for (int half = 0; half < 2; half++) {
                const int row = i / 4, column = i % 4 * 2 + half;
                const ldmatrix_lane *holder = lanes[8 * matrix + (lane->transpose ? column : row)];
                lane->taken[matrix][half] = holder->row[lane->transpose ? row : column];
            }
        }
    }
}

void km_ldmatrix(uint32_t *words, const void *row, int count, bool transpose) {
    ldmatrix_lane own = {.transpose = transpose};
    memcpy(own.row, row, sizeof own.row);
    km_warp_step(&own, ldmatrix);
    memcpy(words, own.taken, (size_t)count * sizeof *words);
}

enum { DEEPEST = 32 };

typedef struct matrix_lane {
    float *sums;
    const void *x, *y;
    kmint_dtype x_dtype, y_dtype;
    bool flush_subnormals;
} matrix_lane;

/* Decoding is most of the work, so each code is decoded once. */
static double item(const matrix_lane *lane, const void *items, kmint_dtype dtype, int index) {
    static double values[KMINT_E5M2FNUZ + 1][1 << 16];
    static bool known[KMINT_E5M2FNUZ + 1][1 << 16];
    uint32_t code = 0;
    const int bytes = km_dtype_bytes(dtype);
    memcpy(&code, (const char *)items + (size_t)index * (size_t)bytes, (size_t)bytes);
    if (dtype == KMINT_F32)
        return km_decode(dtype, code);
    if (!known[dtype][code]) {
        values[dtype][code] = km_decode(dtype, code);
        known[dtype][code] = true;
    }
    const double value = values[dtype][code];
    return lane->flush_subnormals && fabs(value) < (dtype == KMINT_F16 ? 0x1p-14 : 0x1p-126) ? 0 : value;
}

static void accumulate(float *sum, const double *x, const double *y, int depth) {
    double total = *sum;
    for (int k = 0; k < depth; k++)
        total += x[k] * y[k];
    *sum = (float)total;
}

/* m16n8k16 and m16n8k32. */
static void mma_sync(void *const *lanes, int count) {
    const int run = km_dtype_is_fp8(((const matrix_lane *)lanes[0])->x_dtype) ? 4 : 2;
    double x[16][DEEPEST] = {0}, y[8][DEEPEST] = {0};
    for (int i = 0; i < count; i++) {
        const matrix_lane *lane = lanes[i];
        const int group = i / 4, k = i % 4 * run;
        for (int e = 0; e < 4 * run; e++)
            x[group + e / run % 2 * 8][k + e % run + e / (2 * run) * 4 * run] =
                item(lane, lane->x, lane->x_dtype, e);
        for (int e = 0; e < 2 * run; e++)
            y[group][k + e % run + e / run * 4 * run] = item(lane, lane->y, lane->y_dtype, e);
    }
    for (int i = 0; i < count; i++)
        for (int e = 0; e < 4; e++)
            accumulate(((matrix_lane *)lanes[i])->sums + e, x[i / 4 + e / 2 * 8], y[i % 4 * 2 + e % 2],
                       8 * run);
}

// NOLINTNEXTLINE(readability-non-const-parameter): written through the lane
void km_mma_sync(float *sums, const uint32_t *x, int x_dtype, const uint32_t *y, int y_dtype) {
    km_warp_step(&(matrix_lane){sums, x, y, (kmint_dtype)x_dtype, (kmint_dtype)y_dtype, false}, mma_sync);
}

/* 16x16x4, 16x16x16 and 16x16x32. */
static void mfma(void *const *lanes, int count) {
    const kmint_dtype dtype = ((const matrix_lane *)lanes[0])->x_dtype;
    const int run = dtype == KMINT_F32 ? 1 : km_dtype_is_fp8(dtype) ? 8 : 4;
    double x[16][DEEPEST] = {0}, y[16][DEEPEST] = {0};
    for (int i = 0; i < count; i++) {
        const matrix_lane *lane = lanes[i];
        for (int e = 0; e < run; e++) {
            x[i % 16][i / 16 * run + e] = item(lane, lane->x, lane->x_dtype, e);
            y[i % 16][i / 16 * run + e] = item(lane, lane->y, lane->y_dtype, e);
        }
    }
    for (int i = 0; i < count; i++)
        for (int e = 0; e < 4; e++)
            accumulate(((matrix_lane *)lanes[i])->sums + e, x[i / 16 * 4 + e], y[i % 16], 4 * run);
}

// NOLINTNEXTLINE(readability-non-const-parameter): written through the lane
void km_mfma(float *sums, uint64_t x, int x_dtype, uint64_t y, int y_dtype, bool flush_subnormals) {
    km_warp_step(&(matrix_lane){sums, &x, &y, (kmint_dtype)x_dtype, (kmint_dtype)y_dtype, flush_subnormals},
                 mfma);
}
