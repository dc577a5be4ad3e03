/* The scales of experts' FP8 weights, whose shapes say which scaling is meant. */
#include "base/error.h"
#include "base/util.h"
#include "ops/experts/experts.h"
#include "ops/gemm/matrices.h"

#include <inttypes.h>

/* Pads a scale at the end to [E, N, K], since the experts come first however few dimensions it has. */
static km_matrices by_expert(const kmint_tensor *scale) {
    kmint_tensor padded = *scale;
    for (; padded.rank < 3; padded.rank++)
        padded.shape[padded.rank] = 1;
    return km_as_matrices(&padded);
}

kmint_status km_read_weight_scales(const char *op, const char *name, const kmint_tensor *scale,
                                   const kmint_tensor *weight, km_weight_scales *scales) {
    if (!km_tensor_given(scale))
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is missing; FP8 weights need scales", op, name);
    const km_matrices w = km_as_matrices(weight), s = by_expert(scale);
    const int64_t n_blocks = km_ceil_div(w.rows, KM_FP8_BLOCK),
                  k_blocks = km_ceil_div(w.columns, KM_FP8_BLOCK);
    const bool per_expert = km_is_or_one(s.batch, w.batch);
    *scales = (km_weight_scales){
        .outer = per_expert && km_is_or_one(s.rows, w.rows) && s.columns == 1,
        .block = per_expert && scale->rank == 3 && s.rows == n_blocks && s.columns == k_blocks,
        .view = s.view,
    };
    if (!scales->outer && !scales->block)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: %s is %s; it must be [%" PRId64 "] per tensor, [%" PRId64 ", %" PRId64
                       "] per row of the weight, or [%" PRId64 ", %" PRId64 ", %" PRId64 "] per block",
                       op, name, km_shape_text(scale).text, w.batch, w.batch, w.rows, w.batch, n_blocks,
                       k_blocks);
    /* Square block scales also fit when they were transposed along with the weight, and only their strides
     * tell. */
    if (!scales->outer && n_blocks == k_blocks && km_is_k_major(s) != km_is_k_major(w))
        return km_fail(
            KMINT_ERROR_INVALID,
            "%s: %s is %s with strides %s, so it may be [E, N / 128, K / 128] or that transposed; pass the "
            "former, contiguous along the same dimension as the weight",
            op, name, km_shape_text(scale).text, km_strides_text(scale).text);
    return KMINT_OK;
}
