// MXFP4: a weight is e2m1(code) * 2^(scale - 127), rounded once, and a scale of 255 is NaN.
//
// A group holds eight scales as they were given. One of 255 is read as infinity, and its codes are packed as
// zeros, which makes NaN.
#pragma once

#include "gemm/formats/e2m1.cuh"

struct Codes {
    using GivenScale = u8;
    struct Scale {
        u32 factors; // a BF16, twice
    };

    KM_DEVICE Scale read_scale(const u8 *group, u32 row) {
        constexpr u32 SMALLEST = 0x00400040; // 2^-127 is subnormal
        const u32 powers = group[row] * 0x00800080;
        return {powers > SMALLEST ? powers : SMALLEST};
    }

    KM_DEVICE u32 expand(u32 word, int pair, Scale scale) {
        return scale_e2m1_pair<126>(tiny_e2m1_pair(word, pair), scale.factors);
    }

    KM_DEVICE u32 pack_pair(u32 byte, int pair, GivenScale scale) {
        return scale == 255 ? 0 : pack_e2m1_pair(byte, pair);
    }

    KM_DEVICE void write_scale(u8 *group, u32 row, GivenScale scale, u8) {
        group[row] = scale;
    }
};
