// Which of a tile's sums a consumer's thread holds.
//
// Of one wgmma's 64 by TILE_Q results, a thread has four in each octet (8 rows) of Q. Item i of the four is
// at row `p_row(mma, i / 2)` of P, and at row `8 * octet + q_row() + i % 2` of Q.
#pragma once

#include "gemm/hopper/stage.cuh"

constexpr int SUMS = TILE_Q / 2; // per thread and wgmma
using Sums = float[MMAS][SUMS];

// Where a warp has only four rows of the output, its upper 16 lanes end up with none.
constexpr bool FOUR_ROWS_A_WARP = QUARTER_ROWS || (HALF_ROWS && BRANCHES > 1);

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
        if constexpr (FOUR_ROWS_A_WARP)
            return TileColumn::of(QUARTER_ROWS ? 0 : half, warp * 4 + lane / 4 % 4);
        if constexpr (HALF_ROWS)
            return warp * 8 + lane / 4;
        return first_p_row(mma) + warp * 16 + half * 8 + lane / 4;
    }
    KM_METHOD int q_row() const {
        return lane % 4 * 2;
    }
};

// With HALF_ROWS and a gate, a warp's lower 16 lanes multiply four rows of the gate, and the others the same
// rows of up. This gives the lower lanes the sums of both, as if they had multiplied two rows each.
KM_DEVICE void gather_branches(Sums &sums) {
#pragma unroll
    for (int i = 0; i < SUMS; i++)
        if (i % 4 >= 2)
            sums[0][i] = bits_float(shuffle_xor(float_bits(sums[0][i - 2]), 16));
}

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
