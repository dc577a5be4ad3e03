// Thread indices, and reductions within a thread or a warp. Nothing here depends on a template's constants.
#pragma once

KM_DEVICE u32 lane_index() {
    return threadIdx.x % KM_WARP;
}

KM_DEVICE u32 warp_index() {
    return uniform(threadIdx.x / KM_WARP);
}

// The same, for a whole warp to call. The shuffle shows the compiler that branches on it do not diverge,
// which saves it a second copy of every warp-wide instruction that they guard.
KM_DEVICE u32 converged_warp_index() {
    return uniform(shuffle(fresh(threadIdx.x) / KM_WARP, 0));
}

template <typename T> KM_DEVICE T larger(T a, T b) {
    return a > b ? a : b;
}

template <typename T> KM_DEVICE T smaller(T a, T b) {
    return a < b ? a : b;
}

KM_DEVICE float magnitude_of(float value) {
    return bits_float(float_bits(value) & 0x7fffffffu);
}

// Combines values[FIRST] and the COUNT - 1 after it in a balanced binary tree.
template <int COUNT, int FIRST = 0, typename Values, typename Combine>
KM_DEVICE float reduce_tree(const Values &values, Combine combine) {
    if constexpr (COUNT == 1)
        return values[FIRST];
    else
        return combine(reduce_tree<COUNT / 2, FIRST>(values, combine),
                       reduce_tree<COUNT / 2, FIRST + COUNT / 2>(values, combine));
}

KM_DEVICE float shuffle_xor_float(float value, u32 mask) {
    return bits_float(shuffle_xor(float_bits(value), int(mask)));
}

// A butterfly reduction, so every lane gets the same bits.
KM_DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = 1; distance < KM_WARP; distance *= 2)
        value = add_rn(value, shuffle_xor_float(value, distance));
    return value;
}

KM_DEVICE u64 shuffle_u64(u64 value, u32 lane) {
    return u64(shuffle(u32(value >> 32), int(lane))) << 32 | shuffle(u32(value), int(lane));
}

// The sum over each aligned group of LANES lanes.
template <int LANES = KM_WARP> KM_DEVICE u64 warp_total(u64 value) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        value += u64(shuffle_xor(u32(value >> 32), distance)) << 32 | shuffle_xor(u32(value), distance);
    return value;
}

// An inclusive prefix sum over the lanes.
KM_DEVICE u64 warp_scan(u64 value) {
    const u32 lane = fresh(threadIdx.x) % KM_WARP;
#pragma unroll
    for (u32 distance = 1; distance < KM_WARP; distance *= 2) {
        const u64 below = shuffle_u64(value, (lane - distance) % KM_WARP);
        value += lane >= distance ? below : 0;
    }
    return value;
}

// The lowest of the lanes' values.
KM_DEVICE u32 warp_min(u32 value) {
    return ~warp_max(~value);
}
