// What main loops do with a stage: name its operands to wgmma, and hand it back.
#pragma once

#include "gemm/hopper/fragment.cuh"
#include "primitives/wgmma.cuh"

using Instruction = Wgmma<TILE_Q, P::DTYPE, Q::DTYPE>;

// The descriptors of a stage's operands, for one consumer.
struct Descriptors {
    const km_gemm_params &params;
    u64 first_p, first_q;

    // The stage comes in last, so that all else can be worked out ahead of the main loop.
    KM_METHOD Descriptors(const km_gemm_params &p, Stage stage, Place place)
        : params(p),
          first_p(moved(in_first_stage<P>(16 * P::at(p, place.first_p_row(0), 0)), stage.offset(p) / 16)),
          first_q(moved(in_first_stage<Q>(0), stage.offset(p) / 16)) {}

    template <typename X> static KM_METHOD u64 in_first_stage(u32 offset) {
        return wgmma_descriptor(shared_address(shared_memory()) + X::OFFSET + offset, X::CHUNK_BYTES);
    }

    // `step` counts the stage's runs of 32 bytes of K.
    template <bool TRANSPOSED = !P::K_MAJOR> KM_METHOD u64 p(int mma, int step) const {
        return moved(first_p, P::at<TRANSPOSED>(params, mma * CONSUMERS * 64, step));
    }
    template <bool TRANSPOSED = !Q::K_MAJOR> KM_METHOD u64 q(int step) const {
        // With several sets of packed rows, instructions count for more than latency, and this form takes
        // fewer.
        if constexpr (B::PACKED && TILE_P > 64)
            return first_q + Q::at<TRANSPOSED>(params, 0, step / 4 * 4) + step % 4 * 2;
        return moved(first_q, Q::at<TRANSPOSED>(params, 0, step));
    }
};

// Tells every block that loads into this stage that one warp has finished with it. Each lane reads block
// scales or packed codes for itself, and then arrives for itself too: racecheck does not accept one lane's
// arrival on behalf of the others.
constexpr bool LANES_READ = BLOCK_SCALED || B::PACKED;
constexpr int RELEASES_PER_WARP = (LANES_READ ? 32 : 0) + (CLUSTER > 1 ? CLUSTER : !LANES_READ);
constexpr int EMPTY_ARRIVALS = (RELAY ? 1 : CONSUMERS) * 4 * RELEASES_PER_WARP;
KM_DEVICE void release(Stage stage, Place place) {
    if (LANES_READ || (CLUSTER == 1 && place.lane == 0))
        barrier_arrive(stage.empty());
    if (CLUSTER > 1 && place.lane < CLUSTER)
        barrier_arrive_at(stage.empty(), place.lane);
}

// For a consumer that has no row in a tile.
KM_DEVICE void skip_stages(const km_gemm_params &p, Place place, Stage &stage) {
#pragma unroll 1
    for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
        stage.wait_until_full();
        __syncwarp(); // one lane releases for all, so all must have seen the stage full
        release(stage, place);
    }
}

KM_DEVICE void clear(Sums &sums) {
#pragma unroll
    for (int i = 0; i < MMAS * SUMS; i++)
        sums[i / SUMS][i % SUMS] = 0.0f;
}
