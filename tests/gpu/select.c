/* argmax, topk and softmax_topk on a GPU: a stable sort's order, FP64's probabilities, and the same bits. */
#include "base/dtype.h"
#include "base/util.h"
#include "gpu/logits.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct request {
    km_op_id op;
    int64_t k;
    const float *temperatures; /* on the host; optional */
    bool logarithms;
    logits_geometry geometry; /* zero for the library's own */
} request;

/* On the host, packed. */
typedef struct answer {
    int64_t *indices;
    char *values;
    kmint_dtype dtype;
} answer;

static answer run(kmint_context *context, kmint_tensor input, request ask) {
    const int64_t rows = input.shape[0];
    const size_t count = (size_t)(rows * ask.k);
    const kmint_dtype dtype = ask.op == KM_OP_TOPK ? input.dtype : KMINT_F32;
    const size_t value_bytes = count * (size_t)km_dtype_bytes(dtype);
    void *indices = km_gpu_alloc(count * 8);
    void *values = km_gpu_alloc(value_bytes);
    kmint_select_args args = {.size = sizeof args, .input = input, .log_probabilities = ask.logarithms};
    args.indices = kmint_vector(indices, KMINT_I64, rows);
    if (ask.op != KM_OP_ARGMAX) {
        args.indices = kmint_matrix(indices, KMINT_I64, rows, ask.k);
        args.values = kmint_matrix(values, dtype, rows, ask.k);
    }
    if (ask.temperatures)
        args.temperature = kmint_vector(km_gpu_copy_of(ask.temperatures, (size_t)rows * 4), KMINT_F32, rows);
    if (ask.geometry.blocks)
        logits_launch_with(context, ask.op, &args, ask.geometry);
    else
        KM_ASSERT_OK((ask.op == KM_OP_ARGMAX ? kmint_argmax
                      : ask.op == KM_OP_TOPK ? kmint_topk
                                             : kmint_softmax_topk)(context, &args, NULL));
    const answer got = {malloc(count * 8), malloc(value_bytes), dtype};
    km_gpu_download(got.indices, indices, count * 8);
    km_gpu_download(got.values, values, value_bytes);
    km_gpu_free(indices);
    km_gpu_free(values);
    if (ask.temperatures)
        km_gpu_free(args.temperature.data);
    return got;
}

static void answer_free(answer got) {
    free(got.indices);
    free(got.values);
}

static bool comes_before(double x, int64_t x_column, double y, int64_t y_column) {
    if (isnan(x) != isnan(y))
        return isnan(x);
    return x > y || (!(x < y) && x_column < y_column);
}

/* The indices are a stable sort's first k if each comes before the next, and k - 1 columns before the last.
 */
static void check_order(const logits *source, int64_t row, const int64_t *indices, int64_t k) {
    for (int64_t i = 0; i < k; i++)
        if (indices[i] < 0 || indices[i] >= source->columns ||
            (i && !comes_before(logits_at(source, row, indices[i - 1]), indices[i - 1],
                                logits_at(source, row, indices[i]), indices[i])))
            cr_assert_fail("row %ld of %ld columns, k = %ld: place %ld has column %ld", row, source->columns,
                           k, i, indices[i]);
    const double last = logits_at(source, row, indices[k - 1]);
    int64_t ahead = 0;
    for (int64_t column = 0; column < source->columns; column++)
        ahead += comes_before(logits_at(source, row, column), column, last, indices[k - 1]);
    if (ahead != k - 1)
        cr_assert_fail("row %ld of %ld columns, k = %ld: %ld columns beat the last", row, source->columns, k,
                       ahead);
}

static void check_probabilities(const logits *source, int64_t row, request ask, answer got) {
    const double temperature = ask.temperatures ? ask.temperatures[row] : 1;
    const logits_mass mass = logits_mass_of(source, row, temperature <= 0 ? 1 : temperature);
    for (int64_t at = row * ask.k; at < (row + 1) * ask.k; at++) {
        const double found = km_get(got.values, KMINT_F32, (size_t)at);
        double wanted = logits_log_probability(mass, logits_at(source, row, got.indices[at]));
        if (temperature <= 0 && !isnan(wanted)) /* greedy */
            wanted = at == row * ask.k ? 0 : -INFINITY;
        if (ask.logarithms)
            logits_assert_close(found, (float)wanted, 2e-6 + 4e-7 * fabs(wanted), source, row);
        else
            logits_assert_close(found, exp(wanted), fmax(1e-5 * exp(wanted), 1e-17), source, row);
    }
}

static void check(kmint_context *context, const logits *source, kmint_tensor input, request ask) {
    const answer got = run(context, input, ask);
    const int64_t bytes = km_dtype_bytes(source->dtype);
    for (int64_t row = 0; row < input.shape[0]; row++) {
        check_order(source, row, got.indices + row * ask.k, ask.k);
        if (ask.op == KM_OP_SOFTMAX_TOPK)
            check_probabilities(source, row, ask, got);
        const char *own = (char *)source->host + row % source->distinct_rows * source->columns * bytes;
        for (int64_t at = row * ask.k; ask.op == KM_OP_TOPK && at < (row + 1) * ask.k; at++)
            if (memcmp(got.values + at * bytes, own + got.indices[at] * bytes, (size_t)bytes) != 0)
                cr_assert_fail("row %ld of %ld columns: a value's bits changed", row, source->columns);
    }
    answer_free(got);
}

/* Every op, at each k of the zero-terminated list that the row is long enough for. */
static void check_ops(kmint_context *context, kmint_dtype dtype, int64_t columns, logits_layout layout,
                      const int64_t *ks) {
    const logits source = logits_make(dtype, km_min(layout.rows, LOGITS_PATTERNS), columns);
    const kmint_tensor input = logits_upload(&source, layout);
    check(context, &source, input, (request){.op = KM_OP_ARGMAX, .k = 1});
    for (; *ks && *ks <= columns; ks++) {
        check(context, &source, input, (request){.op = KM_OP_TOPK, .k = *ks});
        check(context, &source, input, (request){.op = KM_OP_SOFTMAX_TOPK, .k = *ks});
    }
    logits_release(input, layout);
    free(source.host);
}

static const logits_layout packed = {.rows = LOGITS_PATTERNS};
static const int64_t many_ks[] = {1, 2, 4, 10, 16, 17, 50, 64, 65, 100, 255, 256, 257, 513, 2047, 2048, 0};
static const int64_t few_ks[] = {1, 8, 64, 256, 2048, 0};

Test(select, short_rows) {
    kmint_context *context = km_gpu_start();
    const int64_t lengths[] = {1, 16, 100, 256, 513, 8193};
    for (size_t i = 0; i < KM_COUNT(lengths); i++)
        check_ops(context, KMINT_F32, lengths[i], packed, many_ks);
}

Test(select, vocabularies) {
    kmint_context *context = km_gpu_start();
    check_ops(context, KMINT_F32, 32000, packed, many_ks);
    check_ops(context, KMINT_F32, 129280, packed, few_ks);
    check_ops(context, KMINT_F32, 262144, packed, few_ks);
}

Test(select, half_precision) {
    kmint_context *context = km_gpu_start();
    for (kmint_dtype dtype = KMINT_F16; dtype <= KMINT_BF16; dtype++) {
        check_ops(context, dtype, 16, packed, many_ks);
        check_ops(context, dtype, 50257, packed, few_ks);
    }
}

Test(select, longest_rows) {
    kmint_context *context = km_gpu_start();
    check_ops(context, KMINT_BF16, 600001, packed, (int64_t[]){1, 256, 2048, 0});
    check_ops(context, KMINT_F32, 1 << 24, (logits_layout){.rows = 2}, (int64_t[]){1, 256, 2048, 0});
}

Test(select, more_rows_than_a_grid_is_high) {
    check_ops(km_gpu_start(), KMINT_F32, 16, (logits_layout){.rows = 131075}, (int64_t[]){4, 0});
}

Test(select, temperatures_and_logarithms) {
    kmint_context *context = km_gpu_start();
    const float menu[] = {1, 0.7F, 0.01F, 1.9F, 100, 0, -1, NAN};
    float temperatures[KM_COUNT(menu) * LOGITS_PATTERNS];
    for (size_t i = 0; i < KM_COUNT(temperatures); i++)
        temperatures[i] = menu[i / LOGITS_PATTERNS];
    const logits source = logits_make(KMINT_F32, LOGITS_PATTERNS, 32000);
    const kmint_tensor input = logits_upload(&source, (logits_layout){.rows = KM_COUNT(temperatures)});
    for (int64_t k = 1; k <= 400; k *= 20) {
        check(context, &source, input, (request){KM_OP_SOFTMAX_TOPK, k, .temperatures = temperatures});
        check(context, &source, input, (request){KM_OP_SOFTMAX_TOPK, k, temperatures, .logarithms = true});
    }
    free(source.host);
}

/* `best` holds the first KM_SELECT_MOST_K of each pattern. */
static void check_same(kmint_context *context, kmint_tensor input, int64_t first_row, request ask,
                       answer best) {
    const answer got = run(context, input, ask);
    for (int64_t row = 0; row < input.shape[0]; row++) {
        const int64_t from = (row + first_row) % LOGITS_PATTERNS * KM_SELECT_MOST_K;
        if (memcmp(got.indices + row * ask.k, best.indices + from, (size_t)ask.k * 8) != 0 ||
            memcmp(got.values + row * ask.k * 4, best.values + from * 4, (size_t)ask.k * 4) != 0)
            cr_assert_fail("row %ld of [%ld, %ld], k = %ld, %d blocks of %d warps: the bits changed", row,
                           input.shape[0], input.shape[1], ask.k, ask.geometry.blocks, ask.geometry.warps);
    }
    answer_free(got);
}

static void check_same_bits(kmint_context *context, kmint_dtype dtype, int64_t columns, int64_t most_rows) {
    const logits source = logits_make(dtype, LOGITS_PATTERNS, columns);
    const kmint_tensor all = logits_upload(&source, packed);
    const answer best = run(context, all, (request){.op = KM_OP_SOFTMAX_TOPK, .k = KM_SELECT_MOST_K});
    for (size_t i = 0; logits_geometry_at(i).blocks; i++)
        for (const int64_t *k = few_ks; *k; k++)
            check_same(context, all, 0, (request){KM_OP_SOFTMAX_TOPK, *k, .geometry = logits_geometry_at(i)},
                       best);
    for (int64_t rows = 1, turn = 0; rows <= most_rows; rows = 2 * rows + 1, turn++) {
        const logits_layout layout = {rows, 3 * turn, turn % 8, turn % 3};
        const kmint_tensor input = logits_upload(&source, layout);
        for (const int64_t *k = few_ks; *k; k++)
            check_same(context, input, layout.first_row, (request){.op = KM_OP_SOFTMAX_TOPK, .k = *k}, best);
        logits_release(input, layout);
    }
    answer_free(best);
    km_gpu_free(all.data);
    free(source.host);
}

Test(select, same_bits_at_any_row_count_k_position_alignment_and_geometry) {
    kmint_context *context = km_gpu_start();
    check_same_bits(context, KMINT_F32, 129280, 512);
    check_same_bits(context, KMINT_BF16, 50257, 512);
    check_same_bits(context, KMINT_BF16, 600001, 8);
}

Test(select, golden_hashes_on_sm_90) {
    enum { K = 8 };
    kmint_context *context = km_gpu_start();
    float temperatures[LOGITS_PATTERNS];
    for (int row = 0; row < LOGITS_PATTERNS; row++)
        temperatures[row] = 0.75F + (float)row / 16;
    const logits source = logits_make(KMINT_F32, LOGITS_PATTERNS, 32000);
    const kmint_tensor input = logits_upload(&source, packed);
    const uint64_t hashes[] = {0x20a2df8c047a5c23, 0x57385000ec69efac};
    for (int logarithms = 0; logarithms < 2; logarithms++) {
        const answer got =
            run(context, input, (request){KM_OP_SOFTMAX_TOPK, K, temperatures, .logarithms = logarithms});
        logits_assert_golden(got.values, sizeof(float) * K * LOGITS_PATTERNS, hashes[logarithms]);
        answer_free(got);
    }
    free(source.host);
}

Test(select, offsets_past_32_bits) {
    kmint_context *context = km_gpu_start();
    const int64_t stride = (INT64_C(1) << 32) + 3;
    const logits source = logits_make(KMINT_BF16, 2, 50257);
    const size_t row_bytes = (size_t)source.columns * 2;
    char *memory = km_gpu_alloc((size_t)stride * 2 + row_bytes);
    km_gpu_upload(memory, source.host, row_bytes);
    km_gpu_upload(memory + stride * 2, (char *)source.host + row_bytes, row_bytes);
    const kmint_tensor input = {memory, KMINT_BF16, 2, {2, source.columns}, {stride, 1}};
    check(context, &source, input, (request){.op = KM_OP_ARGMAX, .k = 1});
    check(context, &source, input, (request){.op = KM_OP_SOFTMAX_TOPK, .k = 8});
    km_gpu_free(memory);
    free(source.host);
}

Test(select, strided_outputs_and_a_shared_temperature) {
    enum { ROWS = 2, K = 4, HEIGHT = 3 };
    kmint_context *context = km_gpu_start();
    const logits source = logits_make(KMINT_F32, ROWS, 100);
    const kmint_tensor input = logits_upload(&source, (logits_layout){.rows = ROWS});
    const float temperatures[ROWS] = {0.5F, 0.5F};
    const answer wanted = run(context, input, (request){KM_OP_SOFTMAX_TOPK, K, .temperatures = temperatures});
    int64_t indices[K][HEIGHT];
    int32_t values[K][HEIGHT];
    const kmint_select_args args = {
        .size = sizeof args,
        .input = input,
        .indices = {km_gpu_alloc(sizeof indices), KMINT_I64, 2, {ROWS, K}, {1, HEIGHT}},
        .values = {km_gpu_alloc(sizeof values), KMINT_F32, 2, {ROWS, K}, {1, HEIGHT}},
        .temperature = {km_gpu_copy_of(temperatures, sizeof(float)), KMINT_F32, 1, {ROWS}, {0}}};
    KM_ASSERT_OK(kmint_softmax_topk(context, &args, NULL));
    km_gpu_download(indices, args.indices.data, sizeof indices);
    km_gpu_download(values, args.values.data, sizeof values);
    for (size_t place = 0; place < K; place++) {
        for (size_t row = 0; row < ROWS; row++) {
            cr_assert_eq(indices[place][row], wanted.indices[row * K + place]);
            cr_assert_arr_eq(&values[place][row], wanted.values + (row * K + place) * 4, 4);
        }
        cr_assert(indices[place][ROWS] == -1 && values[place][ROWS] == -1, "a gap was written");
    }
    answer_free(wanted);
    free(source.host);
}

/* Small enough for compute-sanitizer, with every kind of reduction and of selection. */
Test(sanitize, select) {
    kmint_context *context = km_gpu_start();
    const logits source = logits_make(KMINT_F32, LOGITS_PATTERNS, 8193);
    const kmint_tensor input = logits_upload(&source, (logits_layout){.rows = LOGITS_THREE_LEVELS + 1});
    for (size_t i = 0; logits_geometry_at(i).blocks; i++)
        for (int64_t k = 1; k <= 1000; k *= 10)
            check(context, &source, input,
                  (request){KM_OP_SOFTMAX_TOPK, k, .geometry = logits_geometry_at(i)});
    free(source.host);
}
