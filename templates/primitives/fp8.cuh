// Widening FP8, for every vendor and architecture.
#pragma once

// The value of a code, exactly.
template <int DTYPE> KM_DEVICE float fp8_value(u32 code) {
    constexpr bool IS_FNUZ = DTYPE == E4M3FNUZ || DTYPE == E5M2FNUZ;
    constexpr int MANTISSA = DTYPE == E4M3 || DTYPE == E4M3FNUZ ? 3 : 2;
    constexpr int BIAS = (MANTISSA == 3 ? 7 : 15) + IS_FNUZ;
    const u32 magnitude = code & 0x7f, placed = (code & 0x80) << 24 | magnitude << (23 - MANTISSA);
    const float finite = mul_rn(bits_float(placed), bits_float((254 - BIAS) << 23));
    const bool special = IS_FNUZ ? code == 0x80 : magnitude >= (DTYPE == E4M3 ? 0x7f : 0x7c);
    return special ? bits_float(placed | (IS_FNUZ ? 0x7fc00000 : 0x7f800000)) : finite;
}

// Two codes as two F16 or BF16, exactly.
template <int DTYPE, int WIDE_DTYPE> KM_DEVICE u32 widen_fp8_pair(u16 codes) {
#if defined(__CUDA_ARCH__) && KM_ARCH >= 89
    if constexpr (DTYPE == E4M3 || DTYPE == E5M2) {
        u32 halves;
        if constexpr (DTYPE == E4M3)
            asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(codes)));
        else
            asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(u16(codes)));
        return WIDE_DTYPE == F16
                   ? halves
                   : narrow_pair<WIDE_DTYPE>(widen<F16>(u16(halves)), widen<F16>(u16(halves >> 16)));
    }
#endif
    return narrow_pair<WIDE_DTYPE>(fp8_value<DTYPE>(codes & 0xff), fp8_value<DTYPE>(codes >> 8));
}
