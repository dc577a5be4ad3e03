// Thread indices and reductions within a warp. Nothing here depends on a template's constants.
#pragma once

KM_DEVICE u32 lane_index() {
    return threadIdx.x % KM_WARP;
}

KM_DEVICE u32 warp_index() {
    return uniform(threadIdx.x / KM_WARP);
}

template <typename T> KM_DEVICE T larger(T a, T b) {
    return a > b ? a : b;
}

template <typename T> KM_DEVICE T smaller(T a, T b) {
    return a < b ? a : b;
}

// A butterfly reduction, so every lane gets the same bits.
KM_DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = 1; distance < KM_WARP; distance *= 2)
        value = add_rn(value, bits_float(shuffle_xor(float_bits(value), distance)));
    return value;
}
