// The order of a stable descending sort, as unsigned integers: a larger one comes first.
#pragma once

constexpr u32 NAN_GRADE = ~0u;

// Every NaN has the highest grade, and both zeros have the same. The lowest, of -inf, is 0x007fffff.
KM_DEVICE u32 grade_of(float value) {
    const u32 bits = float_bits(add_rn(value, 0.0f));
    return value != value ? NAN_GRADE : bits ^ (u32(int(bits) >> 31) | 0x80000000u);
}

KM_DEVICE float value_of(u32 grade) {
    return bits_float(grade ^ (u32(int(~grade) >> 31) | 0x80000000u));
}

// No two elements of a row have the same key. A key with grade 0 is below them all.
KM_DEVICE u64 key_of(u32 grade, u32 column) {
    return u64(grade) << 32 | ~column;
}

KM_DEVICE u32 key_grade(u64 key) {
    return u32(key >> 32);
}

KM_DEVICE u32 key_column(u64 key) {
    return ~u32(key);
}

template <typename T> KM_DEVICE T larger(T a, T b) {
    return a > b ? a : b;
}

template <typename T> KM_DEVICE T smaller(T a, T b) {
    return a < b ? a : b;
}

KM_DEVICE u64 warp_max_key(u64 key) {
    const u32 grade = warp_max(key_grade(key));
    return u64(grade) << 32 | warp_max(key_grade(key) == grade ? u32(key) : 0);
}
