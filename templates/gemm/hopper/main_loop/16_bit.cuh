// The main loop for BF16 and FP16. wgmma adds straight into the sums, and each stage's instructions are
// queued while the previous stage's still run.
#pragma once

#include "gemm/hopper/main_loop/consumer.cuh"

#if FLEXIBLE

constexpr int COMMITS_PER_STAGE = 2 * MMAS;

KM_DEVICE void multiply_stage(const Descriptors &operands, int rows, Sums &sums) {
    const u32 p_step = P::at(operands.params, 0, 1), q_step = Q::at(operands.params, 0, 1);
#pragma unroll
    for (int mma = 0; mma < MMAS; mma++)
        Instruction::multiply_k_block<!P::K_MAJOR, !Q::K_MAJOR>(sums[mma], operands.p(mma, 0), operands.q(0),
                                                                p_step, q_step, rows);
}

#else

constexpr int COMMITS_PER_STAGE = 1;

template <bool P_TRANSPOSED, bool Q_TRANSPOSED>
KM_DEVICE void multiply_stage_as(const Descriptors &operands, Sums &sums) {
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4 * K_BLOCKS; step++)
#pragma unroll
        for (int mma = 0; mma < MMAS; mma++)
            Instruction::multiply<P_TRANSPOSED, Q_TRANSPOSED>(sums[mma], operands.p<P_TRANSPOSED>(mma, step),
                                                              operands.q<Q_TRANSPOSED>(step), true);
    wgmma_commit();
}

// wgmma has its operands' layouts compiled in. Only in the unaligned kernel does more than one branch remain.
KM_DEVICE void multiply_stage(const Descriptors &operands, int, Sums &sums) {
    const bool p_transposed = P::is_transposed(operands.params);
    const bool q_transposed = Q::is_transposed(operands.params);
    if (p_transposed && q_transposed)
        multiply_stage_as<true, true>(operands, sums);
    else if (p_transposed)
        multiply_stage_as<true, false>(operands, sums);
    else if (q_transposed)
        multiply_stage_as<false, true>(operands, sums);
    else
        multiply_stage_as<false, false>(operands, sums);
}

#endif

// Calls on_step(step) after queuing each stage, while the tensor cores have work queued.
template <typename OnStep>
KM_DEVICE void multiply(const km_gemm_params &p, const Tile &tile, Place place, Stage &stage, Sums &sums,
                        OnStep on_step) {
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
        on_step(step);
    }
    wgmma_wait<0>();
    pin(sums);
    if (size_k(p) > 0)
        release(previous, place);
}
