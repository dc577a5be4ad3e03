// The epilogue of a gated MLP's first layer: activation(gate) * up, where the first half of b's rows gives
// the gate.
#pragma once

#include "gemm/epilogue/activation.cuh"

constexpr int PARTS = 2;

// Gate and up are rounded first, as they would be between a product and a separate act_and_mul.
KM_DEVICE float output(const km_gemm_params &, Coordinates, const Sum (&sums)[PARTS]) {
    const float gate = finish(sums[0].value, sums[0].scale, sums[0].bias);
    const float up = finish(sums[1].value, sums[1].scale, sums[1].bias);
    if constexpr (OUT_DTYPE == F32) {
        return act_and_mul<ACTIVATION>(gate, up);
    } else {
        const u32 pair = narrow_pair<OUT_DTYPE>(gate, up);
        return act_and_mul<ACTIVATION>(widen<OUT_DTYPE>(u16(pair)), widen<OUT_DTYPE>(u16(pair >> 16)));
    }
}
