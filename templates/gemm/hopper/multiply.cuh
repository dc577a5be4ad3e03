// The walk along K: a warpgroup turns the ring's stages into its rows of one tile's sums.
//
// Of an instruction's results, a thread's item i is at row `row + i / 2 % 2 * 8` of P and at row
// `column + i / 4 * 8 + i % 2` of Q.
#pragma once

#include "gemm/hopper/wgmma.cuh"

using Sums = float[MMAS][SUMS];

// A multiplying thread's place in its tile.
struct Place {
    int group;
    int warp; // within the group
    int lane;

    KM_METHOD int first_row(int mma) const {
        return (group * MMAS + mma) * 64;
    }
    KM_METHOD int row(int mma, int half) const {
        return first_row(mma) + warp * 16 + half * 8 + lane / 4;
    }
    KM_METHOD int column() const {
        return lane % 4 * 2;
    }
};

// A stage's operands, as one warpgroup's instructions name them.
struct Operands {
    const km_gemm_params &params;
    u64 p, q;

    KM_METHOD Operands(const km_gemm_params &of, Stage stage, Place place)
        : params(of), p(wgmma_operand(stage.data(of) + P::OFFSET + 16 * P::at(of, place.first_row(0), 0),
                                      P::CHUNK_BYTES)),
          q(wgmma_operand(stage.data(of) + Q::OFFSET, Q::CHUNK_BYTES)) {}

#if LEAST_Q < TILE_Q
    // Commits a group of all the stage's instructions.
    KM_METHOD void multiply_all(Sums &sums) const {
        u64 ps[4], qs[4];
#pragma unroll
        for (int step = 0; step < 4; step++) {
            ps[step] = moved(p, P::at(params, 0, step));
            qs[step] = moved(q, Q::at(params, 0, step));
        }
        wgmma_piece(sums[0], ps, qs, tile_m(params));
    }
#else
    KM_METHOD void multiply(float (&sums)[SUMS], int mma, int step, bool accumulate) const {
        wgmma(sums, moved(p, P::at(params, mma * 64, step)), moved(q, Q::at(params, 0, step)), accumulate);
    }

    KM_METHOD void multiply_all(Sums &sums) const {
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4 * PIECES; step++)
#pragma unroll
            for (int mma = 0; mma < MMAS; mma++)
                multiply(sums[mma], mma, step, true);
        wgmma_commit();
    }

    // With a single stage, all sums are the constant 0. ptxas 13.0 then takes two results that pass through
    // one variable for the same value, and drops an instruction. Elsewhere new variables would only cause
    // spills.
    KM_METHOD void start(float (&partial)[SUMS], int mma, int step) const {
        if constexpr (SHAPE_K > 0 && SHAPE_K <= TILE_K)
            wgmma_into_new(partial, moved(p, P::at(params, mma * 64, step)),
                           moved(q, Q::at(params, 0, step)));
        else
            multiply(partial, mma, step, false);
    }
#endif

    // The address never carries into the upper word.
    static KM_METHOD u64 moved(u64 operand, u32 units) {
        return operand >> 32 << 32 | (u32(operand) + units);
    }
};

// Tells every block that loads into this stage that one warp has finished with it. Block scales are read lane
// by lane, so each lane then speaks for itself, which is the only order that racecheck can follow.
constexpr int RELEASES_PER_WARP = (BLOCK_SCALED ? 32 : 0) + (CLUSTER > 1 ? CLUSTER : !BLOCK_SCALED);
KM_DEVICE void release(Stage stage, Place place) {
    if (BLOCK_SCALED || (CLUSTER == 1 && place.lane == 0))
        barrier_arrive(stage.empty());
    if (CLUSTER > 1 && place.lane < CLUSTER)
        barrier_arrive_at(stage.empty(), place.lane);
}

KM_DEVICE void clear(Sums &sums) {
#pragma unroll
    for (int i = 0; i < MMAS * SUMS; i++)
        sums[i / SUMS][i % SUMS] = 0.0f;
}

// 16-bit inputs add straight into the sums, with one stage's instructions queued behind the last one's.
template <typename Aside>
KM_DEVICE void multiply_directly(const km_gemm_params &p, Place place, Stage &stage, Sums &sums,
                                 Aside aside) {
    clear(sums);
    pin(sums);
    Stage previous;
#pragma unroll 1
    for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
        const Operands operands(p, stage, place);
        stage.wait_until_full();
        operands.multiply_all(sums);
        wgmma_wait<1>();
        if (step > 0)
            release(previous, place);
        previous = stage;
        aside(step);
    }
    wgmma_wait<0>();
    pin(sums);
    if (size_k(p) > 0)
        release(previous, place);
}

// One thread's block scales for one piece and one instruction.
struct Factors {
    float along_p[2];
    float along_q[SWAP ? TILE_Q / 4 : TILE_Q / SCALE_RUN];

    KM_METHOD void read(const BlockScales &scales, int piece, int mma, Place place) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = TILE_P < COVERED_P ? min(place.row(mma, half), TILE_P - 1) : place.row(mma, half);
            if (SWAP && SCALE_RUN >= 16 && half)
                along_p[1] = along_p[0];
            else
                along_p[half] = SWAP ? scales.b[piece][row / SCALE_RUN] : scales.a[piece][row];
        }
#pragma unroll
        for (int i = 0; i < sizeof along_q / sizeof(float); i++)
            along_q[i] = SWAP ? scales.a[piece][place.column() + i / 2 * 8 + i % 2] : scales.b[piece][i];
    }

    KM_METHOD float of(int item) const {
        const float p = along_p[item / 2 % 2];
        return SWAP ? combine_scales(along_q[item / 4 * 2 + item % 2], p)
                    : combine_scales(p, along_q[item / 4 * 8 / SCALE_RUN]);
    }
};

// FP8's accumulator is short, so each run of STEPS instructions starts from zero and is then added into FP32.
// A narrow tile has the registers for PARTIALS runs at once, and so pays their latency less often.
template <int STEPS>
KM_DEVICE void multiply_in_runs(const km_gemm_params &p, Place place, Stage &stage, Sums &sums) {
    constexpr int RUNS = 4 * PIECES / STEPS, AT_ONCE = PARTIALS < RUNS ? PARTIALS : RUNS;
    constexpr int ROUNDS = RUNS / AT_ONCE * MMAS;
    clear(sums);
    float partials[AT_ONCE][SUMS];
#pragma unroll 1
    for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
        const Operands operands(p, stage, place);
        stage.wait_until_full();
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const int first = round / MMAS * AT_ONCE, mma = round % MMAS;
            Factors factors[AT_ONCE];
            if constexpr (BLOCK_SCALED) {
#pragma unroll
                for (int j = 0; j < AT_ONCE; j++)
                    factors[j].read(stage.scales(), (first + j) * STEPS / 4, mma, place);
            }

            wgmma_begin();
#pragma unroll
            for (int j = 0; j < AT_ONCE; j++)
                operands.start(partials[j], mma, (first + j) * STEPS);
#pragma unroll
            for (int i = 1; i < STEPS; i++)
#pragma unroll
                for (int j = 0; j < AT_ONCE; j++)
                    operands.multiply(partials[j], mma, (first + j) * STEPS + i, true);
            wgmma_commit();

            wgmma_wait<0>();
            pin(partials);
            if (round == ROUNDS - 1)
                release(stage, place);
#pragma unroll
            for (int j = 0; j < AT_ONCE; j++)
#pragma unroll
                for (int i = 0; i < SUMS; i++)
                    sums[mma][i] =
                        add_partial(sums[mma][i], partials[j][i], BLOCK_SCALED ? factors[j].of(i) : 1.0f);
            pin(sums[mma]); // before the next round, which needs the registers
        }
    }
}

// With 16-bit inputs, calls aside(step) at each step, while the tensor cores have work queued.
template <typename Aside>
KM_DEVICE void multiply(const km_gemm_params &p, Place place, Stage &stage, Sums &sums, Aside aside) {
    static_assert(!FP8 || !HELD_SLABS);
    constexpr int LONG_K = KM_FP8_LONG_K(SCALING), STEPS = SHAPE_K >= LONG_K ? 4 : 2;
    if constexpr (!FP8)
        multiply_directly(p, place, stage, sums, aside);
    else if constexpr (SHAPE_K > 0)
        multiply_in_runs<STEPS>(p, place, stage, sums);
    else if (p.k < LONG_K)
        multiply_in_runs<2>(p, place, stage, sums);
    else
        multiply_in_runs<4>(p, place, stage, sums);
}
