// The quantiser's formulas, for every kernel that writes FP8:
//     scale = fp8_scale(largest magnitude)    code = fp8_code(value / scale)
// The division is IEEE's. For 16-bit values Divider gives the same codes sooner.
#pragma once

#include "rows/shared/warp.cuh"

template <int TYPE> struct Fp8 {
    static constexpr bool FNUZ = TYPE == E4M3FNUZ || TYPE == E5M2FNUZ; // no negative zero: that code is NaN
    static constexpr u32 MANTISSA_BITS = TYPE == E4M3 || TYPE == E4M3FNUZ ? 3 : 2;
    static constexpr u32 BIAS = (MANTISSA_BITS == 3 ? 7 : 15) + FNUZ;
    static constexpr float LARGEST = TYPE == E4M3 ? 448.0f : TYPE == E4M3FNUZ ? 240.0f : 57344.0f;
};

// The nearest finite value, ties to even.
template <int TYPE> KM_DEVICE u32 fp8_code(float value) {
    using Format = Fp8<TYPE>;
    constexpr u32 LEAST_EXPONENT = 128 - Format::BIAS; // of a normal value, as FP32 stores it
    if (value != value)
        return Format::FNUZ ? 0x80 : 0x7f;
    const float size = magnitude_of(value) < Format::LARGEST ? magnitude_of(value) : Format::LARGEST;
    const u32 own_exponent = float_bits(size) >> 23;
    const u32 exponent = own_exponent > LEAST_EXPONENT ? own_exponent : LEAST_EXPONENT;
    // Adding a power of two whose last place is worth one FP8 step rounds, and leaves the count of steps.
    const u32 power = (exponent + 23 - Format::MANTISSA_BITS) << 23;
    const u32 steps = float_bits(add_rn(size, bits_float(power))) - power;
    const u32 code = steps + ((exponent - LEAST_EXPONENT) << Format::MANTISSA_BITS);
    return Format::FNUZ && code == 0 ? 0 : code | (float_bits(value) >> 24 & 0x80);
}

template <int TYPE> KM_DEVICE u32 fp8_pair(float low, float high) {
#ifdef KM_HAS_NARROW_FP8_PAIR
    if constexpr (!Fp8<TYPE>::FNUZ)
        return narrow_fp8_pair<TYPE>(low, high);
    else
#endif
        return fp8_code<TYPE>(low) | fp8_code<TYPE>(high) << 8;
}

// The scale that maps `peak` to the format's largest value, and is at least 2^-126. With `ue8m0`, it is
// rounded up to a power of two.
template <int TYPE> KM_DEVICE float fp8_scale(float peak, bool ue8m0) {
    const float scale = max_nan(div_rn(peak, Fp8<TYPE>::LARGEST), 0x1p-126f);
    return ue8m0 && scale == scale ? bits_float((float_bits(scale) + 0x7fffffu) & 0x7f800000u) : scale;
}

// Divides by a scale in four operations and no branch. One correction of the product with the reciprocal
// gives the FP8 code of the correctly rounded quotient, for every 16-bit value and every scale that
// fp8_scale gives for it.
struct Divider {
    float boost; // keeps the remainder clear of underflow
    float divisor;
    float reciprocal;

    KM_METHOD explicit Divider(float scale)
        : boost(scale < 0x1p-60f ? 0x1p64f : 1.0f), divisor(mul_rn(scale, boost)),
          reciprocal(div_rn(1.0f, divisor)) {
        if (reciprocal == 0.0f) // finite values over infinity are zero
            divisor = 0.0f;
    }

    KM_METHOD float operator()(float value) const {
        const float dividend = mul_rn(value, boost);
        const float estimate = mul_rn(dividend, reciprocal);
        return fma_rn(fma_rn(divisor, estimate, -dividend), -reciprocal, estimate);
    }
};
