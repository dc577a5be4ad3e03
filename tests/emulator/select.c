/* The selection family on the emulator, at both widths of warp, against a stable sort and FP64. */
#include "emulator.h"

#include "base/dtype.h"
#include "base/util.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { PLAIN, TIED, RISING, MASKED, WITH_NAN, ALL_MASKED, ROWS };

/* Odd, so that rows are misaligned, and long enough that each warp takes several tiles. */
enum { COLUMNS = 20011 };

static double logit(int row, int column, uint64_t *state) {
    const double value = 3 * km_random_normal(state);
    switch (row) {
    case TIED: return round(value / 8);
    case RISING: return column / 64.0;
    case MASKED: return column % 7001 == 5 ? value : -INFINITY;
    case WITH_NAN: return column % 9000 == 77 ? NAN : value;
    case ALL_MASKED: return -INFINITY;
    default: return value;
    }
}

typedef struct entry {
    double value;
    int column;
} entry;

static int best_first(const void *x, const void *y) {
    const entry *a = x, *b = y;
    if (!isnan(a->value) != !isnan(b->value))
        return isnan(a->value) ? -1 : 1;
    return a->value > b->value ? -1 : a->value < b->value ? 1 : a->column - b->column;
}

/* The input, and the truth about each of its rows. */
typedef struct logits {
    kmint_tensor tensor;
    entry sorted[ROWS][COLUMNS];
    double log_sum[ROWS], mean[ROWS];
} logits;

static const logits *make_logits(kmint_dtype dtype) {
    static logits made;
    free(made.tensor.data);
    void *data = km_emulated_memory((size_t)ROWS * COLUMNS * (size_t)km_dtype_bytes(dtype));
    made.tensor = kmint_matrix(data, dtype, ROWS, COLUMNS);
    uint64_t state = 1;
    for (int row = 0; row < ROWS; row++) {
        entry *sorted = made.sorted[row];
        for (int column = 0; column < COLUMNS; column++) {
            const size_t at = (size_t)row * COLUMNS + (size_t)column;
            km_put(data, dtype, at, logit(row, column, &state));
            sorted[column] = (entry){km_get(data, dtype, at), column};
        }
        qsort(sorted, COLUMNS, sizeof *sorted, best_first);
        double mass = 0, sum = 0;
        for (int i = 0; i < COLUMNS; i++) {
            mass += exp(sorted[i].value - sorted[0].value);
            sum += sorted[i].value;
        }
        made.log_sum[row] = sorted[0].value + log(mass);
        made.mean[row] = sum / COLUMNS;
    }
    return &made;
}

static bool is_near(double found, double wanted, double tolerance) {
    return isnan(wanted) ? isnan(found) : found == wanted || fabs(found - wanted) <= tolerance;
}

static kmint_tensor output(kmint_dtype dtype, int64_t columns) {
    void *data = km_emulated_memory((size_t)(ROWS * km_max(columns, 1) * km_dtype_bytes(dtype)));
    return columns ? kmint_matrix(data, dtype, ROWS, columns) : kmint_vector(data, dtype, ROWS);
}

static void check_selection(const logits *input, km_op_id op, int k, km_emulation emulation) {
    kmint_select_args args = {
        .size = sizeof args,
        .input = input->tensor,
        .indices = output(emulation.reversed ? KMINT_I32 : KMINT_I64, op == KM_OP_ARGMAX ? 0 : k)};
    if (op != KM_OP_ARGMAX)
        args.values = output(op == KM_OP_TOPK ? input->tensor.dtype : KMINT_F32, k);
    km_emulate(op, &args, emulation);
    int wrong = 0;
    for (int i = 0; i < ROWS * k; i++) {
        const entry *best = &input->sorted[i / k][i % k];
        wrong += best->column != (emulation.reversed ? ((const int32_t *)args.indices.data)[i]
                                                     : ((const int64_t *)args.indices.data)[i]);
        if (op == KM_OP_ARGMAX)
            continue;
        const double found = km_get(args.values.data, args.values.dtype, (size_t)i);
        const double probability = exp(best->value - input->log_sum[i / k]);
        wrong += op == KM_OP_TOPK ? !is_near(found, best->value, 0)
                                  : !is_near(found, probability, 1e-5 * probability);
    }
    cr_expect_eq(wrong, 0, "%s, k = %d, on %s: %d wrong", km_op_at(op)->name, k, emulation.target, wrong);
    free(args.indices.data);
    free(args.values.data);
}

/* The best column is certain, in every row that has a softmax. */
static void check_greedy(const logits *input, km_emulation emulation) {
    enum { K = 5 };
    const float zero = 0;
    const kmint_select_args args = {.size = sizeof args,
                                    .input = input->tensor,
                                    .indices = output(KMINT_I64, K),
                                    .values = output(KMINT_F32, K),
                                    .temperature = {(void *)&zero, KMINT_F32, 1, {ROWS}, {0}}};
    km_emulate(KM_OP_SOFTMAX_TOPK, &args, emulation);
    for (int i = 0; i < ROWS * K; i++) {
        cr_expect_eq(((const int64_t *)args.indices.data)[i], input->sorted[i / K][i % K].column);
        cr_expect(is_near(((const float *)args.values.data)[i],
                          isnan(input->log_sum[i / K]) ? NAN : (float)(i % K == 0), 0));
    }
    free(args.indices.data);
    free(args.values.data);
}

static void check_softmax(const logits *input, km_op_id op, km_emulation emulation) {
    const kmint_row_args args = {sizeof args, input->tensor, output(KMINT_F32, COLUMNS), 0};
    km_emulate(op, &args, emulation);
    int wrong = 0;
    for (size_t i = 0; i < (size_t)ROWS * COLUMNS; i++) {
        const double found = ((const float *)args.out.data)[i];
        const double wanted =
            km_get(input->tensor.data, input->tensor.dtype, i) - input->log_sum[i / COLUMNS];
        wrong += op == KM_OP_SOFTMAX ? !is_near(found, exp(wanted), fmax(1e-5 * exp(wanted), 1e-17))
                                     : !is_near(found, wanted, isinf(wanted) ? 0 : 1e-6 * (1 - wanted));
    }
    cr_expect_eq(wrong, 0, "%s on %s: %d wrong", km_op_at(op)->name, emulation.target, wrong);
    free(args.out.data);
}

/* A short row has the bits of the same row with masked columns appended, which the kernel for long rows
 * takes. */
static void check_short_softmax(const logits *input, int64_t columns, bool transposed,
                                km_emulation emulation) {
    enum { LONG = 600 };
    const kmint_dtype dtype = input->tensor.dtype;
    const km_op_id op = emulation.reversed ? KM_OP_SOFTMAX : KM_OP_LOG_SOFTMAX;
    const kmint_row_args padded = {sizeof padded, output(dtype, LONG), output(KMINT_F32, LONG), 1};
    kmint_row_args args = {sizeof args, output(dtype, columns), output(KMINT_F32, columns), 1};
    const int64_t row_stride = transposed ? 1 : columns, column_stride = transposed ? ROWS : 1;
    args.input.strides[0] = args.out.strides[0] = row_stride;
    args.input.strides[1] = args.out.strides[1] = column_stride;
    for (int64_t i = 0; i < (int64_t)ROWS * LONG; i++) {
        const int64_t row = i / LONG, column = i % LONG;
        const double x = km_get(input->tensor.data, dtype, (size_t)(row * COLUMNS + column));
        km_put(padded.input.data, dtype, (size_t)i, column < columns ? x : -INFINITY);
        if (column < columns)
            km_put(args.input.data, dtype, (size_t)(row * row_stride + column * column_stride), x);
    }
    km_emulate(op, &padded, emulation);
    km_emulate(op, &args, emulation);
    int wrong = 0;
    for (int64_t row = 0; row < ROWS; row++)
        for (int64_t column = 0; column < columns; column++)
            wrong += !is_near(((const float *)args.out.data)[row * row_stride + column * column_stride],
                              ((const float *)padded.out.data)[row * LONG + column], 0);
    cr_expect_eq(wrong, 0, "%ld columns on %s: %d differ", columns, emulation.target, wrong);
    void *const blocks[] = {padded.input.data, padded.out.data, args.input.data, args.out.data};
    for (size_t i = 0; i < KM_COUNT(blocks); i++)
        free(blocks[i]);
}

static void check_mean(const logits *input, km_emulation emulation) {
    const kmint_row_args args = {sizeof args, input->tensor, output(KMINT_F32, 0), 1};
    km_emulate(KM_OP_ROW_MEAN, &args, emulation);
    for (int row = 0; row < ROWS; row++) {
        const double found = ((const float *)args.out.data)[row], wanted = input->mean[row];
        cr_expect(is_near(found, wanted, isinf(wanted) ? 0 : 1e-6 * (1 + fabs(wanted))),
                  "row %d's mean on %s is %g, not %g", row, emulation.target, found, wanted);
    }
    free(args.out.data);
}

static void check_family(const char *target, kmint_dtype dtype) {
    const logits *input = make_logits(dtype);
    for (int order = 0; order < 2; order++) {
        const km_emulation emulation = {.target = target, .reversed = order};
        check_selection(input, KM_OP_ARGMAX, 1, emulation);
        check_selection(input, KM_OP_TOPK, 5, emulation);
        check_selection(input, KM_OP_TOPK, 256, emulation);
        check_selection(input, order ? KM_OP_TOPK : KM_OP_SOFTMAX_TOPK, order ? 2048 : 300, emulation);
        check_selection(input, KM_OP_SOFTMAX_TOPK, 1, emulation);
        check_selection(input, KM_OP_SOFTMAX_TOPK, 50, emulation);
        check_softmax(input, KM_OP_LOG_SOFTMAX, emulation);
        check_softmax(input, KM_OP_SOFTMAX, emulation);
        check_greedy(input, emulation);
        check_mean(input, emulation);
        static const int64_t short_widths[] = {1, 3, 21, 70, 128, 509, 512};
        for (size_t i = 0; i < 2 * KM_COUNT(short_widths); i++)
            check_short_softmax(input, short_widths[i / 2], i % 2, emulation);
    }
}

Test(emulated_selection, warp_32) {
    check_family("sm_86", KMINT_F32);
}

Test(emulated_selection, warp_64) {
    check_family("gfx942", KMINT_BF16);
}
