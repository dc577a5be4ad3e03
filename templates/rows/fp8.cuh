// Rounding to the four FP8 formats.
#pragma once

template <int TYPE> struct Fp8 {
    static constexpr bool FNUZ = TYPE == E4M3FNUZ || TYPE == E5M2FNUZ; // no negative zero: that code is NaN
    static constexpr u32 MANTISSA_BITS = TYPE == E4M3 || TYPE == E4M3FNUZ ? 3 : 2;
    static constexpr u32 BIAS = (MANTISSA_BITS == 3 ? 7 : 15) + FNUZ;
    static constexpr float LARGEST = TYPE == E4M3 ? 448.0f : TYPE == E4M3FNUZ ? 240.0f : 57344.0f;
};

KM_DEVICE float magnitude_of(float value) {
    return bits_float(float_bits(value) & 0x7fffffffu);
}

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
