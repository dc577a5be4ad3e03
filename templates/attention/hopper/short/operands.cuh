// What the two consumers of a short tile share: where mma.sync's operands lie, and what one hands to the
// other.
#pragma once

#include "attention/hopper/codes.cuh"
#include "attention/hopper/softmax.cuh"
#include "primitives/mma_sync.cuh"

// A block's scores are so many of mma.sync's results, each for 8 keys.
constexpr int SCORE_FRAGMENTS = BLOCK_KEYS / 8;

// Where a byte of a row lies in a stage. The same byte of the row 8 further down lies 8 * 128 further on.
KM_DEVICE u32 place_in_stage(u32 row, u32 byte) {
    return byte / 128 * STAGE_CHUNK_BYTES + swizzled<128>(row * 128 + byte % 128);
}

// This lane's four weights of a fragment, on their way from the scorer to the summer.
KM_DEVICE Packet &handed_over(Handover handover, int fragment) {
    return shared_at<Packet>(HANDOVER_AT + handover.index * HANDOVER_BYTES)[fragment * 32 + lane_index()];
}

// The largest score that each scorer warp found for this lane's r-th row.
struct alignas(16) Maxima {
    float of_warp[4];

    KM_METHOD float largest() const {
        return max_nan(max_nan(of_warp[0], of_warp[1]), max_nan(of_warp[2], of_warp[3]));
    }
};

KM_DEVICE Maxima &maxima_of(Handover handover, int r) {
    return shared_at<Maxima>(HANDOVER_AT + handover.index * HANDOVER_BYTES +
                             SCORE_FRAGMENTS * 32 * 16)[r * 8 + lane_index() / 4];
}
