/* From a GEMM call's tensors to its problem and its kernel's argument. */
#include "base/dtype.h"
#include "base/error.h"
#include "base/util.h"
#include "ops/gemm/matrices.h"
#include "ops/tensor.h"

#include <inttypes.h>

_Static_assert(sizeof(km_gemm_params) <= KM_MAX_PARAMS_BYTES, "a call holds the params");

static kmint_status check_sizes(const kmint_gemm_args *args, km_matrices a, km_matrices b, km_matrices out) {
    if (a.columns != b.columns)
        return km_fail(KMINT_ERROR_INVALID, "gemm: a is %s but b is %s; the inner sizes must match",
                       km_shape_text(&args->a).text, km_shape_text(&args->b).text);
    if (a.batch != b.batch && a.batch != 1 && b.batch != 1)
        return km_fail(KMINT_ERROR_INVALID, "gemm: a is %s but b is %s; the batches must match, or one be 1",
                       km_shape_text(&args->a).text, km_shape_text(&args->b).text);
    const int64_t batch = a.batch == 1 ? b.batch : a.batch;
    const int64_t columns = args->activation ? b.rows / 2 : b.rows;
    if (out.batch != batch || out.rows != a.rows || out.columns != columns) {
        const kmint_tensor wanted = batch == 1 && args->out.rank == 2
                                        ? kmint_matrix(NULL, args->out.dtype, a.rows, columns)
                                        : kmint_matrices(NULL, args->out.dtype, batch, a.rows, columns);
        return km_fail(KMINT_ERROR_INVALID, "gemm: out is %s, but a is %s and b is %s; it must be %s",
                       km_shape_text(&args->out).text, km_shape_text(&args->a).text,
                       km_shape_text(&args->b).text, km_shape_text(&wanted).text);
    }
    /* Tiles are counted in 32 bits, and the smallest is 8 by 8. */
    if (batch && km_ceil_div(a.rows, 8) * km_ceil_div(b.rows, 8) > INT32_MAX / batch)
        return km_fail(KMINT_ERROR_INVALID, "gemm: out is %s; it must have under 2^31 tiles of 8 by 8",
                       km_shape_text(&args->out).text);
    return KMINT_OK;
}

static kmint_status describe_bias(const kmint_gemm_args *args, km_gemm_params *params) {
    const kmint_tensor *bias = &args->bias;
    params->bias = NULL;
    params->bias_stride = 0;
    params->bias_dtype = 0;
    if (!km_tensor_given(bias))
        return KMINT_OK;
    if (bias->shape[0] != params->n)
        return km_fail(KMINT_ERROR_INVALID, "gemm: bias is %s but b is %s; it must be [%d]",
                       km_shape_text(bias).text, km_shape_text(&args->b).text, params->n);
    params->bias = bias->data;
    params->bias_stride = bias->strides[0];
    params->bias_dtype = (int)bias->dtype;
    return KMINT_OK;
}

static kmint_status check_scale(const char *name, const kmint_tensor *scale) {
    if (!km_tensor_given(scale))
        return km_fail(KMINT_ERROR_INVALID, "gemm: %s is missing; FP8 inputs need both scales", name);
    if (scale->dtype != KMINT_F32)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "gemm: %s is %s; scales must be f32", name,
                       km_dtype_name(scale->dtype));
    return KMINT_OK;
}

/* The scaling that scales of these shapes stand for, or KM_SCALING_NONE. `a` is [M, K] and `b` is [N, K]. No
 * pair fits both, unless the product is a single block. */
static int scaling_of(const kmint_gemm_args *args, const km_gemm_params *params, km_matrices a,
                      km_matrices b) {
    const int64_t k_blocks = km_ceil_div(params->k, KM_FP8_BLOCK);
    if (!km_is_or_one(a.batch, params->batch) || !km_is_or_one(b.batch, params->batch))
        return KM_SCALING_NONE;
    if (km_is_or_one(a.rows, params->m) && a.columns == 1 && km_is_or_one(b.rows, params->n) &&
        b.columns == 1)
        return KM_SCALING_OUTER;
    const bool block = args->a_scale.rank >= 2 && args->b_scale.rank >= 2 && a.rows == params->m &&
                       a.columns == k_blocks && b.rows == km_ceil_div(params->n, KM_FP8_BLOCK) &&
                       b.columns == k_blocks;
    return block ? KM_SCALING_BLOCK : KM_SCALING_NONE;
}

/* Whether b's scales, whose shape fits [N, K], may as well have been meant as [K, N]. Scales are made beside
 * their matrix, in its order. So the doubt arises where the sizes are equal and the strides show another
 * order than b's. */
static bool may_be_transposed(const kmint_gemm_args *args, int scaling, km_matrices scale) {
    const km_matrices b = km_transposed(km_as_matrices(&args->b));
    if (scale.rows == 1)
        return false;
    if (scaling == KM_SCALING_OUTER) /* they may be one per row of b, which no kernel applies */
        return b.rows == b.columns && !km_is_k_major(b);
    const int64_t along_n = scale.view.row_stride, along_k = scale.view.column_stride;
    return scale.rows == scale.columns && (km_is_k_major(b) ? along_n < along_k : along_k < along_n);
}

static kmint_status refuse_scales(const kmint_gemm_args *args, const km_gemm_params *params) {
    static const char *const stated[] = {"", " in layout nk", " in layout kn"};
    const int64_t k_blocks = km_ceil_div(params->k, KM_FP8_BLOCK);
    return km_fail(
        KMINT_ERROR_INVALID,
        "gemm: a_scale is %s and b_scale is %s%s; each must be [] or [1] per tensor, or [%d] or "
        "[%d, 1] per row of a and [%d] or [1, %d] per column of b; or they must be [%d, %" PRId64
        "] and [%" PRId64 ", %" PRId64
        "] per block. Two-dimensional scales may have a batch of %d in front, and b's may be transposed",
        km_shape_text(&args->a_scale).text, km_shape_text(&args->b_scale).text, stated[args->b_scale_layout],
        params->m, params->m, params->n, params->n, params->m, k_blocks, km_ceil_div(params->n, KM_FP8_BLOCK),
        k_blocks, params->batch);
}

static kmint_status describe_scales(const kmint_gemm_args *args, km_gemm_params *params, int *scaling) {
    const kmint_scale_layout layout = args->b_scale_layout;
    if (layout > KMINT_SCALE_LAYOUT_KN)
        return km_fail(KMINT_ERROR_INVALID, "gemm: b_scale_layout is %d; it must be a kmint_scale_layout",
                       (int)layout);
    if (!km_dtype_is_fp8(args->a.dtype)) {
        *scaling = KM_SCALING_NONE;
        params->a_scale = params->b_scale = (km_gemm_view){0};
        params->b_scale_shift = 0;
        if (km_tensor_given(&args->a_scale) || km_tensor_given(&args->b_scale))
            return km_fail(KMINT_ERROR_INVALID,
                           "gemm: a scale is given but the inputs are %s; only FP8 has scales",
                           km_dtype_name(args->a.dtype));
        return KMINT_OK;
    }
    KM_TRY(check_scale("a_scale", &args->a_scale));
    KM_TRY(check_scale("b_scale", &args->b_scale));
    const km_matrices a = args->a_scale.rank == 1 ? km_transposed(km_as_matrices(&args->a_scale))
                                                  : km_as_matrices(&args->a_scale);
    km_matrices b = km_as_matrices(&args->b_scale);
    const bool fits_as_nk = scaling_of(args, params, a, b) != KM_SCALING_NONE;
    const bool as_kn = args->b_scale.rank < 2 || (layout ? layout == KMINT_SCALE_LAYOUT_KN : !fits_as_nk);
    if (as_kn)
        b = km_transposed(b);
    const int found = scaling_of(args, params, a, b);
    if (found == KM_SCALING_NONE)
        return refuse_scales(args, params);
    if (!layout && !as_kn && may_be_transposed(args, found, b))
        return km_fail(
            KMINT_ERROR_INVALID,
            "gemm: b is %s with strides %s, and b_scale is %s with strides %s, so either of the scales' "
            "dimensions could be N; set b_scale_layout to \"nk\" if it is the first, as in a checkpoint, "
            "or to \"kn\" if it is the second, as for torch._scaled_mm (in C, KMINT_SCALE_LAYOUT_NK or _KN)",
            km_shape_text(&args->b).text, km_strides_text(&args->b).text, km_shape_text(&args->b_scale).text,
            km_strides_text(&args->b_scale).text);
    *scaling = params->k > 0 && params->k <= KM_FP8_BLOCK ? KM_SCALING_OUTER : found;
    params->b_scale_shift = found == KM_SCALING_OUTER ? 0 : __builtin_ctz(KM_FP8_BLOCK);
    params->a_scale = a.view;
    params->b_scale = b.view;
    return KMINT_OK;
}

kmint_status km_gemm_describe(const void *call_args, km_call *call) {
    const kmint_gemm_args *args = call_args;
    KM_TRY(km_check_operands("gemm", km_op_gemm.operands, args));
    KM_TRY(km_gemm_check_dtypes(args->a.dtype, args->b.dtype, args->out.dtype));
    const km_matrices a = km_as_matrices(&args->a);
    const km_matrices b = km_transposed(km_as_matrices(&args->b));
    const km_matrices out = km_as_matrices(&args->out);
    KM_TRY(check_sizes(args, a, b, out));

    km_gemm_params *params = km_gemm_params_of(call);
    km_gemm_set_operands(params, a, b, out, args->out.dtype);
    params->batch = (int)out.batch;
    int scaling = KM_SCALING_NONE;
    KM_TRY(describe_bias(args, params));
    KM_TRY(describe_scales(args, params, &scaling));
    KM_TRY(km_gemm_check_gate("gemm", args->activation, b.rows, scaling));

    const int bytes = km_dtype_bytes(args->a.dtype);
    /* A size of 1 hides which layout an open shape has, so it gets the kernel that all layouts share. */
    const bool ambiguous = args->open_shape && (b.rows == 1 || a.columns == 1);
    const bool aligned = km_operand_aligned(a, bytes) && km_operand_aligned(b, bytes) &&
                         (!args->activation || km_halves_aligned(b));
    call->empty = out.batch == 0 || out.rows == 0 || out.columns == 0;
    call->problem = km_gemm_problem(&(km_gemm_shape){
        .batch = out.batch,
        .m = out.rows,
        .n = b.rows,
        .k = a.columns,
        .a = args->a.dtype,
        .b = args->b.dtype,
        .out = args->out.dtype,
        .scaling = scaling,
        .a_k_major = km_is_k_major(a),
        .b_k_major = km_is_k_major(b),
        .open = args->open_shape != 0,
        .unaligned = ambiguous || !aligned,
        .activation = (int)args->activation,
    });
    return KMINT_OK;
}
