/* From a grouped product's tensors to its problem and its kernel's argument. */
#include "base/dtype.h"
#include "base/error.h"
#include "base/util.h"
#include "ops/experts/experts.h"
#include "ops/gemm/matrices.h"

#include <inttypes.h>

static kmint_status describe_groups(const char *op, const kmint_grouped_matmul_args *args,
                                    km_gemm_params *params) {
    const bool offsets = km_tensor_given(&args->offsets);
    if (offsets == km_tensor_given(&args->counts))
        return km_fail(KMINT_ERROR_INVALID, "%s: %s; give one of them", op,
                       offsets ? "offsets and counts are both given" : "offsets and counts are both missing");
    const char *name = offsets ? "offsets" : "counts";
    const kmint_tensor *rows = offsets ? &args->offsets : &args->counts;
    const int64_t groups = args->b.shape[0];
    if (groups > KM_GEMM_MAX_GROUPS)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: there are %" PRId64 " experts; the most is %d", op,
                       groups, KM_GEMM_MAX_GROUPS);
    if (rows->shape[0] != groups)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is %s but b is %s; it must be [%" PRId64 "]", op, name,
                       km_shape_text(rows).text, km_shape_text(&args->b).text, groups);
    if (args->a.rank != (offsets ? 2 : 3) || (!offsets && args->a.shape[0] != groups))
        return km_fail(KMINT_ERROR_INVALID, "%s: a is %s and b is %s; with %s, a must be %s", op,
                       km_shape_text(&args->a).text, km_shape_text(&args->b).text, name,
                       offsets ? "[M, K]" : "[E, M, K]");
    params->batch = (int)groups;
    params->group_rows = rows->data;
    params->group_rows_stride = rows->strides[0];
    params->groups_have_offsets = offsets;
    return KMINT_OK;
}

static kmint_status check_sizes(const char *op, const km_moe_matmul_args *all, km_matrices a, km_matrices b,
                                km_matrices out) {
    const kmint_grouped_matmul_args *args = &all->product;
    if (a.columns != b.columns)
        return km_fail(KMINT_ERROR_INVALID, "%s: a is %s but b is %s; the inner sizes must match", op,
                       km_shape_text(&args->a).text, km_shape_text(&args->b).text);
    kmint_tensor wanted = args->a;
    wanted.shape[wanted.rank - 1] = args->activation ? b.rows / 2 : b.rows;
    if (args->out.rank != wanted.rank || out.batch != a.batch || (out.rows != a.rows && !all->a_index) ||
        out.columns != wanted.shape[wanted.rank - 1])
        return km_fail(KMINT_ERROR_INVALID, "%s: out is %s, but a is %s and b is %s; it must be %s", op,
                       km_shape_text(&args->out).text, km_shape_text(&args->a).text,
                       km_shape_text(&args->b).text, km_shape_text(&wanted).text);
    /* Rows and tiles are counted in 32 bits. The smallest tile is 8 by 8, and each group may add a row of
     * them. */
    const int64_t rows = out.batch * out.rows;
    if (rows > KM_LARGEST_SIZE || (rows / 8 + b.batch) * km_ceil_div(b.rows, 8) > INT32_MAX)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: out is %s; it must have under 2^31 rows, and as few tiles of 8 by 8", op,
                       km_shape_text(&args->out).text);
    if (args->expected_rows < 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: expected_rows is %" PRId64 "; it must not be negative", op,
                       args->expected_rows);
    return KMINT_OK;
}

static kmint_status describe_bias(const char *op, const kmint_tensor *bias, km_gemm_params *params) {
    const bool given = km_tensor_given(bias);
    if (given && (bias->shape[0] != params->batch || bias->shape[1] != params->n))
        return km_fail(KMINT_ERROR_INVALID, "%s: a bias is %s; it must be [%d, %d]", op,
                       km_shape_text(bias).text, params->batch, params->n);
    params->bias = bias->data;
    params->bias_dtype = (int)bias->dtype;
    params->bias_batch_stride = given ? bias->strides[0] : 0;
    params->bias_stride = given ? bias->strides[1] : 0;
    return KMINT_OK;
}

static kmint_status describe_scales(const char *op, const kmint_grouped_matmul_args *args, km_matrices a,
                                    km_gemm_params *params, int *scaling) {
    *scaling = KM_SCALING_NONE;
    params->a_scale = params->b_scale = (km_gemm_view){0};
    params->b_scale_shift = 0;
    if (!km_dtype_is_fp8(args->a.dtype))
        return km_tensor_given(&args->a_scale) || km_tensor_given(&args->b_scale)
                   ? km_fail(KMINT_ERROR_INVALID,
                             "%s: a scale is given but the inputs are %s; only FP8 has scales", op,
                             km_dtype_name(args->a.dtype))
                   : KMINT_OK;

    const kmint_tensor weight = kmint_transposed(args->b);
    km_weight_scales of_b;
    KM_TRY(km_read_weight_scales(op, "b_scale", &args->b_scale, &weight, &of_b));
    if (!km_tensor_given(&args->a_scale))
        return km_fail(KMINT_ERROR_INVALID, "%s: a_scale is missing; FP8 inputs need both scales", op);
    const km_matrices of_a = args->a_scale.rank == 1 ? km_transposed(km_as_matrices(&args->a_scale))
                                                     : km_as_matrices(&args->a_scale);
    const int64_t k_blocks = km_ceil_div(a.columns, KM_FP8_BLOCK);
    const bool per_tensor = of_a.batch == 1 && of_a.rows == 1 && of_a.columns == 1;
    const bool per_row = of_a.batch == a.batch && of_a.rows == a.rows;
    const bool outer = of_b.outer && (per_tensor || (per_row && of_a.columns == 1));
    if (!outer && !(of_b.block && per_row && of_a.columns == k_blocks))
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: a is %s and a_scale is %s; with a b_scale of %s, it must be %s", op,
                       km_shape_text(&args->a).text, km_shape_text(&args->a_scale).text,
                       km_shape_text(&args->b_scale).text,
                       of_b.outer ? "[], [1], or a's shape with a last size of 1"
                                  : "a's shape with a last size of ceil(K / 128)");
    if (!outer && k_blocks == 0)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: K is 0, so block scales are empty; give them per tensor or per row", op);
    *scaling = outer || k_blocks == 1 ? KM_SCALING_OUTER : KM_SCALING_BLOCK;
    params->b_scale_shift = outer ? 0 : __builtin_ctz(KM_FP8_BLOCK);
    params->a_scale = of_a.view;
    params->b_scale = of_b.view;
    return KMINT_OK;
}

kmint_status km_grouped_describe(const char *op, const km_moe_matmul_args *all, km_call *call) {
    const kmint_grouped_matmul_args *args = &all->product;
    km_gemm_params *params = km_gemm_params_of(call);
    const km_matrices a = km_as_matrices(&args->a), b = km_transposed(km_as_matrices(&args->b)),
                      out = km_as_matrices(&args->out);
    KM_TRY(km_gemm_check_dtypes(args->a.dtype, args->b.dtype, args->out.dtype));
    KM_TRY(describe_groups(op, args, params));
    KM_TRY(check_sizes(op, all, a, b, out));
    km_gemm_set_operands(params, a, b, out, args->out.dtype);
    params->a_index = all->a_index;
    params->groups_are_ready = all->offsets_are_ready;
    int scaling = KM_SCALING_NONE;
    KM_TRY(describe_bias(op, &args->bias, params));
    KM_TRY(describe_scales(op, args, a, params, &scaling));
    KM_TRY(km_gemm_check_gate(op, args->activation, b.rows, scaling));

    /* The gathering loader counts a's 16-byte packets in 32 bits. */
    const int bytes = km_dtype_bytes(args->a.dtype);
    const bool aligned = km_is_k_major(a) && km_operand_aligned(a, bytes) && km_operand_aligned(b, bytes) &&
                         (!args->activation || km_halves_aligned(b)) &&
                         (!all->k_major_only || km_is_k_major(b)) &&
                         (!all->a_index || a.rows * a.view.row_stride * bytes / 16 < UINT32_MAX);
    const int64_t rows = out.batch * out.rows;
    call->empty = b.batch == 0 || rows == 0 || out.columns == 0;
    call->problem = km_grouped_problem(&(km_gemm_shape){
        .batch = b.batch,
        .m = args->expected_rows ? km_min(args->expected_rows, rows) : rows,
        .n = b.rows,
        .k = a.columns,
        .a = args->a.dtype,
        .b = args->b.dtype,
        .out = args->out.dtype,
        .scaling = scaling,
        .b_k_major = km_is_k_major(b),
        .unaligned = !aligned,
        .activation = (int)args->activation,
        .gather = all->a_index != NULL,
    });
    return KMINT_OK;
}
