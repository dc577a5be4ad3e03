// The main loop for FP8. wgmma's accumulator is much shorter than FP32, so each partial sum starts from zero
// and is then added into FP32, with its block scales if there are any.
#pragma once

#include "gemm/hopper/main_loop/consumer.cuh"

// One thread's block scales for one K block and one wgmma.
struct BlockScales {
    static constexpr int OF_Q = Q::IS_B ? BRANCHES * RUNS_PER_BRANCH : TILE_Q / 4;
    float of_p[2], of_q[OF_Q];

    KM_METHOD void read(Stage stage, int k_block, int mma, Place place) {
        const float *a = stage.a_scales(k_block), *b = stage.b_scales(k_block);
        constexpr bool HALVES_AGREE = P::IS_B && BRANCHES == 1 && SCALE_RUN >= 16;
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
        Instruction::multiply_into_new(partial, p, q);
    else
        Instruction::multiply(partial, p, q, false);
}

static_assert(BLOCK_K == KM_FP8_BLOCK && K_BLOCKS % PARTIALS == 0 && !DEFERRED_SUBTILES);

// The loop for the first SETS of a consumer's MMAS sets of rows.
//
// A partial sum is one K block. A narrow tile has the registers for several at once, and so waits out wgmma's
// latency less often. A round is that many of them, for one set of rows.
template <int SETS> struct Rounds {
    static constexpr int COUNT = K_BLOCKS / PARTIALS * SETS, LAST = COUNT - 1;

    // One thread's block scales for a whole stage.
    struct Scales {
        BlockScales of[COUNT][PARTIALS];
    };

    const Place place;
    float partials[PARTIALS][SUMS];

    KM_METHOD explicit Rounds(Place where) : place(where) {}

    KM_METHOD Scales wait_and_read_scales(Stage stage) const {
        stage.wait_until_full();
        Scales scales = {};
        if constexpr (BLOCK_SCALED) {
#pragma unroll
            for (int round = 0; round < COUNT; round++)
#pragma unroll
                for (int j = 0; j < PARTIALS; j++)
                    scales.of[round][j].read(stage, round / SETS * PARTIALS + j, round % SETS, place);
        }
        return scales;
    }

    KM_METHOD void start(const Descriptors &operands, int round) {
        const int first = round / SETS * PARTIALS * 4, mma = round % SETS;
        wgmma_begin();
#pragma unroll
        for (int j = 0; j < PARTIALS; j++)
            start_partial(partials[j], operands.p(mma, first + 4 * j), operands.q(first + 4 * j));
#pragma unroll
        for (int i = 1; i < 4; i++)
#pragma unroll
            for (int j = 0; j < PARTIALS; j++)
                Instruction::multiply(partials[j], operands.p(mma, first + 4 * j + i),
                                      operands.q(first + 4 * j + i), true);
        wgmma_commit();
    }

    KM_METHOD void finish(Stage stage, int round, const Scales &scales, Sums &sums) {
        wgmma_wait<0>();
        pin(partials);
        if (round == LAST)
            release(stage, place);
        const int mma = round % SETS;
#pragma unroll
        for (int j = 0; j < PARTIALS; j++)
#pragma unroll
            for (int i = 0; i < SUMS; i++)
                sums[mma][i] = add_partial(sums[mma][i], partials[j][i],
                                           BLOCK_SCALED ? scales.of[round][j].of(i) : 1.0f);
        pin(sums[mma]); // before the next round, which needs the registers
    }

    // Leaves the stage's last round running.
    KM_METHOD void start_stage(const km_gemm_params &p, Stage stage, const Scales &scales, Sums &sums) {
        const Descriptors operands(p, stage, place);
#pragma unroll
        for (int round = 0; round < COUNT; round++) {
            start(operands, round);
            if (round < LAST)
                finish(stage, round, scales, sums);
        }
    }

    // A consumer gives the tensor cores no work from the end of one round to the start of its next. So it
    // waits for a stage and reads its scales while the previous stage's last round is still running, which
    // leaves only the additions in that gap.
    KM_METHOD void run(const km_gemm_params &p, Stage &stage, Sums &sums) {
        Scales scales = wait_and_read_scales(stage);
        start_stage(p, stage, scales, sums);
#pragma unroll 2
        for (int step = 1; step < stages_of_k(p); step++) {
            const Stage previous = stage;
            stage.advance(p);
            const Scales next = wait_and_read_scales(stage);
            finish(previous, LAST, scales, sums);
            scales = next;
            start_stage(p, stage, scales, sums);
        }
        finish(stage, LAST, scales, sums);
        stage.advance(p);
    }
};

// The additions leave a consumer no idle time, so this never calls its OnStep.
template <typename OnStep>
KM_DEVICE void multiply(const km_gemm_params &p, const Tile &tile, Place place, Stage &stage, Sums &sums,
                        OnStep) {
    clear(sums);
    if (stages_of_k(p) == 0)
        return;
    if (MMAS > 1 && is_idle(p, tile, place, 1))
        Rounds<1>(place).run(p, stage, sums);
    else
        Rounds<MMAS>(place).run(p, stage, sums);
}
