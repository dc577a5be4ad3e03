// INT4: a weight is (code - zero) * scale, rounded once. The zero point is 8 unless the weight has its own.
//
// A group holds eight scales in B_DTYPE, and then any zero points, a byte each. Two groups of 32 are
// interleaved, so that one load gets a row's scales for both, and another its zero points.
#pragma once

struct Codes {
    static constexpr bool HAS_ZEROS = B_FORMAT == KM_FORMAT_INT4_ZEROS;
    // Twice 128 in BF16, or 1024 in F16: a number whose last bit is worth 1, so that its low bits can take a
    // code.
    static constexpr u32 OFFSETS = B_DTYPE == BF16 ? 0x43004300 : 0x64006400;

    static constexpr int INTERLEAVED = B_GROUP == 32 ? 2 : 1;

    using GivenScale = u16;
    struct Scale {
        u32 factors, minus_zeros; // each twice, the second with the offset
    };

    KM_DEVICE Scale read_scale(const u8 *groups, u32 row, int which) {
        constexpr u32 MINUS = OFFSETS | 0x80008000;
        if constexpr (INTERLEAVED == 1)
            return {twice(reinterpret_cast<const u16 *>(groups)[row]),
                    (HAS_ZEROS ? groups[16 + row] : 8) * 0x00010001u + MINUS};
        const u32 factors = half_twice(reinterpret_cast<const u32 *>(groups)[row], which);
        if constexpr (!HAS_ZEROS)
            return {factors, 0x00080008 + MINUS};
        const u16 zeros = reinterpret_cast<const u16 *>(groups)[16 + row];
        return {factors, half_twice(pair_of_bytes(zeros, MINUS >> 24), which)};
    }

    // The difference is exact.
    KM_DEVICE u32 expand(u32 word, int pair, Scale scale) {
        const u32 codes = and_or(word >> 4 * pair, 0x000f000f, OFFSETS);
        return mul_pair<B_DTYPE>(add_pair<B_DTYPE>(codes, scale.minus_zeros), scale.factors);
    }

    KM_DEVICE u32 pack_pair(u32 byte, int pair, GivenScale) {
        return ((byte & 15) | byte >> 4 << 16) << 4 * pair;
    }

    KM_DEVICE void write_scale(u8 *groups, u32 row, int which, GivenScale scale, u8 zero) {
        reinterpret_cast<u16 *>(groups)[row * INTERLEAVED + which] = scale;
        if constexpr (HAS_ZEROS)
            groups[(16 + row) * INTERLEAVED + which] = zero & 15;
    }
};
