// The epilogue of a gated MLP's first layer: activation(gate) * up.
#pragma once

constexpr int BRANCHES = 2;
#define TWO_STEPS

// Gate and up are rounded first, as they would be between a product and a separate act_and_mul. In FP32 they
// do not fit in a word, so the first step does everything.
KM_DEVICE u32 begin_output(const km_gemm_params &p, Coordinates, const Sum (&sums)[BRANCHES]) {
    float gate = finish(sums[0].value, sums[0].scale, sums[0].bias);
    float up = finish(sums[1].value, sums[1].scale, sums[1].bias);
    clamp_branches<ACTIVATION>(gate, up, p.limit);
    if constexpr (OUT_DTYPE == F32)
        return float_bits(act_and_mul<ACTIVATION>(gate, up));
    else
        return narrow_pair<OUT_DTYPE>(gate, up);
}

KM_DEVICE float end_output(u32 word) {
    if constexpr (OUT_DTYPE == F32)
        return bits_float(word);
    else
        return act_and_mul<ACTIVATION>(widen<OUT_DTYPE>(u16(word)), widen<OUT_DTYPE>(u16(word >> 16)));
}

KM_DEVICE float output(const km_gemm_params &p, Coordinates at, const Sum (&sums)[BRANCHES]) {
    return end_output(begin_output(p, at, sums));
}
