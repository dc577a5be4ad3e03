/* The arguments and checks of paged_attention and varlen_attention. A packed call is checked as a paged one
 * whose cache is a single page, and which has neither a table nor lengths. */
#include "ops/attention/attention.h"

#include "attention/params.h"
#include "base/error.h"
#include "base/util.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <string.h>

/* The dimensions of query and out, and those of a cache. */
enum { TOKENS, HEADS, COLUMNS };
enum { PAGES, SLOTS, KEY_HEADS, KEY_COLUMNS };

#define INTEGERS .dtypes = KM_DTYPE_SET(KMINT_I32)
#define SCALE KM_READ | KM_OPTIONAL, .dtypes = KM_DTYPE_SET(KMINT_F32)
#define SINKS KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES

static const km_operand paged_operands[] = {
    KM_OPERAND(kmint_paged_attention_args, query, 3, 3, KM_READ, .dtypes = KM_HALF_DTYPES),
    KM_OPERAND(kmint_paged_attention_args, key_cache, 4, 4, KM_READ),
    KM_OPERAND(kmint_paged_attention_args, value_cache, 4, 4, KM_READ),
    KM_OPERAND(kmint_paged_attention_args, page_table, 2, 2, KM_READ, INTEGERS),
    KM_OPERAND(kmint_paged_attention_args, query_starts, 1, 1, KM_READ, INTEGERS),
    KM_OPERAND(kmint_paged_attention_args, lengths, 1, 1, KM_READ, INTEGERS),
    KM_OPERAND(kmint_paged_attention_args, out, 3, 3, KM_WRITTEN),
    KM_WORKSPACE_OPERAND(kmint_paged_attention_args),
    KM_OPERAND(kmint_paged_attention_args, sinks, 1, 1, SINKS),
    KM_OPERAND(kmint_paged_attention_args, query_tail, 3, 3, KM_READ | KM_OPTIONAL),
    KM_OPERAND(kmint_paged_attention_args, key_scale, 0, 1, SCALE),
    KM_OPERAND(kmint_paged_attention_args, value_scale, 0, 1, SCALE),
    {0},
};

static const km_scalar paged_scalars[] = {
    KM_INTEGER(kmint_paged_attention_args, max_queries),
    KM_INTEGER(kmint_paged_attention_args, window),
    KM_FLOAT(kmint_paged_attention_args, scale),
    KM_FLOAT(kmint_paged_attention_args, softcap),
    {0},
};

static const km_operand varlen_operands[] = {
    KM_OPERAND(kmint_varlen_attention_args, query, 3, 3, KM_READ, .dtypes = KM_HALF_DTYPES),
    KM_OPERAND(kmint_varlen_attention_args, key, 3, 3, KM_READ, .dtypes = KM_HALF_DTYPES),
    KM_OPERAND(kmint_varlen_attention_args, value, 3, 3, KM_READ, .dtypes = KM_HALF_DTYPES),
    KM_OPERAND(kmint_varlen_attention_args, starts, 1, 1, KM_READ, INTEGERS),
    KM_OPERAND(kmint_varlen_attention_args, out, 3, 3, KM_WRITTEN),
    KM_WORKSPACE_OPERAND(kmint_varlen_attention_args),
    KM_OPERAND(kmint_varlen_attention_args, sinks, 1, 1, SINKS),
    KM_OPERAND(kmint_varlen_attention_args, log_sums, 2, 2, KM_WRITTEN | KM_OPTIONAL,
               .dtypes = KM_DTYPE_SET(KMINT_F32)),
    {0},
};

static const km_scalar varlen_scalars[] = {
    KM_INTEGER(kmint_varlen_attention_args, max_length),
    KM_INTEGER(kmint_varlen_attention_args, window),
    KM_FLOAT(kmint_varlen_attention_args, scale),
    KM_FLOAT(kmint_varlen_attention_args, softcap),
    {0},
};

/* What one of the two ops calls things, for its messages. */
typedef struct naming {
    km_op_id id;
    const char *op, *key, *value, *starts, *max_queries;
} naming;

static const naming paged = {KM_OP_PAGED_ATTENTION, "paged_attention", "key_cache",
                             "value_cache",         "query_starts",    "max_queries"};
static const naming packed = {
    KM_OP_VARLEN_ATTENTION, "varlen_attention", "key", "value", "starts", "max_length"};

/* A cache's shape as the caller gave it. */
static km_tensor_text cache_text(const naming *names, const kmint_tensor4 *cache) {
    return names == &paged ? km_shape_text(cache) : km_list_text(cache->shape + SLOTS, 3);
}

static kmint_status check_dtypes(const naming *names, const kmint_paged_attention_args *args) {
    const kmint_dtype dtype = args->query.dtype, cache = args->key_cache.dtype;
    const bool is_fp8 = cache == KMINT_E4M3 || cache == KMINT_E5M2;
    if (args->out.dtype != dtype)
        return km_fail(KMINT_ERROR_INVALID, "%s: query is %s but out is %s; they must have one dtype",
                       names->op, km_dtype_name(dtype), km_dtype_name(args->out.dtype));
    if (km_tensor_given(&args->query_tail) && args->query_tail.dtype != dtype)
        return km_fail(KMINT_ERROR_INVALID, "%s: query is %s but query_tail is %s; they must have one dtype",
                       names->op, km_dtype_name(dtype), km_dtype_name(args->query_tail.dtype));
    if (args->value_cache.dtype != cache || (cache != dtype && !is_fp8))
        return km_fail(KMINT_ERROR_INVALID, "%s: %s and %s are %s and %s; both must be the query's %s%s",
                       names->op, names->key, names->value, km_dtype_name(cache),
                       km_dtype_name(args->value_cache.dtype), km_dtype_name(dtype),
                       names == &paged ? ", or e4m3, or e5m2" : "");
    if (!is_fp8 && (km_tensor_given(&args->key_scale) || km_tensor_given(&args->value_scale)))
        return km_fail(KMINT_ERROR_INVALID, "%s: the cache is %s; only FP8 takes key_scale and value_scale",
                       names->op, km_dtype_name(cache));
    return KMINT_OK;
}

static kmint_status check_shapes(const naming *names, const kmint_paged_attention_args *args) {
    const kmint_tensor *query = &args->query, *tail = &args->query_tail;
    const kmint_tensor4 *key = &args->key_cache, *value = &args->value_cache;
    const int64_t heads = query->shape[HEADS], key_heads = key->shape[KEY_HEADS];
    const bool has_tail = km_tensor_given(tail);
    if (has_tail && (tail->shape[TOKENS] != query->shape[TOKENS] || tail->shape[HEADS] != heads))
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: query is %s but query_tail is %s; they must have the same tokens and heads",
                       names->op, km_shape_text(query).text, km_shape_text(tail).text);
    const int64_t head_size = query->shape[COLUMNS] + (has_tail ? tail->shape[COLUMNS] : 0);
    if (key->shape[KEY_COLUMNS] != head_size || (key_heads ? heads % key_heads : heads) != 0)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: query is %s but %s is %s; it must have a width of %" PRId64
                       ", and a number of heads that divides the query's",
                       names->op, km_shape_text(query).text, names->key, cache_text(names, key).text,
                       head_size);
    if (memcmp(key->shape, value->shape, sizeof(int64_t[KEY_COLUMNS])) != 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is %s but %s is %s; only their last sizes may differ",
                       names->op, names->key, cache_text(names, key).text, names->value,
                       cache_text(names, value).text);
    const int64_t shape[] = {query->shape[TOKENS], heads, value->shape[KEY_COLUMNS]};
    if (memcmp(args->out.shape, shape, sizeof shape) != 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: out is %s; it must be %s", names->op,
                       km_shape_text(&args->out).text, km_list_text(shape, 3).text);
    if (km_tensor_given(&args->sinks) && args->sinks.shape[0] != heads)
        return km_fail(KMINT_ERROR_INVALID, "%s: sinks is %s; it must be [%" PRId64 "], one for each head",
                       names->op, km_shape_text(&args->sinks).text, heads);
    if (args->query_starts.shape[0] == 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is [0]; it must have one element more than the batch",
                       names->op, names->starts);
    return KMINT_OK;
}

static kmint_status check_numbers(const naming *names, const kmint_paged_attention_args *args) {
    if (args->max_queries < 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is %" PRId64 "; it must not be negative", names->op,
                       names->max_queries, args->max_queries);
    if (args->window < 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: window is %" PRId64 "; it must not be negative", names->op,
                       args->window);
    const struct {
        const char *name;
        float value;
    } factors[] = {{"scale", args->scale}, {"softcap", args->softcap}};
    for (size_t i = 0; i < KM_COUNT(factors); i++)
        if (factors[i].value != 0 && !(factors[i].value >= 1e-18F && factors[i].value <= 1e18F))
            return km_fail(KMINT_ERROR_INVALID, "%s: %s is %g; it must be from 1e-18 to 1e18", names->op,
                           factors[i].name, (double)factors[i].value);
    return KMINT_OK;
}

static km_attention_view view_of_cache(const kmint_tensor4 *cache) {
    int64_t strides[4];
    for (int i = 0; i < 4; i++)
        strides[i] = cache->shape[i] > 1 ? cache->strides[i] : 0;
    return (km_attention_view){cache->data, strides[PAGES], strides[KEY_HEADS], strides[SLOTS],
                               strides[KEY_COLUMNS]};
}

static kmint_tensor4 as_one_page(const kmint_tensor *t) {
    return (kmint_tensor4){t->data,
                           t->dtype,
                           4,
                           {1, t->shape[TOKENS], t->shape[HEADS], t->shape[COLUMNS]},
                           {0, t->strides[TOKENS], t->strides[HEADS], t->strides[COLUMNS]}};
}

static km_attention_view view_of_packed(const kmint_tensor *tensor) {
    const kmint_tensor4 page = as_one_page(tensor);
    return view_of_cache(&page);
}

/* For a call that is not empty. */
static kmint_status check_limits(const naming *names, const kmint_paged_attention_args *args,
                                 km_sequence *sequence) {
    if (args->query.shape[TOKENS] * args->query.shape[HEADS] > KM_LARGEST_SIZE)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: query is %s; it must have at most %d rows in all",
                       names->op, km_shape_text(&args->query).text, KM_LARGEST_SIZE);
    if (args->key_cache.shape[KEY_COLUMNS] == 0)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: query is %s; it must have a width of at least 1",
                       names->op, km_shape_text(&args->query).text);
    KM_TRY(km_attention_complete(&sequence->entry));
    if (!km_attention_values_are_keys(sequence->entry.field) || sequence->measuring)
        return KMINT_OK;
    const km_attention_view key = view_of_cache(&args->key_cache), value = view_of_cache(&args->value_cache);
    if (memcmp(&key, &value, sizeof key) != 0)
        return km_fail(
            KMINT_ERROR_UNSUPPORTED,
            "%s: %s has memory of its own; with keys of width %d, it must be a view of the first %d "
            "columns of %s",
            names->op, names->value, KM_MLA_HEAD_SIZE, KM_MLA_VALUE_SIZE, names->key);
    return KMINT_OK;
}

static km_int_vector ints_of(const kmint_tensor *tensor) {
    return (km_int_vector){tensor->data, tensor->strides[tensor->rank - 1]};
}

/* All of the kernels' argument but the workspace and the numbering of rows. */
static km_attention_params params_of(const kmint_paged_attention_args *args) {
    const int64_t *shape = args->query.shape, *cache = args->key_cache.shape;
    const float scale = args->scale != 0 ? args->scale : (float)(1 / sqrt((double)cache[KEY_COLUMNS]));
    km_attention_params p = {.query = view_of_packed(&args->query),
                             .key = view_of_cache(&args->key_cache),
                             .value = view_of_cache(&args->value_cache),
                             .out = view_of_packed(&args->out),
                             .query_tail = view_of_packed(&args->query_tail),
                             .query_columns = (int)shape[COLUMNS],
                             .batch = (int)args->query_starts.shape[0] - 1,
                             .heads = (int)shape[HEADS],
                             .key_heads = km_divisor_of((unsigned)cache[KEY_HEADS]),
                             .group = km_divisor_of((unsigned)(shape[HEADS] / cache[KEY_HEADS])),
                             .bounds = {.queries = (int)shape[TOKENS], .keys = (int)cache[SLOTS]},
                             .starts = ints_of(&args->query_starts),
                             .window = args->window ? (int)km_min(args->window, INT_MAX) : INT_MAX,
                             .scale = (float)(scale * M_LOG2E),
                             .softcap = (float)(args->softcap * M_LOG2E),
                             .two_over_softcap = args->softcap != 0 ? 2 / args->softcap : 0,
                             .key_scale = args->key_scale.data,
                             .value_scale = args->value_scale.data,
                             .sinks = args->sinks.data,
                             .sink_stride = args->sinks.strides[0],
                             .sink_dtype = args->sinks.dtype};
    if (km_tensor_given(&args->lengths)) {
        const int64_t slots = cache[PAGES] ? args->page_table.shape[1] * cache[SLOTS] : 0;
        p.bounds.keys = (int)km_min(slots, KM_LARGEST_SIZE);
        p.lengths = ints_of(&args->lengths);
        p.page_table = ints_of(&args->page_table);
        p.page_table_row_stride = args->page_table.strides[0];
        p.page_size = km_divisor_of((unsigned)cache[SLOTS]);
        p.last_page = (unsigned)km_max(cache[PAGES] - 1, 0);
    }
    return p;
}

static kmint_status compose(const naming *names, const kmint_paged_attention_args *args,
                            km_attention_view log_sums, km_sequence *sequence) {
    KM_TRY(check_dtypes(names, args));
    KM_TRY(check_shapes(names, args));
    KM_TRY(check_numbers(names, args));
    const int64_t *shape = args->out.shape;
    if (shape[TOKENS] == 0 || shape[HEADS] == 0 || shape[COLUMNS] == 0 || args->query_starts.shape[0] == 1)
        return KMINT_OK;

    const kmint_dtype cache = args->key_cache.dtype;
    sequence->entry = (km_problem){names->id,
                                   {[KM_ATTENTION_HEAD_SIZE] = (int32_t)args->key_cache.shape[KEY_COLUMNS],
                                    [KM_ATTENTION_VALUE_SIZE] = (int32_t)shape[COLUMNS],
                                    [KM_ATTENTION_DTYPE] = args->query.dtype,
                                    [KM_ATTENTION_CACHE_DTYPE] = cache,
                                    [KM_ATTENTION_SOFTCAP] = args->softcap != 0}};
    KM_TRY(check_limits(names, args, sequence));

    km_attention_params p = params_of(args);
    p.log_sums = log_sums;
    const int64_t max_queries = args->max_queries ? km_min(args->max_queries, shape[TOKENS]) : shape[TOKENS];
    const km_attention_load load = {shape[TOKENS], max_queries,
                                    names == &paged ? p.bounds.keys : max_queries};
    km_attention_take_workspace(sequence, &p, load);
    km_attention_add_launches(sequence, &p, load);
    return KMINT_OK;
}

static kmint_status check_scale(const char *name, const kmint_tensor *scale) {
    if (km_tensor_given(scale) && scale->rank == 1 && scale->shape[0] != 1)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is %s; it must be [] or [1]", paged.op, name,
                       km_shape_text(scale).text);
    return KMINT_OK;
}

static kmint_status compose_paged(const void *arguments, km_sequence *sequence) {
    const kmint_paged_attention_args *args = arguments;
    KM_TRY(km_check_operands(paged.op, paged_operands, args));
    const int64_t batch = args->lengths.shape[0];
    if (args->query_starts.shape[0] != batch + 1 || args->page_table.shape[0] != batch)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: lengths is %s, query_starts is %s and page_table is %s; they must be [batch], "
                       "[batch + 1] and [batch, pages]",
                       paged.op, km_shape_text(&args->lengths).text, km_shape_text(&args->query_starts).text,
                       km_shape_text(&args->page_table).text);
    KM_TRY(check_scale("key_scale", &args->key_scale));
    KM_TRY(check_scale("value_scale", &args->value_scale));
    return compose(&paged, args, (km_attention_view){0}, sequence);
}

static kmint_status compose_varlen(const void *arguments, km_sequence *sequence) {
    const kmint_varlen_attention_args *args = arguments;
    KM_TRY(km_check_operands(packed.op, varlen_operands, args));
    if (args->key.shape[TOKENS] != args->query.shape[TOKENS])
        return km_fail(KMINT_ERROR_INVALID, "%s: query is %s but key is %s; they must have the same tokens",
                       packed.op, km_shape_text(&args->query).text, km_shape_text(&args->key).text);
    const kmint_tensor *sums = &args->log_sums;
    if (km_tensor_given(sums) &&
        (sums->shape[0] != args->query.shape[HEADS] || sums->shape[1] != args->query.shape[TOKENS]))
        return km_fail(KMINT_ERROR_INVALID, "%s: query is %s but log_sums is %s; it must be [heads, tokens]",
                       packed.op, km_shape_text(&args->query).text, km_shape_text(sums).text);
    const km_attention_view log_sums = {sums->data, .head_stride = sums->strides[0],
                                        .row_stride = sums->strides[1]};
    const kmint_paged_attention_args as_paged = {.query = args->query,
                                                 .key_cache = as_one_page(&args->key),
                                                 .value_cache = as_one_page(&args->value),
                                                 .query_starts = args->starts,
                                                 .out = args->out,
                                                 .sinks = args->sinks,
                                                 .max_queries = args->max_length,
                                                 .window = args->window,
                                                 .scale = args->scale,
                                                 .softcap = args->softcap};
    return compose(&packed, &as_paged, log_sums, sequence);
}

const km_op km_op_paged_attention = {.name = "paged_attention",
                                     .fields = km_paged_attention_fields,
                                     .operands = paged_operands,
                                     .scalars = paged_scalars,
                                     .complete = km_attention_complete,
                                     .expand = km_attention_expand_unmasked,
                                     .entry_of = km_entry_as_is,
                                     .compose = compose_paged};

const km_op km_op_varlen_attention = {.name = "varlen_attention",
                                      .fields = km_varlen_attention_fields,
                                      .operands = varlen_operands,
                                      .scalars = varlen_scalars,
                                      .complete = km_attention_complete,
                                      .expand = km_attention_expand_unmasked,
                                      .entry_of = km_entry_as_is,
                                      .compose = compose_varlen};
