// The main loop for BF16 and FP16. wgmma adds straight into the sums, and each stage's instructions are
// queued while the previous stage's still run.
#pragma once

#include "gemm/hopper/main_loop/consumer.cuh"

#if FLEXIBLE

constexpr int COMMITS_PER_STAGE = MMAS;

KM_DEVICE void multiply_stage(const Descriptors &operands, int rows, Sums &sums) {
#pragma unroll
    for (int mma = 0; mma < MMAS; mma++) {
        u64 ps[4], qs[4];
#pragma unroll
        for (int step = 0; step < 4; step++) {
            ps[step] = operands.p(mma, step);
            qs[step] = operands.q(step);
        }
        wgmma_k_block(sums[mma], ps, qs, rows);
    }
}

#else

constexpr int COMMITS_PER_STAGE = 1;

KM_DEVICE void multiply_stage(const Descriptors &operands, int, Sums &sums) {
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4 * K_BLOCKS; step++)
#pragma unroll
        for (int mma = 0; mma < MMAS; mma++)
            wgmma(sums[mma], operands.p(mma, step), operands.q(step), true);
    wgmma_commit();
}

#endif

// Calls meanwhile(step) at each step, while the tensor cores have work queued.
template <typename Meanwhile>
KM_DEVICE void multiply(const km_gemm_params &p, const Tile &tile, Place place, Stage &stage, Sums &sums,
                        Meanwhile meanwhile) {
    clear(sums);
    pin(sums);
    Stage previous;
#pragma unroll 1
    for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
        const Descriptors operands(p, stage, place);
        stage.wait_until_full();
        multiply_stage(operands, live_rows(p, tile), sums);
        wgmma_wait<COMMITS_PER_STAGE>();
        if (step > 0)
            release(previous, place);
        previous = stage;
        meanwhile(step);
    }
    wgmma_wait<0>();
    pin(sums);
    if (size_k(p) > 0)
        release(previous, place);
}
