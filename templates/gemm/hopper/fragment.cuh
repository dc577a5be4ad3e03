// Which of a tile's sums a consumer's thread holds.
//
// Of one wgmma's 64 by TILE_Q results, a thread has four in each octet (8 rows) of Q. Item i of the four is
// at row `p_row(mma, i / 2)` of P, and at row `8 * octet + q_row() + i % 2` of Q.
#pragma once

#include "gemm/hopper/stage.cuh"

constexpr int SUMS = TILE_Q / 2; // per thread and wgmma
using Sums = float[MMAS][SUMS];

// A consumer thread's place in its tile.
struct Place {
    int consumer;
    int warp; // within the warpgroup
    int lane;

    // The consumers take turns, so that they share the work of a tile that is only partly filled.
    KM_METHOD int first_p_row(int mma) const {
        return RELAY ? 0 : (mma * CONSUMERS + consumer) * 64;
    }
    KM_METHOD int p_row(int mma, int half) const {
        return HALF_ROWS ? warp * 8 + lane / 4 : first_p_row(mma) + warp * 16 + half * 8 + lane / 4;
    }
    KM_METHOD int q_row() const {
        return lane % 4 * 2;
    }
};

// Whether a consumer's mma-th set of rows lies past the last of a group's tile.
KM_DEVICE bool is_idle(const km_gemm_params &p, const Tile &tile, Place place, int mma) {
    return GROUPED && !P::IS_B && place.first_p_row(mma) >= live_rows(p, tile);
}

// A position or an extent in the output's terms, from one in wgmma's.
struct Offset {
    int m, n;
};

KM_DEVICE constexpr Offset from_pq(int p, int q) {
    return SWAP ? Offset{q, p} : Offset{p, q};
}
