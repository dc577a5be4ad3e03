// E2M1, the codes of both FP4 formats: a sign, and three bits that pick 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
//
// With its sign in bit 15 and its other bits in 8 to 6, a code is a BF16 that is 2^126 times too small. A
// word holds its four pairs where the fewest shifts bring them there.
#pragma once

KM_DEVICE u32 rotate_left(u32 word, int bits) {
    return word << bits | word >> (32 - bits);
}

// Two BF16, each 2^-126 times its code's value.
KM_DEVICE u32 tiny_e2m1_pair(u32 word, int pair) {
    if (pair == 3)
        return and_or(word >> 4, 0x00400040, word << 4 & 0x81808180);
    return (pair == 0 ? word : pair == 1 ? word << 6 : rotate_left(word, 26)) & 0x81c081c0;
}

// The reverse, for a byte whose low nibble is the first code.
KM_DEVICE u32 pack_e2m1_pair(u32 byte, int pair) {
    const u32 codes = (byte & 15) | byte >> 4 << 16;
    const u32 tiny = (codes << 12 | codes << 6) & 0x81c081c0;
    if (pair == 3)
        return (tiny & 0x00400040) << 4 | (tiny & 0x81808180) >> 4;
    return pair == 0 ? tiny : pair == 1 ? tiny >> 6 : rotate_left(tiny, 6);
}

// Two BF16 times 2^EXPONENT and then times `factors`. Both products must be exact or overflow.
template <int EXPONENT> KM_DEVICE u32 scale_e2m1_pair(u32 tiny, u32 factors) {
    return mul_pair<BF16>(mul_pair<BF16>(tiny, (127 + EXPONENT) * 0x00800080), factors);
}
