// The sampler's random numbers: Philox4x64-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2,
// 3".
#pragma once

// The first 64 bits that numpy.random.Philox(key=seed, counter=position) gives. NumPy steps its 256-bit
// counter before it uses it.
KM_CALLED u64 random_bits(u64 seed, u64 position) {
    constexpr u64 MULTIPLIERS[] = {0xd2e7470ee14c6c93, 0xca5a826395121157};
    constexpr u64 KEY_STEPS[] = {0x9e3779b97f4a7c15, 0xbb67ae8584caa73b};
    u64 x[4] = {position + 1, position + 1 == 0, 0, 0};
#pragma unroll 5
    for (u64 round = 0; round < 10; round++) {
        const u64 first = x[0], third = x[2];
        x[0] = multiply_high(MULTIPLIERS[1], third) ^ x[1] ^ (seed + round * KEY_STEPS[0]);
        x[1] = MULTIPLIERS[1] * third;
        x[2] = multiply_high(MULTIPLIERS[0], first) ^ x[3] ^ round * KEY_STEPS[1];
        x[3] = MULTIPLIERS[0] * first;
    }
    return x[0];
}
