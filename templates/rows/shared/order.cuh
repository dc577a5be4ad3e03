// The order of a stable descending sort, as unsigned integers of which the larger comes first.
//
// A value's *ordinal* is its bits, rearranged as a radix sort does. A *key* joins an ordinal with a column,
// so that equal values order by lowest column.
#pragma once

#include "rows/shared/warp.cuh"

constexpr u32 NAN_ORDINAL = ~0u;
constexpr u32 MINUS_INFINITY_ORDINAL = 0x007fffffu;

// Every NaN has the highest ordinal, and both zeros have the same. The lowest is that of -inf.
KM_DEVICE u32 ordinal_of(float value) {
    const u32 bits = float_bits(add_rn(value, 0.0f));
    return value != value ? NAN_ORDINAL : bits ^ (u32(int(bits) >> 31) | 0x80000000u);
}

KM_DEVICE float value_of(u32 ordinal) {
    return bits_float(ordinal ^ (u32(int(~ordinal) >> 31) | 0x80000000u));
}

// No two elements of a row have the same key. A key with ordinal 0 is below them all.
KM_DEVICE u64 key_of(u32 ordinal, u32 column) {
    return u64(ordinal) << 32 | ~column;
}

KM_DEVICE u32 key_ordinal(u64 key) {
    return u32(key >> 32);
}

KM_DEVICE u32 key_column(u64 key) {
    return ~u32(key);
}

KM_DEVICE u64 warp_max_key(u64 key) {
    const u32 ordinal = warp_max(key_ordinal(key));
    return u64(ordinal) << 32 | warp_max(key_ordinal(key) == ordinal ? u32(key) : 0);
}

// The highest ordinal whose value fails a test that every higher value passes, NaN included. If none fails,
// it is the one below that of -inf. A whole warp calls this, and finds five bits in each round.
template <typename Test> KM_DEVICE u32 highest_failing_ordinal(Test passes) {
    u32 found = 0;
#pragma unroll 1
    for (int shift = 30; shift >= 0; shift -= 5) {
        const u32 trial = found | lane_index() % 32 << shift;
        found = warp_max(trial < MINUS_INFINITY_ORDINAL || !passes(value_of(trial)) ? trial : found);
    }
    return found;
}
