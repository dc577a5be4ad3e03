// The main loop for FP8. wgmma's accumulator is much shorter than FP32, so each partial sum starts from zero
// and is then added into FP32, with its block scales if there are any.
#pragma once

#include "gemm/hopper/main_loop/consumer.cuh"

// One thread's block scales for one K block and one wgmma.
struct BlockScales {
    static constexpr int OF_Q = Q::IS_B ? PARTS * RUNS_PER_PART : TILE_Q / 4;
    float of_p[2], of_q[OF_Q];

    KM_METHOD void read(Stage stage, int k_block, int mma, Place place) {
        const float *a = stage.a_scales(k_block), *b = stage.b_scales(k_block);
        constexpr bool HALVES_AGREE = P::IS_B && PARTS == 1 && SCALE_RUN >= 16;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int own = place.p_row(mma, half);
            const int row = TILE_P < CONSUMERS * MMAS * 64 ? min(own, TILE_P - 1) : own;
            of_p[half] = HALVES_AGREE && half ? of_p[0] : P::IS_B ? b[b_scale_index(row)] : a[row];
        }
#pragma unroll
        for (int i = 0; i < OF_Q; i++)
            of_q[i] = Q::IS_B ? b[i] : a[place.q_row() + i / 2 * 8 + i % 2];
    }

    // The scale of the thread's item-th sum.
    KM_METHOD float of(int item) const {
        const int octet = item / 4;
        return combine_scales(of_p[item / 2 % 2],
                              of_q[Q::IS_B ? b_scale_index(octet * 8) : octet * 2 + item % 2]);
    }
};

// With a single stage, all sums are the constant 0. ptxas 13.0 then takes two results that pass through one
// variable for the same value, and drops an instruction. Elsewhere new variables would only cause spills.
KM_DEVICE void start_partial(float (&partial)[SUMS], u64 p, u64 q) {
    if constexpr (SHAPE_K > 0 && SHAPE_K <= TILE_K)
        wgmma_into_new(partial, p, q);
    else
        wgmma(partial, p, q, false);
}

// A partial sum is one K block. A narrow tile has the registers for several at once, and so waits out wgmma's
// latency less often. The additions leave a consumer no idle time, so this never calls the last argument.
template <typename Meanwhile>
KM_DEVICE void multiply(const km_gemm_params &p, const Tile &tile, Place place, Stage &stage, Sums &sums,
                        Meanwhile) {
    static_assert(BLOCK_K == KM_FP8_BLOCK && K_BLOCKS % PARTIALS == 0 && !HELD_SUBTILES);
    constexpr int ROUNDS = K_BLOCKS / PARTIALS * MMAS;
    clear(sums);
    float partials[PARTIALS][SUMS];
#pragma unroll 1
    for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
        const Descriptors operands(p, stage, place);
        stage.wait_until_full();
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const int first = round / MMAS * PARTIALS, mma = round % MMAS;
            if (mma > 0 && is_idle(p, tile, place, mma)) {
                if (round == ROUNDS - 1)
                    release(stage, place);
                continue;
            }
            BlockScales scales[PARTIALS];
            wgmma_begin();
#pragma unroll
            for (int j = 0; j < PARTIALS; j++)
                start_partial(partials[j], operands.p(mma, 4 * (first + j)), operands.q(4 * (first + j)));
#pragma unroll
            for (int i = 1; i < 4; i++)
#pragma unroll
                for (int j = 0; j < PARTIALS; j++)
                    wgmma(partials[j], operands.p(mma, 4 * (first + j) + i), operands.q(4 * (first + j) + i),
                          true);
            wgmma_commit();
            if constexpr (BLOCK_SCALED) {
#pragma unroll
                for (int j = 0; j < PARTIALS; j++)
                    scales[j].read(stage, first + j, mma, place);
            }

            wgmma_wait<0>();
            pin(partials);
            if (round == ROUNDS - 1)
                release(stage, place);
#pragma unroll
            for (int j = 0; j < PARTIALS; j++)
#pragma unroll
                for (int i = 0; i < SUMS; i++)
                    sums[mma][i] =
                        add_partial(sums[mma][i], partials[j][i], BLOCK_SCALED ? scales[j].of(i) : 1.0f);
            pin(sums[mma]); // before the next round, which needs the registers
        }
    }
}
