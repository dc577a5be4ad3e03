// The consumers' loops for a short tile. A decode has too few rows for wgmma's 64, so these use mma.sync.
//
// One consumer scores a block while the other sums the block before. Both take their operands through
// registers, where an FP8 cache is widened without another trip through shared memory.
#pragma once

#include "attention/hopper/short/scorer.cuh"
#include "attention/hopper/short/summer.cuh"

static_assert(CONSUMERS == 2);

KM_DEVICE void consume(const km_attention_params &p, int warp) {
    if (warp < 4) {
        Summer summer(p, warp);
        for_each_pass([&](u32) { summer.run_pass(); });
    } else {
        Scorer scorer(p, warp - 4);
        for_each_pass([&](u32) { scorer.run_pass(); });
    }
}
