// Widens an FP8 cache's codes to the query's dtype.
#pragma once

#include "attention/hopper/layout.cuh"
#include "primitives/fp8.cuh"

// The first two codes of a word go to `low`, and the last two to `high`.
KM_DEVICE void widen_codes(u32 codes, u32 &low, u32 &high) {
    u16 pairs[2]; // taken apart like this, the halves cost no instruction
    asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(codes));
    low = widen_fp8_pair<CACHE_DTYPE, IN_DTYPE>(pairs[0]);
    high = widen_fp8_pair<CACHE_DTYPE, IN_DTYPE>(pairs[1]);
}
