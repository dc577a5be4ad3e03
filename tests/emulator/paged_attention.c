/* Paged and packed attention on the emulator. Each test draws one sequence, compares the outputs of its last
 * tokens with FP64, and then requires the same bits in every phase and layout. */
#include "emulator.h"

#include "base/dtype.h"
#include "base/util.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { QUERIES = 20, MLA_HEAD_SIZE = 576 };

typedef struct rig {
    const char *target;
    kmint_dtype dtype, cache_dtype;
    int heads, key_heads, head_size, value_size, length, window;
    float softcap;
    bool has_sinks;
    /* Drawn by `check`. Queries and outputs are [length, heads, size], and the cache [length, key_heads,
     * size]. */
    double *query, *key, *value, *out;
} rig;

/* A call. Its last request has the sequence's last `queries` tokens, and the others are empty. */
typedef struct phase {
    const char *name;
    int queries, page_size, requests;
    bool strided;       /* no row is contiguous */
    int tail_columns;   /* of the query, in a tensor of their own */
    bool last_is_stale; /* the last token's key and value are NaN, and its output is ignored */
} phase;

static float key_scale = 0.75F, value_scale = 1.5F, sinks[] = {1, -2, 5, 0.5F};

static bool is_fp8(const rig *r) {
    return r->cache_dtype != r->dtype;
}

static int first_visible(const rig *r, int token) {
    return r->window ? (int)km_max(token + 1 - r->window, 0) : 0;
}

/* Some rows are long, so that a query's largest logit grows in leaps. */
static double *draw(uint64_t *state, kmint_dtype dtype, int rows, int columns) {
    double *values = malloc((size_t)rows * (size_t)columns * sizeof *values);
    for (int i = 0; i < rows * columns; i++)
        values[i] = km_decode(dtype, km_encode(dtype, km_random_normal(state) * (i / columns % 97 ? 1 : 3)));
    return values;
}

static const double *row_of(const double *values, int token, int heads, int head, int size) {
    return values + (ptrdiff_t)(token * heads + head) * size;
}

static const double *value_of(const rig *r, int token, int key_head) {
    return r->head_size == MLA_HEAD_SIZE ? row_of(r->key, token, r->key_heads, key_head, r->head_size)
                                         : row_of(r->value, token, r->key_heads, key_head, r->value_size);
}

/* [tokens, heads, columns], full of NaN. */
static kmint_tensor new_rows(kmint_dtype dtype, int64_t tokens, int64_t heads, int64_t columns,
                             bool strided) {
    const int64_t step = strided ? 3 : 1;
    void *data = km_emulated_memory((size_t)(tokens * heads * columns * step * km_dtype_bytes(dtype)));
    return (kmint_tensor){
        data, dtype, 3, {tokens, heads, columns}, {heads * columns * step, columns * step, step}};
}

static size_t offset_in(const kmint_tensor *rows, int token, int head, int column) {
    return (size_t)(token * rows->strides[0] + head * rows->strides[1] + column * rows->strides[2]);
}

static void put_row(const kmint_tensor *rows, int token, int head, const double *values) {
    for (int column = 0; column < rows->shape[2]; column++)
        km_put(rows->data, rows->dtype, offset_in(rows, token, head, column), values[column]);
}

/* Some columns of the last queries. */
static kmint_tensor queries_of(const rig *r, const phase *call, int first_column, int columns) {
    const kmint_tensor rows = new_rows(r->dtype, call->queries, r->heads, columns, call->strided);
    for (int i = 0; i < call->queries * r->heads; i++) {
        const int token = r->length - call->queries + i / r->heads;
        put_row(&rows, i / r->heads, i % r->heads,
                row_of(r->query, token, r->heads, i % r->heads, r->head_size) + first_column);
    }
    return rows;
}

/* The pages lie in reverse order, and hold NaN wherever no query of the call may look. */
static kmint_tensor slots_of(const rig *r, const phase *call, bool values) {
    const int size = call->page_size, pages = (int)km_ceil_div(r->length, size);
    const kmint_tensor slots = new_rows(r->cache_dtype, (int64_t)pages * size, r->key_heads,
                                        values ? r->value_size : r->head_size, call->strided);
    for (int token = first_visible(r, r->length - call->queries); token < r->length - call->last_is_stale;
         token++)
        for (int head = 0; head < r->key_heads; head++)
            put_row(&slots, (pages - 1 - token / size) * size + token % size, head,
                    values ? value_of(r, token, head)
                           : row_of(r->key, token, r->key_heads, head, r->head_size));
    return slots;
}

static kmint_tensor4 in_pages(kmint_tensor slots, int64_t size) {
    return (kmint_tensor4){slots.data,
                           slots.dtype,
                           4,
                           {slots.shape[0] / size, size, slots.shape[1], slots.shape[2]},
                           {size * slots.strides[0], slots.strides[0], slots.strides[1], slots.strides[2]}};
}

static kmint_tensor sinks_of(const rig *r) {
    return r->has_sinks ? kmint_vector(sinks, KMINT_F32, r->heads) : (kmint_tensor){0};
}

static kmint_tensor attend_paged(const rig *r, const phase *call) {
    const int pages = (int)km_ceil_div(r->length, call->page_size), batch = call->requests;
    int32_t *table = km_emulated_memory((size_t)(batch * pages) * sizeof *table);
    int32_t *starts = calloc((size_t)batch + 1, sizeof *starts),
            *lengths = calloc((size_t)batch, sizeof *lengths);
    for (int page = 0; page < pages; page++)
        table[(batch - 1) * pages + page] = pages - 1 - page;
    starts[batch] = call->queries;
    lengths[batch - 1] = r->length;

    const int columns = r->head_size - call->tail_columns;
    const bool is_mla = r->head_size == MLA_HEAD_SIZE;
    kmint_paged_attention_args args = {
        .size = sizeof args,
        .query = queries_of(r, call, 0, columns),
        .key_cache = in_pages(slots_of(r, call, false), call->page_size),
        .page_table = kmint_matrix(table, KMINT_I32, batch, pages),
        .query_starts = kmint_vector(starts, KMINT_I32, batch + 1),
        .lengths = kmint_vector(lengths, KMINT_I32, batch),
        .out = new_rows(r->dtype, call->queries, r->heads, r->value_size, call->strided),
        .sinks = sinks_of(r),
        .window = r->window,
        .softcap = r->softcap};
    args.value_cache = is_mla ? args.key_cache : in_pages(slots_of(r, call, true), call->page_size);
    args.value_cache.shape[3] = r->value_size;
    if (call->tail_columns)
        args.query_tail = queries_of(r, call, columns, call->tail_columns);
    if (is_fp8(r)) {
        args.key_scale = kmint_vector(&key_scale, KMINT_F32, 1);
        args.value_scale = kmint_vector(&value_scale, KMINT_F32, 1);
    }
    size_t bytes;
    KM_ASSERT_OK(kmint_paged_attention_workspace(&args, &bytes));
    args.workspace = kmint_vector(km_emulated_memory(bytes), KMINT_U8, (int64_t)bytes);
    km_emulate(KM_OP_PAGED_ATTENTION, &args,
               (km_emulation){.target = r->target, .reversed = call->queries % 2});

    void *allocations[] = {table,
                           starts,
                           lengths,
                           args.query.data,
                           args.query_tail.data,
                           args.workspace.data,
                           args.key_cache.data,
                           is_mla ? NULL : args.value_cache.data};
    for (size_t i = 0; i < KM_COUNT(allocations); i++)
        free(allocations[i]);
    return args.out;
}

static double weight_of(const rig *r, int token, int head, int key) {
    const double *query = row_of(r->query, token, r->heads, head, r->head_size);
    const double *row = row_of(r->key, key, r->key_heads, head / (r->heads / r->key_heads), r->head_size);
    double logit = 0;
    for (int i = 0; i < r->head_size; i++)
        logit += query[i] * row[i];
    logit *= (is_fp8(r) ? key_scale : 1) / sqrt(r->head_size);
    return exp(r->softcap != 0 ? r->softcap * tanh(logit / r->softcap) : logit);
}

static double total_of(const rig *r, int token, int head) {
    double total = r->has_sinks ? exp((double)sinks[head]) : 0;
    for (int key = first_visible(r, token); key <= token; key++)
        total += weight_of(r, token, head, key);
    return total;
}

/* The whole sequence, after an empty one. */
static kmint_tensor attend_packed(const rig *r) {
    const phase whole = {.queries = r->length, .page_size = r->length};
    int32_t starts[] = {0, 0, r->length};
    float *log_sums = km_emulated_memory((size_t)(r->heads * r->length) * sizeof *log_sums);
    kmint_varlen_attention_args args = {.size = sizeof args,
                                        .query = queries_of(r, &whole, 0, r->head_size),
                                        .key = slots_of(r, &whole, false),
                                        .value = slots_of(r, &whole, true),
                                        .starts = kmint_vector(starts, KMINT_I32, KM_COUNT(starts)),
                                        .out = new_rows(r->dtype, r->length, r->heads, r->value_size, false),
                                        .sinks = sinks_of(r),
                                        .window = r->window,
                                        .softcap = r->softcap,
                                        .log_sums = kmint_matrix(log_sums, KMINT_F32, r->heads, r->length)};
    size_t bytes;
    KM_ASSERT_OK(kmint_varlen_attention_workspace(&args, &bytes));
    args.workspace = kmint_vector(km_emulated_memory(bytes), KMINT_U8, (int64_t)bytes);
    km_emulate(KM_OP_VARLEN_ATTENTION, &args, (km_emulation){.target = r->target});
    int wrong = 0;
    for (int i = 0; i < r->heads * r->length; i++)
        wrong += !(fabs(log_sums[i] - log(total_of(r, i % r->length, i / r->length))) < 1e-5);
    cr_expect_eq(wrong, 0, "%d of log_sums are far from FP64", wrong);
    void *allocations[] = {args.query.data, args.key.data, args.value.data, args.workspace.data, log_sums};
    for (size_t i = 0; i < KM_COUNT(allocations); i++)
        free(allocations[i]);
    return args.out;
}

/* The weights and the result are each rounded once to the dtype. */
static int count_inaccurate(const rig *r, int token, int head) {
    const int key_head = head / (r->heads / r->key_heads);
    const double total = total_of(r, token, head);
    double sums[MLA_HEAD_SIZE] = {0}, sizes[MLA_HEAD_SIZE] = {0};
    for (int key = first_visible(r, token); key <= token; key++) {
        const double weight = weight_of(r, token, head, key);
        for (int i = 0; i < r->value_size; i++) {
            const double term = weight * value_of(r, key, key_head)[i] * (is_fp8(r) ? value_scale : 1);
            sums[i] += term;
            sizes[i] += fabs(term);
        }
    }
    const double unit = r->dtype == KMINT_BF16 ? 0x1p-8 : 0x1p-11;
    int wrong = 0;
    for (int i = 0; i < r->value_size; i++) {
        const double error = row_of(r->out, token, r->heads, head, r->value_size)[i] - sums[i] / total;
        wrong += !(fabs(error) <= unit * (sizes[i] + 2 * fabs(sums[i])) / total + 1e-7);
    }
    return wrong;
}

/* Records the last tokens' outputs if they are not known yet, and otherwise compares them. Frees `out`. */
static void compare(const rig *r, const char *name, kmint_tensor out, bool skips_last) {
    int wrong = 0;
    for (int token = r->length - (int)km_min(out.shape[0], QUERIES); token < r->length - skips_last;
         token++) {
        for (int head = 0; head < r->heads; head++) {
            double *known = r->out + (ptrdiff_t)(token * r->heads + head) * r->value_size;
            const bool is_new = isnan(known[0]);
            for (int i = 0; i < r->value_size; i++) {
                const double value = km_get(out.data, out.dtype,
                                            offset_in(&out, token - r->length + (int)out.shape[0], head, i));
                known[i] = is_new ? value : known[i];
                wrong += value != known[i];
            }
            wrong += is_new ? count_inaccurate(r, token, head) : 0;
        }
    }
    cr_expect_eq(wrong, 0, "%s: %d values are far from FP64, or differ from an earlier phase's", name, wrong);
    free(out.data);
}

static void check(rig r, bool packed_too) {
    /* Among many requests a chunk stays whole. Alone it is split by segments, as a decode always is. */
    static const phase phases[] = {
        {"a chunk among many requests", QUERIES, .page_size = 16, .requests = 70},
        {"a chunk alone", QUERIES, .page_size = 5, .requests = 1, .tail_columns = 8},
        {"a decode", 1, .page_size = 1, .requests = 3},
        {"a stale token", 2, .page_size = 64, .requests = 1, .last_is_stale = true},
        {"odd strides", 3, .page_size = 7, .requests = 2, .strided = true, .tail_columns = 3},
    };
    uint64_t state = 1;
    r.query = draw(&state, r.dtype, r.length * r.heads, r.head_size);
    r.key = draw(&state, r.cache_dtype, r.length * r.key_heads, r.head_size);
    r.value = draw(&state, r.cache_dtype, r.length * r.key_heads, r.value_size);
    r.out = km_emulated_memory((size_t)(r.length * r.heads * r.value_size) * sizeof *r.out);
    for (size_t i = 0; i < KM_COUNT(phases); i++)
        compare(&r, phases[i].name, attend_paged(&r, &phases[i]), phases[i].last_is_stale);
    if (packed_too)
        compare(&r, "packed", attend_packed(&r), false);
    free(r.query);
    free(r.key);
    free(r.value);
    free(r.out);
}

Test(emulated_paged_attention, three_segments_with_sinks) {
    check((rig){"sm_100", KMINT_BF16, KMINT_BF16, 4, 2, 24, 112, .length = 1030, .has_sinks = true}, false);
}

Test(emulated_paged_attention, a_window_and_a_softcap_packed_too) {
    check((rig){"gfx942", KMINT_F16, KMINT_F16, 2, 1, 16, 24, .length = 660, .window = 530, .softcap = 3},
          true);
}

Test(emulated_paged_attention, fp8) {
    check((rig){"sm_80", KMINT_F16, KMINT_E5M2, 3, 1, 32, 144, .length = 200, .window = 70}, false);
}

Test(emulated_paged_attention, mla_in_fp8) {
    check((rig){"gfx942", KMINT_BF16, KMINT_E4M3, 2, 1, 576, 512, .length = 75}, false);
}
