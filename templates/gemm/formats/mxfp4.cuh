// MXFP4: a weight is e2m1(code) * 2^(scale - 127), rounded once, and a scale of 255 is NaN.
//
// A group holds eight scales, each as the exponent field of the BF16 that is twice as large, so that none is
// subnormal. 254 has no such BF16, and is packed as 253 with its codes doubled. 255 is read as infinity, and
// its codes are packed as zeros, which makes NaN.
#pragma once

#include "gemm/formats/e2m1.cuh"

struct Codes {
    static constexpr int INTERLEAVED = 1;
    using GivenScale = u8;
    struct Scale {
        u32 factors; // a BF16, twice
    };

    KM_DEVICE Scale read_scale(const u8 *group, u32 row, int) {
        return {group[row] * 0x00800080u};
    }

    KM_DEVICE u32 expand(u32 word, int pair, Scale scale) {
        const u32 exact = scale_e2m1_pair<125>(tiny_e2m1_pair(word, pair), scale.factors);
        return B_DTYPE == BF16 ? exact
                               : narrow_pair<F16>(bits_float(exact << 16), bits_float(exact & 0xffff0000));
    }

    // Twice 4 or 6 has no code, but 6 then overflows as they do.
    KM_DEVICE u32 doubled(u32 code) {
        return (code & 8) | (0x77765420 >> 4 * (code & 7) & 7);
    }

    KM_DEVICE u32 pack_pair(u32 byte, int pair, GivenScale scale) {
        if (scale == 254)
            byte = doubled(byte & 15) | doubled(byte >> 4) << 4;
        return scale == 255 ? 0 : pack_e2m1_pair(byte, pair);
    }

    KM_DEVICE void write_scale(u8 *group, u32 row, int, GivenScale scale, u8) {
        group[row] = scale < 254 ? scale + 1 : scale;
    }
};
