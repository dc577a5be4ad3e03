// Reading the mask.
#pragma once

#include "attention/floats.cuh"
#include "attention/keys/requests.cuh"

KM_CONSTANT(MASK_DTYPE); // KM_MASK_NONE, KM_MASK_BOOL, or the dtype of an additive mask

constexpr bool HAS_MASK = MASK_DTYPE != KM_MASK_NONE;
constexpr bool IS_ADDITIVE = HAS_MASK && MASK_DTYPE != KM_MASK_BOOL;

using MaskElement = element<MASK_DTYPE>;

// What an element of the mask adds to its key's score. A boolean adds 0 or minus infinity.
KM_DEVICE float bias_of(MaskElement value) {
    if constexpr (IS_ADDITIVE)
        return widen<MASK_DTYPE>(value);
    else
        return value ? 0.0f : minus_infinity();
}

struct MaskRow {
    const MaskElement *values;
    i64 stride;

    KM_METHOD MaskRow(const km_attention_params &p, const void *row)
        : values(static_cast<const MaskElement *>(row)), stride(p.mask.view.column_stride) {}

    KM_METHOD float bias(int key) const {
        return bias_of(values[key * stride]);
    }
};

// NaN hides nothing, and so reaches the output.
KM_DEVICE bool hides(float bias, float floor) {
    return bias < floor;
}
