/* From a product's tensors to its problem and its kernel's argument. */
#include "base/error.h"
#include "base/util.h"
#include "ops/gemm/matrices.h"

#include <inttypes.h>

_Static_assert(sizeof(km_gemm_params) <= KM_MAX_PARAMS_BYTES, "a call holds the params");

/* The operands, with b as [N, K]. */
typedef struct operands {
    km_matrices a, b, out;
} operands;

static kmint_status describe_groups(const km_product *product, km_gemm_params *params) {
    const char *op = product->op;
    const kmint_tensor *a = &product->gemm.a, *b = &product->gemm.b;
    const bool offsets = km_tensor_given(&product->offsets) || product->choices.experts;
    if (offsets == km_tensor_given(&product->counts))
        return km_fail(KMINT_ERROR_INVALID, "%s: offsets and counts are both %s; give one of them", op,
                       offsets ? "given" : "missing");
    const char *name = offsets ? "offsets" : "counts";
    const kmint_tensor *rows = offsets ? &product->offsets : &product->counts;
    const int64_t groups = b->shape[0];
    if (groups > KM_GEMM_MAX_GROUPS)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: there are %" PRId64 " experts; the most is %d", op,
                       groups, KM_GEMM_MAX_GROUPS);
    if (rows->shape[0] != groups && !product->choices.experts)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is %s but b is %s; it must be [%" PRId64 "]", op, name,
                       km_shape_text(rows).text, km_shape_text(b).text, groups);
    if (a->rank != (offsets ? 2 : 3) || (!offsets && a->shape[0] != groups))
        return km_fail(KMINT_ERROR_INVALID, "%s: a is %s and b is %s; with %s, a must be %s", op,
                       km_shape_text(a).text, km_shape_text(b).text, name, offsets ? "[M, K]" : "[E, M, K]");
    if (product->expected_rows < 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: expected_rows is %" PRId64 "; it must not be negative", op,
                       product->expected_rows);
    params->group_rows = rows->data;
    params->group_rows_stride = rows->strides[0];
    params->groups_have_offsets = offsets;
    params->groups_are_ready = product->offsets_are_ready;
    params->a_index = product->a_index;
    params->choices = product->choices;
    return KMINT_OK;
}

static kmint_status check_sizes(const km_product *product, const operands *x) {
    const char *op = product->op;
    const kmint_gemm_args *args = &product->gemm;
    if (x->a.columns != x->b.columns)
        return km_fail(KMINT_ERROR_INVALID, "%s: a is %s but b is %s; the inner sizes must match", op,
                       km_shape_text(&args->a).text, km_shape_text(&args->b).text);
    if (x->a.batch != x->b.batch && x->a.batch != 1 && x->b.batch != 1)
        return km_fail(KMINT_ERROR_INVALID, "%s: a is %s but b is %s; the batches must match, or one be 1",
                       op, km_shape_text(&args->a).text, km_shape_text(&args->b).text);
    const int64_t batch = x->a.batch == 1 && !product->grouped ? x->b.batch : x->a.batch;
    const int64_t rows = product->gather ? x->out.rows : x->a.rows;
    const int64_t columns = args->activation ? x->b.rows / 2 : x->b.rows;
    if (x->out.batch != batch || x->out.rows != rows || x->out.columns != columns) {
        const kmint_tensor wanted = batch == 1 && args->out.rank == 2
                                        ? kmint_matrix(NULL, args->out.dtype, rows, columns)
                                        : kmint_matrices(NULL, args->out.dtype, batch, rows, columns);
        return km_fail(KMINT_ERROR_INVALID, "%s: out is %s, but a is %s and b is %s; it must be %s", op,
                       km_shape_text(&args->out).text, km_shape_text(&args->a).text,
                       km_shape_text(&args->b).text, km_shape_text(&wanted).text);
    }
    /* Tiles are counted in 32 bits, and so are all groups' rows. The smallest tile is 8 by 8, and each group
     * may add a row of them. */
    const int64_t tile_rows = product->grouped ? batch * rows / 8 + x->b.batch : batch * km_ceil_div(rows, 8);
    if ((product->grouped && batch * rows > KM_LARGEST_SIZE) ||
        (tile_rows && km_ceil_div(x->b.rows, 8) > INT32_MAX / tile_rows))
        return km_fail(KMINT_ERROR_INVALID, "%s: out is %s; it must have under 2^31 %stiles of 8 by 8", op,
                       km_shape_text(&args->out).text, product->grouped ? "rows, and as few " : "");
    return KMINT_OK;
}

static kmint_status describe_bias(const km_product *product, km_gemm_params *params) {
    const kmint_tensor *bias = &product->gemm.bias;
    const km_matrices given = km_as_matrices(bias);
    const int64_t wanted[] = {product->grouped ? params->batch : 1, params->n};
    if (km_tensor_given(bias) && (given.rows != wanted[0] || given.columns != wanted[1]))
        return km_fail(KMINT_ERROR_INVALID, "%s: bias is %s; it must be %s", product->op,
                       km_shape_text(bias).text, km_list_text(wanted + 2 - bias->rank, bias->rank).text);
    params->bias = bias->data;
    params->bias_dtype = (int)bias->dtype;
    params->bias_batch_stride = given.view.row_stride;
    params->bias_stride = given.view.column_stride;
    return KMINT_OK;
}

/* For a gate's b. TMA interleaves its branches 8 rows at a time, and counts the batch in such steps too. */
static bool branches_aligned(km_matrices b, kmint_activation activation) {
    const int64_t step = (activation == KMINT_ACTIVATION_GPT_OSS ? 16 : 8) * b.view.row_stride;
    return km_is_k_major(b) && b.rows % 16 == 0 && step > 0 && b.view.batch_stride % step == 0 &&
           b.view.batch_stride / b.view.row_stride * b.batch < INT32_MAX &&
           b.rows * b.view.row_stride < INT64_C(1) << 38;
}

/* Whether TMA and cp.async can address an operand, seen as [M or N, K]. */
static bool operand_aligned(km_matrices x, kmint_dtype dtype) {
    return x.columns > 0 && km_rows_aligned(km_is_k_major(x) ? x : km_transposed(x), km_dtype_bytes(dtype));
}

static bool is_aligned(const km_product *product, const operands *x) {
    const kmint_gemm_args *args = &product->gemm;
    /* A size of 1 hides which layout an open shape has, so it gets the kernel that all layouts share. */
    if (args->open_shape && (x->b.rows == 1 || x->a.columns == 1))
        return false;
    if ((product->grouped && !km_is_k_major(x->a)) || (product->k_major_only && !km_is_k_major(x->b)))
        return false;
    /* The gathering loader counts a's 16-byte packets in 32 bits. */
    if (product->gather &&
        x->a.rows * x->a.view.row_stride * km_dtype_bytes(args->a.dtype) / 16 >= UINT32_MAX)
        return false;
    if (product->packing.format)
        return km_is_k_major(x->a) && operand_aligned(x->a, args->a.dtype);
    return operand_aligned(x->a, args->a.dtype) && operand_aligned(x->b, args->b.dtype) &&
           (!args->activation || branches_aligned(x->b, args->activation));
}

kmint_status km_gemm_describe(const km_product *product, km_call *call) {
    const kmint_gemm_args *args = &product->gemm;
    const operands x = {km_as_matrices(&args->a), km_transposed(km_as_matrices(&args->b)),
                        km_as_matrices(&args->out)};
    km_gemm_params *params = km_gemm_params_of(call);
    KM_TRY(km_gemm_check_dtypes(args->a.dtype, args->b.dtype, args->out.dtype));
    if (product->grouped)
        KM_TRY(describe_groups(product, params));
    KM_TRY(check_sizes(product, &x));

    params->a = x.a.view;
    params->b = x.b.view;
    params->out = x.out.view;
    params->batch = (int)(product->grouped ? x.b.batch : x.out.batch);
    params->m = (int)x.out.rows;
    params->n = (int)x.b.rows;
    params->k = (int)x.a.columns;
    params->out_aligned = km_rows_aligned(x.out, km_dtype_bytes(args->out.dtype));
    int scaling = KM_SCALING_NONE;
    KM_TRY(describe_bias(product, params));
    KM_TRY(km_gemm_describe_scales(product, params, &scaling));
    params->limit = args->limit;
    KM_TRY(km_check_activation(product->op, args->activation, &params->limit));

    const int64_t rows = product->grouped ? x.out.batch * x.out.rows : x.out.rows;
    call->empty = params->batch == 0 || rows == 0 || x.out.columns == 0;
    km_gemm_shape shape = {
        .batch = params->batch,
        .m = product->expected_rows ? km_min(product->expected_rows, rows) : rows,
        .n = x.b.rows,
        .k = x.a.columns,
        .a = args->a.dtype,
        .b = args->b.dtype,
        .out = args->out.dtype,
        .scaling = scaling,
        .a_k_major = product->grouped || product->packing.format || km_is_k_major(x.a),
        .b_k_major = km_is_k_major(x.b),
        .open = args->open_shape != 0,
        .unaligned = !is_aligned(product, &x),
        .activation = (int)args->activation,
        .grouped = product->grouped,
        .gather = product->gather,
        .packing = product->packing,
    };
    shape.tiny = km_gemm_is_tiny(&shape);
    shape.unaligned |= shape.tiny;
    call->problem = km_gemm_problem(&shape);
    return km_gemm_check_gate(product->op, &shape);
}
