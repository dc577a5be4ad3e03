/* Checks a call of attention, and turns it into one to three launches, which all take the same argument. */
#include "ops/attention/attention.h"

#include "attention/portable/params.h"
#include "base/error.h"
#include "base/util.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define OP "attention"

/* The dimensions of every operand. */
enum { BATCH, HEADS, ROWS, COLUMNS, RANK };

/* Short tiles read the keys more often, but there are more of them to spread over the SMs. They serve a call
 * that fills no more than one for each set of keys, or about two for each SM of a large GPU. */
enum { FEW_SHORT_TILES = 256 };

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

/* Whether each row is contiguous, and made of whole, aligned runs of `run_bytes`, a power of two. */
static bool has_aligned_runs(const kmint_tensor4 *tensor, int run_bytes) {
    const km_attention_view view = view_of(tensor);
    const int64_t steps = view.batch_stride | view.head_stride | view.row_stride | tensor->shape[COLUMNS];
    const uint64_t bytes = (uintptr_t)view.data | (uint64_t)steps * (uint64_t)km_dtype_bytes(tensor->dtype);
    return view.column_stride == 1 && (bytes & (uint64_t)(run_bytes - 1)) == 0;
}

static int common_divisor(int a, int b) {
    return b ? common_divisor(b, a % b) : a;
}

/* All of the kernels' argument but the workspace and the tiles. */
static km_attention_params params_of(const kmint_attention_args *args) {
    const int64_t *shape = args->query.shape;
    const float scale = args->scale != 0 ? args->scale : (float)(1 / sqrt((double)shape[COLUMNS]));
    km_attention_params p = {.query = view_of(&args->query),
                             .key = view_of(&args->key),
                             .value = view_of(&args->value),
                             .mask = view_of(&args->mask),
                             .out = view_of(&args->out),
                             .batch = (int)shape[BATCH],
                             .heads = (int)shape[HEADS],
                             .queries = (int)shape[ROWS],
                             .keys = (int)args->key.shape[ROWS],
                             .key_group = (int)(shape[HEADS] / args->key.shape[HEADS]),
                             .value_group = (int)(shape[HEADS] / args->value.shape[HEADS]),
                             .scale = (float)(scale * M_LOG2E),
                             .causal = args->causal != 0,
                             .query_aligned = has_aligned_runs(&args->query, 16),
                             .key_aligned = has_aligned_runs(&args->key, 16),
                             .value_aligned = has_aligned_runs(&args->value, 16),
                             .out_aligned = has_aligned_runs(&args->out, 4)};
    p.packed_heads = p.mask.head_stride ? 1 : common_divisor(p.key_group, p.value_group);
    p.span_batch = p.mask.batch_stride ? p.batch : 1;
    p.span_heads = p.mask.head_stride ? p.heads : 1;
    p.span_queries = p.mask.row_stride || p.causal ? p.queries : 1;
    return p;
}

static km_attention_kernel tiles_for(const km_attention_params *p) {
    const int64_t rows = (int64_t)p->queries * p->packed_heads;
    const int64_t tiles = km_ceil_div(rows, KM_SHORT_TILE_ROWS) * p->batch * (p->heads / p->packed_heads);
    return rows <= KM_SHORT_TILE_ROWS || tiles <= FEW_SHORT_TILES ? KM_ATTENTION_SHORT_TILES
                                                                  : KM_ATTENTION_TALL_TILES;
}

static void add_launch(km_sequence *sequence, km_attention_kernel kernel, kmint_dtype mask_dtype,
                       const km_attention_params *params) {
    km_call *call = &sequence->calls[sequence->count++];
    call->empty = false;
    call->problem = sequence->entry;
    call->problem.op = KM_OP_ATTENTION_PART;
    call->problem.field[KM_ATTENTION_MASK_DTYPE] = mask_dtype;
    call->problem.field[KM_ATTENTION_KERNEL] = kernel;
    memcpy(call->params, params, sizeof *params);
}

kmint_status km_attention_compose(const void *arguments, km_sequence *sequence) {
    const kmint_attention_args *args = arguments;
    KM_TRY(km_check_operands(OP, km_op_attention.operands, args));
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
    km_attention_params params = params_of(args);
    const kmint_dtype mask_dtype = args->mask.dtype;
    if (km_tensor_given(&args->mask)) {
        const int64_t spans = (int64_t)params.span_batch * params.span_heads * params.span_queries;
        params.spans = km_sequence_take(sequence, spans * (int64_t)sizeof *params.spans);
        add_launch(sequence, KM_ATTENTION_SPANS, mask_dtype, &params);
        /* The order cannot matter where the shortest tile holds all the rows. */
        if (params.span_queries > 1 && params.queries * params.packed_heads > KM_SHORT_TILE_ROWS) {
            params.order = km_sequence_take(sequence, spans * (int64_t)sizeof *params.order);
            add_launch(sequence, KM_ATTENTION_ORDER, mask_dtype, &params);
        }
    }
    add_launch(sequence, tiles_for(&params), mask_dtype, &params);
    return KMINT_OK;
}
