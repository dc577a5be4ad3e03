/* The FP32 scales of a product's operands, whose shapes say which scaling is meant. */
#include "base/error.h"
#include "base/util.h"
#include "ops/gemm/matrices.h"

#include <inttypes.h>

/* `operand` is [M or N, K], and one of its blocks has `block_rows` rows. */
static km_scales read_scales(km_matrices scale, km_matrices operand, int block_rows) {
    const bool batch_fits = km_is_or_one(scale.batch, operand.batch);
    return (km_scales){
        .outer = batch_fits && km_is_or_one(scale.rows, operand.rows) && scale.columns == 1,
        .block = batch_fits && scale.rows == km_ceil_div(operand.rows, block_rows) &&
                 scale.columns == km_ceil_div(operand.columns, KM_FP8_BLOCK),
        .view = scale.view,
    };
}

/* Square block scales fit as [N, K] and as [K, N] alike. Scales are made beside their matrix, in its order,
 * so there is doubt where their strides show another order than the weight's. */
static bool blocks_may_be_transposed(km_matrices scale, km_matrices weight) {
    const int64_t along_n = scale.view.row_stride, along_k = scale.view.column_stride;
    return scale.rows == scale.columns && (km_is_k_major(weight) ? along_n < along_k : along_k < along_n);
}

kmint_status km_read_weight_scales(const char *op, const char *name, const kmint_tensor *scale,
                                   const kmint_tensor *weight, km_scales *scales) {
    if (!km_tensor_given(scale))
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is missing; FP8 weights need scales", op, name);
    kmint_tensor padded = *scale; /* at the end, since its first dimensions are the weight's */
    for (; padded.rank < weight->rank; padded.rank++)
        padded.shape[padded.rank] = 1;
    const km_matrices w = km_as_matrices(weight), s = km_as_matrices(&padded);
    *scales = read_scales(s, w, KM_FP8_BLOCK);
    scales->block &= scale->rank == weight->rank;
    if (!scales->outer && !scales->block) {
        const int rank = weight->rank;
        const int64_t blocks[] = {w.batch, km_ceil_div(w.rows, KM_FP8_BLOCK),
                                  km_ceil_div(w.columns, KM_FP8_BLOCK)};
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: %s is %s; it must be %s per tensor, %s per row of the weight, or %s per block",
                       op, name, km_shape_text(scale).text, km_list_text(weight->shape, rank - 2).text,
                       km_list_text(weight->shape, rank - 1).text,
                       km_list_text(blocks + 3 - rank, rank).text);
    }
    /* grouped_matmul takes its experts as [E, K, N], so their scales may have been transposed with them. */
    if (!scales->outer && weight->rank == 3 && blocks_may_be_transposed(s, w))
        return km_fail(
            KMINT_ERROR_INVALID,
            "%s: %s is %s with strides %s, so it may be [E, N / 128, K / 128] or that transposed; pass the "
            "former, contiguous along the same dimension as the weight",
            op, name, km_shape_text(scale).text, km_strides_text(scale).text);
    return KMINT_OK;
}

static int scaling_of(km_scales a, km_scales b) {
    return a.outer && b.outer ? KM_SCALING_OUTER : a.block && b.block ? KM_SCALING_BLOCK : KM_SCALING_NONE;
}

static kmint_status read_grouped_b_scales(const km_product *product, km_scales a, km_scales *b) {
    const kmint_gemm_args *args = &product->gemm;
    const kmint_tensor weight = kmint_transposed(args->b);
    KM_TRY(km_read_weight_scales(product->op, "b_scale", &args->b_scale, &weight, b));
    if (scaling_of(a, *b) == KM_SCALING_NONE)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: a is %s and a_scale is %s; with a b_scale of %s, it must be %s", product->op,
                       km_shape_text(&args->a).text, km_shape_text(&args->a_scale).text,
                       km_shape_text(&args->b_scale).text,
                       b->outer ? "[], [1], or a's shape with a last size of 1"
                                : "a's shape with a last size of ceil(K / 128)");
    if (scaling_of(a, *b) == KM_SCALING_BLOCK && weight.shape[2] == 0)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: K is 0, so block scales are empty; give them per tensor or per row", product->op);
    return KMINT_OK;
}

static kmint_status refuse_dense_scales(const kmint_gemm_args *args, const km_gemm_params *params) {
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

/* A dense product takes b's scales as [N, K] or as [K, N]. */
static kmint_status read_dense_b_scales(const kmint_gemm_args *args, const km_gemm_params *params,
                                        km_scales a, km_scales *b) {
    const kmint_scale_layout layout = args->b_scale_layout;
    const km_matrices weight = {params->batch, params->n, params->k, params->b};
    const km_matrices scale = km_as_matrices(&args->b_scale);
    *b = read_scales(scale, weight, KM_FP8_BLOCK);
    const bool fits_as_nk = scaling_of(a, *b) != KM_SCALING_NONE;
    const bool as_kn = args->b_scale.rank < 2 || (layout ? layout == KMINT_SCALE_LAYOUT_KN : !fits_as_nk);
    if (as_kn)
        *b = read_scales(km_transposed(scale), weight, KM_FP8_BLOCK);
    b->block &= args->a_scale.rank >= 2 && args->b_scale.rank >= 2;
    if (scaling_of(a, *b) == KM_SCALING_NONE)
        return refuse_dense_scales(args, params);
    /* The outer scales of a square b may be one for each k, which no kernel applies. */
    const bool doubt = scaling_of(a, *b) == KM_SCALING_OUTER
                           ? scale.rows > 1 && weight.rows == weight.columns && !km_is_k_major(weight)
                           : blocks_may_be_transposed(scale, weight);
    if (doubt && !layout && !as_kn)
        return km_fail(
            KMINT_ERROR_INVALID,
            "gemm: b is %s with strides %s, and b_scale is %s with strides %s, so either of the scales' "
            "dimensions could be N; set b_scale_layout to \"nk\" if it is the first, as in a checkpoint, "
            "or to \"kn\" if it is the second, as for torch._scaled_mm (in C, KMINT_SCALE_LAYOUT_NK or _KN)",
            km_shape_text(&args->b).text, km_strides_text(&args->b).text, km_shape_text(&args->b_scale).text,
            km_strides_text(&args->b_scale).text);
    return KMINT_OK;
}

/* A packed b holds its groups' scales. Only NVFP4 has others. */
static kmint_status read_global_scale(const km_product *product, km_scales *b) {
    const kmint_tensor *scale = &product->gemm.b_scale, weight = kmint_transposed(product->gemm.b);
    if (!km_tensor_given(scale))
        return KMINT_OK;
    if (product->packing.format != KMINT_WEIGHT_NVFP4)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: a scale is given for a weight in %s; only nvfp4 has a global scale", product->op,
                       km_weight_formats[product->packing.format]);
    if (km_read_weight_scales(product->op, "", scale, &weight, b) != KMINT_OK || !b->outer)
        return km_fail(KMINT_ERROR_INVALID, "%s: the global scale is %s; it must be %s or %s", product->op,
                       km_shape_text(scale).text, km_list_text(weight.shape, weight.rank - 2).text,
                       km_list_text(weight.shape, weight.rank - 1).text);
    return KMINT_OK;
}

static kmint_status check_scale(const km_product *product, const char *name, const kmint_tensor *scale) {
    const kmint_dtype inputs = product->gemm.a.dtype;
    if (!km_dtype_is_fp8(inputs) && km_tensor_given(scale))
        return km_fail(KMINT_ERROR_INVALID, "%s: a scale is given but the inputs are %s; only FP8 has scales",
                       product->op, km_dtype_name(inputs));
    if (km_dtype_is_fp8(inputs) && !km_tensor_given(scale))
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is missing; FP8 inputs need both scales", product->op,
                       name);
    if (km_tensor_given(scale) && scale->dtype != KMINT_F32)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: %s is %s; scales must be f32", product->op, name,
                       km_dtype_name(scale->dtype));
    return KMINT_OK;
}

kmint_status km_gemm_describe_scales(const km_product *product, km_gemm_params *params, int *scaling) {
    const kmint_gemm_args *args = &product->gemm;
    if (args->b_scale_layout > KMINT_SCALE_LAYOUT_KN)
        return km_fail(KMINT_ERROR_INVALID, "gemm: b_scale_layout is %d; it must be a kmint_scale_layout",
                       (int)args->b_scale_layout);
    KM_TRY(check_scale(product, "a_scale", &args->a_scale));
    km_scales a = {0}, b = {0};
    KM_TRY(product->packing.format ? read_global_scale(product, &b)
                                   : check_scale(product, "b_scale", &args->b_scale));
    if (km_dtype_is_fp8(args->a.dtype)) {
        km_matrices rows = km_as_matrices(&args->a);
        rows.batch = km_size_from_end(&args->out, 3); /* a shared a may have scales for each product */
        const km_matrices scale = km_as_matrices(&args->a_scale);
        a = read_scales(args->a_scale.rank == 1 ? km_transposed(scale) : scale, rows, 1);
        KM_TRY(product->grouped ? read_grouped_b_scales(product, a, &b)
                                : read_dense_b_scales(args, params, a, &b));
    }
    const bool blocks = scaling_of(a, b) == KM_SCALING_BLOCK;
    *scaling = blocks && params->k > 0 && params->k <= KM_FP8_BLOCK ? KM_SCALING_OUTER : scaling_of(a, b);
    params->b_scale_shift = blocks ? __builtin_ctz(KM_FP8_BLOCK) : 0;
    params->a_scale = a.view;
    params->b_scale = b.view;
    return KMINT_OK;
}
