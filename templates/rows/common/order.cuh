// The order of a stable descending sort, as unsigned integers of which the larger comes first.
//
// A value's *ordinal* is its bits, rearranged as a radix sort does. A *key* joins an ordinal with a column,
// so that equal values order by lowest column.
#pragma once

#include "rows/common/warp.cuh"

constexpr u32 NAN_ORDINAL = ~0u;

// Every NaN has the highest ordinal, and both zeros have the same. The lowest, of -inf, is 0x007fffff.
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
