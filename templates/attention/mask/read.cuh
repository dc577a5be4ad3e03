// Reading the mask.
#pragma once

#include "attention/portable/params.h"

KM_CONSTANT(MASK_DTYPE); // KM_MASK_NONE, KM_MASK_BOOL, or the dtype of an additive mask

constexpr bool HAS_MASK = MASK_DTYPE != KM_MASK_NONE;
constexpr bool IS_ADDITIVE = HAS_MASK && MASK_DTYPE != KM_MASK_BOOL;
constexpr float LOWEST_FLOAT = -0x1.fffffep127f;

KM_DEVICE float minus_infinity() {
    return bits_float(0xff800000);
}

KM_DEVICE int lesser(int a, int b) {
    return a < b ? a : b;
}

KM_DEVICE int greater(int a, int b) {
    return a > b ? a : b;
}

template <typename Element>
KM_DEVICE Element *row_in(const km_attention_view &view, int batch, int head, int row) {
    return static_cast<Element *>(view.data) + batch * view.batch_stride + head * view.head_stride +
           row * view.row_stride;
}

using MaskElement = element<MASK_DTYPE>;

struct MaskRow {
    const MaskElement *values;
    i64 stride;

    KM_METHOD MaskRow(const km_attention_params &p, const void *row)
        : values(static_cast<const MaskElement *>(row)), stride(p.mask.column_stride) {}

    // What the mask adds to the key's score. A boolean mask adds 0 or minus infinity.
    KM_METHOD float bias(int key) const {
        if constexpr (IS_ADDITIVE)
            return widen<MASK_DTYPE>(values[key * stride]);
        else
            return values[key * stride] ? 0.0f : minus_infinity();
    }
};

// NaN hides nothing, and so reaches the output.
KM_DEVICE bool hides(float bias, float floor) {
    return bias < floor;
}

// The end of the keys that `causal` leaves to a query.
KM_DEVICE int causal_end(const km_attention_params &p, int query) {
    return p.causal ? lesser(query + 1, p.keys) : p.keys;
}
