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
// latency less often. A round is that many of them, for one set of the consumer's rows.
constexpr int ROUNDS = K_BLOCKS / PARTIALS * MMAS;
static_assert(BLOCK_K == KM_FP8_BLOCK && K_BLOCKS % PARTIALS == 0 && !HELD_SUBTILES);

using Partials = float[PARTIALS][SUMS];

// One thread's block scales for a whole stage.
struct StageScales {
    BlockScales of[ROUNDS][PARTIALS];
};

KM_DEVICE StageScales wait_and_read_scales(Stage stage, Place place) {
    stage.wait_until_full();
    StageScales scales = {};
    if constexpr (BLOCK_SCALED) {
#pragma unroll
        for (int round = 0; round < ROUNDS; round++)
#pragma unroll
            for (int j = 0; j < PARTIALS; j++)
                scales.of[round][j].read(stage, round / MMAS * PARTIALS + j, round % MMAS, place);
    }
    return scales;
}

KM_DEVICE void start_round(const Descriptors &operands, int round, Partials &partials) {
    const int first = round / MMAS * PARTIALS * 4, mma = round % MMAS;
    wgmma_begin();
#pragma unroll
    for (int j = 0; j < PARTIALS; j++)
        start_partial(partials[j], operands.p(mma, first + 4 * j), operands.q(first + 4 * j));
#pragma unroll
    for (int i = 1; i < 4; i++)
#pragma unroll
        for (int j = 0; j < PARTIALS; j++)
            wgmma(partials[j], operands.p(mma, first + 4 * j + i), operands.q(first + 4 * j + i), true);
    wgmma_commit();
}

KM_DEVICE void finish_round(Stage stage, int round, Place place, const StageScales &scales,
                            Partials &partials, Sums &sums) {
    wgmma_wait<0>();
    pin(partials);
    if (round == ROUNDS - 1)
        release(stage, place);
    const int mma = round % MMAS;
#pragma unroll
    for (int j = 0; j < PARTIALS; j++)
#pragma unroll
        for (int i = 0; i < SUMS; i++)
            sums[mma][i] =
                add_partial(sums[mma][i], partials[j][i], BLOCK_SCALED ? scales.of[round][j].of(i) : 1.0f);
    pin(sums[mma]); // before the next round, which needs the registers
}

// A consumer keeps the tensor cores idle from the end of one round to the start of its next. So it waits for
// a stage and reads its scales while the previous stage's last round is still running, which leaves only the
// additions in that gap. There is no idle time, so this never calls the last argument.
template <typename Meanwhile>
KM_DEVICE void multiply(const km_gemm_params &p, const Tile &, Place place, Stage &stage, Sums &sums,
                        Meanwhile) {
    clear(sums);
    if (stages_of_k(p) == 0)
        return;
    Partials partials;
    StageScales scales = wait_and_read_scales(stage, place);
    const auto up_to_last_round = [&] {
        const Descriptors operands(p, stage, place);
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            start_round(operands, round, partials);
            if (round < ROUNDS - 1)
                finish_round(stage, round, place, scales, partials, sums);
        }
    };
    up_to_last_round();
#pragma unroll 2
    for (int step = 1; step < stages_of_k(p); step++) {
        const Stage previous = stage;
        stage.advance(p);
        const StageScales next = wait_and_read_scales(stage, place);
        finish_round(previous, ROUNDS - 1, place, scales, partials, sums);
        scales = next;
        up_to_last_round();
    }
    finish_round(stage, ROUNDS - 1, place, scales, partials, sums);
    stage.advance(p);
}
