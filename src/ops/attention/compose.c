/* Checks a call of dense attention, and turns it into launches. */
#include "ops/attention/attention.h"

#include "attention/params.h"
#include "base/error.h"
#include "base/util.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#define OP "attention"

/* The dimensions of every operand. */
enum { BATCH, HEADS, ROWS, COLUMNS, RANK };

/* Short tiles read the keys more often, but there are more of them to spread over the SMs. They serve a
 * masked call that fills no more than one for each set of keys, or about two for each SM of a large GPU. */
enum { FEW_SHORT_TILES = 256 };

/* About the fewest queries of a packed sequence that are worth a request of their own. */
enum { SHORTEST_RUN = 32 };

static const km_operand operands[] = {
    KM_OPERAND(kmint_attention_args, query, 4, 4, KM_READ, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_attention_args, key, 4, 4, KM_READ),
    KM_OPERAND(kmint_attention_args, value, 4, 4, KM_READ),
    KM_OPERAND(kmint_attention_args, mask, 4, 4, KM_READ | KM_OPTIONAL),
    KM_OPERAND(kmint_attention_args, out, 4, 4, KM_WRITTEN),
    KM_WORKSPACE_OPERAND(kmint_attention_args),
    KM_OPERAND(kmint_attention_args, log_sums, 3, 3, KM_WRITTEN | KM_OPTIONAL,
               .dtypes = KM_DTYPE_SET(KMINT_F32)),
    {0},
};

static const km_scalar scalars[] = {
    KM_FLAG(kmint_attention_args, causal),
    KM_FLOAT(kmint_attention_args, scale),
    {0},
};

static kmint_status check_dtypes(const kmint_attention_args *args) {
    const kmint_dtype dtype = args->query.dtype, mask = args->mask.dtype;
    if (args->key.dtype != dtype || args->value.dtype != dtype || args->out.dtype != dtype)
        return km_fail(KMINT_ERROR_INVALID,
                       OP ": query, key, value and out are %s, %s, %s and %s; they must have one dtype",
                       km_dtype_name(dtype), km_dtype_name(args->key.dtype), km_dtype_name(args->value.dtype),
                       km_dtype_name(args->out.dtype));
    if (km_tensor_given(&args->mask) && mask != KMINT_BOOL && mask != KMINT_F32 && mask != dtype)
        return km_fail(KMINT_ERROR_INVALID, OP ": mask is %s; it must be bool, f32 or the query's dtype, %s",
                       km_dtype_name(mask), km_dtype_name(dtype));
    return KMINT_OK;
}

static bool is_grouped_for(const kmint_tensor4 *tensor, const kmint_tensor4 *query) {
    const int64_t heads = tensor->shape[HEADS], query_heads = query->shape[HEADS];
    return tensor->shape[BATCH] == query->shape[BATCH] &&
           (heads ? query_heads % heads == 0 : query_heads == 0);
}

static kmint_status check_shapes(const kmint_attention_args *args) {
    const kmint_tensor4 *query = &args->query, *key = &args->key, *value = &args->value;
    if (!is_grouped_for(key, query) || key->shape[COLUMNS] != query->shape[COLUMNS])
        return km_fail(KMINT_ERROR_INVALID,
                       OP ": query is %s but key is %s; key must have the same batch and head size, and a "
                          "number of heads that divides the query's",
                       km_shape_text(query).text, km_shape_text(key).text);
    if (!is_grouped_for(value, query) || value->shape[ROWS] != key->shape[ROWS])
        return km_fail(KMINT_ERROR_INVALID,
                       OP
                       ": query is %s and key is %s but value is %s; value must have the same batch, as many "
                       "rows as key, and a number of heads that divides the query's",
                       km_shape_text(query).text, km_shape_text(key).text, km_shape_text(value).text);

    int64_t shape[RANK] = {query->shape[BATCH], query->shape[HEADS], query->shape[ROWS],
                           value->shape[COLUMNS]};
    if (memcmp(args->out.shape, shape, sizeof shape) != 0)
        return km_fail(KMINT_ERROR_INVALID, OP ": out is %s; it must be %s", km_shape_text(&args->out).text,
                       km_list_text(shape, RANK).text);
    if (km_tensor_given(&args->log_sums) &&
        (km_tensor_given(&args->mask) || memcmp(args->log_sums.shape, shape, sizeof(int64_t[COLUMNS])) != 0))
        return km_fail(KMINT_ERROR_INVALID, OP ": log_sums is %s; it must be %s, and there must be no mask",
                       km_shape_text(&args->log_sums).text, km_list_text(shape, COLUMNS).text);
    shape[COLUMNS] = key->shape[ROWS];
    for (int i = 0; i < RANK && km_tensor_given(&args->mask); i++)
        if (args->mask.shape[i] != 1 && args->mask.shape[i] != shape[i])
            return km_fail(KMINT_ERROR_INVALID,
                           OP ": mask is %s; each size must be 1 or that of the scores, %s",
                           km_shape_text(&args->mask).text, km_list_text(shape, RANK).text);
    return KMINT_OK;
}

/* For a call that is not empty. */
static kmint_status check_limits(const kmint_attention_args *args) {
    const int64_t *shape = args->query.shape, value_size = args->value.shape[COLUMNS];
    if (shape[COLUMNS] < 1 || shape[COLUMNS] > KM_LARGEST_HEAD_SIZE || value_size > KM_LARGEST_HEAD_SIZE)
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       OP ": the head sizes of query and value are %" PRId64 " and %" PRId64
                          "; each must be from 1 to %d",
                       shape[COLUMNS], value_size, KM_LARGEST_HEAD_SIZE);
    if (shape[BATCH] * shape[HEADS] > KM_LARGEST_SIZE / shape[ROWS])
        return km_fail(KMINT_ERROR_UNSUPPORTED, OP ": query is %s; it must have at most %d rows in all",
                       km_shape_text(&args->query).text, KM_LARGEST_SIZE);
    if (!isfinite(args->scale))
        return km_fail(KMINT_ERROR_INVALID, OP ": scale is %g; it must be finite", (double)args->scale);
    return KMINT_OK;
}

static km_attention_view view_of(const kmint_tensor4 *tensor) {
    int64_t strides[RANK] = {0};
    for (int i = 0; i < RANK && km_tensor_given(tensor); i++)
        strides[i] = tensor->shape[i] > 1 ? tensor->strides[i] : 0;
    return (km_attention_view){tensor->data, strides[BATCH], strides[HEADS], strides[ROWS], strides[COLUMNS]};
}

static int common_divisor(int a, int b) {
    return b ? common_divisor(b, a % b) : a;
}

/* All of the kernels' argument but the mask and the workspace. */
static km_attention_params params_of(const kmint_attention_args *args) {
    const int64_t *shape = args->query.shape, *log_strides = args->log_sums.strides;
    const int heads = (int)shape[HEADS], keys = (int)args->key.shape[ROWS];
    const int key_group = heads / (int)args->key.shape[HEADS],
              value_group = heads / (int)args->value.shape[HEADS];
    const int group = common_divisor(key_group, value_group);
    const float scale = args->scale != 0 ? args->scale : (float)(1 / sqrt((double)shape[COLUMNS]));
    return (km_attention_params){
        .query = view_of(&args->query),
        .key = view_of(&args->key),
        .value = view_of(&args->value),
        .out = view_of(&args->out),
        .log_sums = {args->log_sums.data, log_strides[BATCH], log_strides[HEADS], log_strides[ROWS], 0},
        .query_columns = (int)shape[COLUMNS],
        .batch = (int)shape[BATCH],
        .heads = heads,
        .key_heads = km_divisor_of((unsigned)(heads / group)),
        .group = km_divisor_of((unsigned)group),
        .key_repeats = key_group / group,
        .value_repeats = value_group / group,
        .bounds = {.queries = (int)shape[ROWS], .keys = keys, .first_position = args->causal ? 0 : keys - 1},
        .window = INT_MAX,
        .scale = (float)(scale * M_LOG2E)};
}

/* The tiles that take no mask. They only gain speed from their workspace, so they do without if it is short.
 */
static void add_plain_launches(km_sequence *sequence, km_attention_params p, bool causal) {
    const km_request all = p.bounds;
    /* Packed sequences are not split, since the merge would have threads for the longest that each could be.
     */
    const int runs = p.requests ? p.mask.requests_per_entry : 1;
    const int64_t max_keys = runs > 1 ? KM_SEGMENT_KEYS : causal ? km_min(all.queries, all.keys) : all.keys;
    const km_attention_load load = {(int64_t)p.batch * all.queries, all.queries, max_keys};
    const size_t needed = sequence->taken;
    km_attention_params fast = p;
    km_attention_take_workspace(sequence, &fast, load);
    if (sequence->measuring || km_sequence_has_room(sequence))
        p = fast;
    else
        sequence->taken = needed;
    p.batch *= runs;
    km_attention_add_launches(sequence, &p, load);
}

static km_attention_mask take_mask_workspace(km_sequence *sequence, const kmint_attention_args *args) {
    const int64_t *shape = args->query.shape;
    km_attention_mask mask = {.view = view_of(&args->mask)};
    mask.batch = mask.view.batch_stride ? (int)shape[BATCH] : 1;
    mask.heads = mask.view.head_stride ? (int)shape[HEADS] : 1;
    mask.queries = mask.view.row_stride || args->causal ? (int)shape[ROWS] : 1;
    const int64_t spans = (int64_t)mask.batch * mask.heads * mask.queries;
    mask.spans = km_sequence_take(sequence, spans * (int64_t)sizeof *mask.spans);
    if (mask.queries > 1)
        mask.order = km_sequence_take(sequence, spans * (int64_t)sizeof *mask.order);
    if (mask.heads == 1) {
        const int64_t bytes = shape[BATCH] * (int64_t)sizeof(km_request);
        const bool may_be_packed = shape[BATCH] == 1 && args->key.shape[ROWS] < 2 * shape[ROWS];
        const int64_t runs = may_be_packed ? mask.queries / SHORTEST_RUN : 1;
        mask.requests_per_entry = (int)km_min(km_max(runs, 1), KM_MOST_PLAIN_REQUESTS);
        mask.plain_requests = km_sequence_take(sequence, bytes * mask.requests_per_entry);
        mask.masked_requests = km_sequence_take(sequence, bytes);
    }
    return mask;
}

static km_attention_kernel masked_tiles_for(const km_attention_params *p) {
    const int64_t rows = (int64_t)p->bounds.queries * p->group.value;
    const int64_t tiles = km_ceil_div(rows, KM_SHORT_TILE_ROWS) * p->batch * p->key_heads.value;
    return rows <= KM_SHORT_TILE_ROWS || tiles <= FEW_SHORT_TILES ? KM_ATTENTION_SHORT_TILES
                                                                  : KM_ATTENTION_TALL_TILES;
}

static void add_masked_launches(km_sequence *sequence, const kmint_attention_args *args,
                                km_attention_params p) {
    const kmint_dtype dtype = args->mask.dtype;
    p.mask = take_mask_workspace(sequence, args);
    km_attention_add_kernel(sequence, &p, KM_ATTENTION_SPANS, dtype);
    if (p.mask.order)
        km_attention_add_kernel(sequence, &p, KM_ATTENTION_ORDER, dtype);
    p.requests = p.mask.plain_requests;
    if (p.requests)
        add_plain_launches(sequence, p, args->causal);
    p.requests = p.mask.masked_requests;
    km_attention_add_kernel(sequence, &p, masked_tiles_for(&p), dtype);
}

static kmint_status compose(const void *arguments, km_sequence *sequence) {
    const kmint_attention_args *args = arguments;
    KM_TRY(km_check_operands(OP, operands, args));
    KM_TRY(check_dtypes(args));
    KM_TRY(check_shapes(args));
    for (int i = 0; i < RANK; i++)
        if (args->out.shape[i] == 0)
            return KMINT_OK;
    KM_TRY(check_limits(args));

    sequence->entry = (km_problem){KM_OP_ATTENTION,
                                   {[KM_ATTENTION_HEAD_SIZE] = (int32_t)args->query.shape[COLUMNS],
                                    [KM_ATTENTION_VALUE_SIZE] = (int32_t)args->value.shape[COLUMNS],
                                    [KM_ATTENTION_DTYPE] = args->query.dtype}};
    if (km_tensor_given(&args->mask))
        add_masked_launches(sequence, args, params_of(args));
    else
        add_plain_launches(sequence, params_of(args), args->causal);
    return KMINT_OK;
}

const km_op km_op_attention = {.name = "attention",
                               .fields = km_attention_fields,
                               .operands = operands,
                               .scalars = scalars,
                               .complete = km_attention_complete,
                               .expand = km_attention_expand_dense,
                               .entry_of = km_entry_as_is,
                               .compose = compose};
