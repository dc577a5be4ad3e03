// NVFP4: a weight is e2m1(code) * e4m3(scale), which is exact. Its global scale is b's outer scale, and so
// multiplies the finished sum.
//
// A group holds eight scales in a form that one instruction decodes: bits 11 to 4 of the BF16 that is 2^112
// times the scale's magnitude. A scale's sign, and a scale of zero, are packed into its codes.
//
// No finite weight is subnormal or overflows in F16, so there it is the BF16 that is 2^112 times smaller,
// shifted left by 3. A scale that is NaN has its codes packed as ones, for which that gives NaN too.
#pragma once

#include "gemm/formats/e2m1.cuh"

struct Codes {
    static constexpr int INTERLEAVED = 1;
    using GivenScale = u8;
    struct Scale {
        u32 factors; // a BF16, twice
    };

    KM_DEVICE Scale read_scale(const u8 *group, u32 row, int) {
        constexpr u32 LOWER = B_DTYPE == BF16 ? 0 : 112 - 14; // the exponent
        return {group[row] * 0x00100010u + (0x70007000u - LOWER * 0x00800080)};
    }

    KM_DEVICE u32 expand(u32 word, int pair, Scale scale) {
        const u32 tiny = tiny_e2m1_pair(word, pair);
        if constexpr (B_DTYPE == BF16)
            return scale_e2m1_pair<126 - 112>(tiny, scale.factors);
        return select_bits(0x7ff87ff8, mul_pair<BF16>(tiny, scale.factors) << 3, tiny); // which has the signs
    }

    KM_DEVICE u32 pack_pair(u32 byte, int pair, GivenScale scale) {
        if ((scale & 0x7f) == 0x7f)
            return pack_e2m1_pair(0x22, pair);
        return pack_e2m1_pair((scale & 0x7f ? byte : byte & 0x88) ^ (scale & 0x80 ? 0x88 : 0), pair);
    }

    KM_DEVICE void write_scale(u8 *group, u32 row, int, GivenScale scale, u8) {
        // In E4M3's place in a float, its bits are worth 2^-120 of the scale, even where they are subnormal.
        const u32 magnitude = scale & 0x7f;
        const float value = mul_rn(bits_float(magnitude << 20), 0x1p120f);
        group[row] = magnitude == 0x7f ? 0xff : u8(float_bits(mul_rn(value, 0x1p112f)) >> 20);
    }
};
