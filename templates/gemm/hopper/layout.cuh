// What the recipe's constants imply: the tile, shared memory and the ring of stages.
//
// wgmma multiplies 64 rows of one operand, P, by up to 256 of another, Q. P is `a` and Q is `b` unless SWAP
// is set, which suits few tokens: they then take the side that can be as narrow as 8. A tile with fewer rows
// of P than its instructions cover lets them read whatever follows, and drops those results.
//
// A FLEXIBLE kernel is laid out for TILE_Q tokens, but each launch may take as few as LEAST_Q to a tile. Its
// ring is then cut into more, smaller stages.
#pragma once

#include "gemm/numerics.cuh"
#include "gemm/schedule.cuh"
#include "primitives/hopper.cuh"

constexpr int common_power(int value, int power) {
    return value % power ? value & -value : power;
}

constexpr int round_up(int value, int step) {
    return (value + step - 1) / step * step;
}

using Input = element<A_DTYPE>;
using Output = element<OUT_DTYPE>;

constexpr bool FP8 = sizeof(Input) == 1;
constexpr bool OUTER = SCALING == KM_SCALING_OUTER;
constexpr bool BLOCK_SCALED = SCALING == KM_SCALING_BLOCK;
constexpr bool FLEXIBLE = LEAST_Q < TILE_Q;
constexpr int TILE_M = SWAP ? TILE_Q : TILE_P;
constexpr int TILE_N = SWAP ? TILE_P : TILE_Q;
constexpr int PIECE_K = 128 / sizeof(Input); // a piece is 128 bytes of K: one swizzled row, four instructions
constexpr int TILE_K = PIECES * PIECE_K;
constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int LOADERS = UNALIGNED ? 2 : 1; // warpgroups ahead of the GROUPS that multiply
constexpr int COVERED_P = GROUPS * MMAS * 64;
constexpr int SUMS = TILE_Q / 2; // accumulators per thread and instruction

static_assert(!FLEXIBLE || (SWAP && !FP8 && A_K_MAJOR && PIECES == 1 && MMAS == 1 && CLUSTER == 1));

KM_DEVICE int tile_m(const km_gemm_params &p) {
    return FLEXIBLE ? p.tile_m : TILE_M;
}

// One operand's share of a stage: [piece][row][128 bytes] if K-major, else [row / 64][k][128 bytes].
template <int INDEX, int TILE_ROWS, bool IS_K_MAJOR, int START> struct Operand {
    static constexpr int MAP = INDEX;
    static constexpr int ROWS = TILE_ROWS;
    static constexpr bool K_MAJOR = IS_K_MAJOR;
    static constexpr int OFFSET = START;
    static constexpr int CHUNK_BYTES = TILE_K * 128;
    static_assert(ROWS % (K_MAJOR ? 8 : 64) == 0 && (K_MAJOR || !FP8));

    // Where a row that is a multiple of 64 is at the step-th instruction of the stage, in units of 16 bytes.
    // One box packs its pieces together, so those of a short `a` are closer.
    static KM_METHOD u32 at(const km_gemm_params &p, int row, int step) {
        const u32 rows = FOLDED && MAP == 0 ? p.a_rows : ROWS;
        return K_MAJOR ? (step / 4 * rows + row) * 8 + step % 4 * 2
                       : row / 64 * (CHUNK_BYTES / 16) + step * 128;
    }
};

using P = Operand<SWAP, TILE_P, SWAP ? B_K_MAJOR : A_K_MAJOR, 0>;
using Q = Operand<!SWAP, TILE_Q, SWAP ? A_K_MAJOR : B_K_MAJOR, TILE_P * PIECES * 128>;
using A = Operand<0, TILE_M, A_K_MAJOR, SWAP ? Q::OFFSET : 0>;
using B = Operand<1, TILE_N, B_K_MAJOR, SWAP ? 0 : Q::OFFSET>;
constexpr int STAGE_BYTES = (TILE_P + TILE_Q) * PIECES * 128;
constexpr int MOST_STAGES = STAGES * (TILE_P + TILE_Q) / (TILE_P + LEAST_Q);

// A slab is the part of one instruction's results that goes out through shared memory at once.
constexpr int SLAB_P = TILE_P < 64 ? TILE_P : 64;
constexpr int SLAB_BYTES = round_up(SLAB_P * SLAB_Q * sizeof(Output), 1024);

// A run of this many columns of a tile never crosses the edge of a scale's block.
constexpr int SCALE_RUN = common_power(TILE_N, KM_FP8_BLOCK);

struct BlockScales {
    float a[PIECES][TILE_M];
    float b[PIECES][round_up(TILE_N / SCALE_RUN, 2)];
};

// Each warpgroup's copy of what the epilogue needs along Q.
struct Terms {
    float scale[OUTER ? TILE_Q : 2];
    float bias[TILE_Q];
};

constexpr int SLABS_AT = STAGES * STAGE_BYTES;
constexpr int SCALES_AT = SLABS_AT + GROUPS * SLOTS * SLAB_BYTES;
constexpr int TERMS_AT = SCALES_AT + (BLOCK_SCALED ? STAGES * sizeof(BlockScales) : 0);
constexpr int BARRIERS_AT = TERMS_AT + GROUPS * sizeof(Terms);
static_assert(BARRIERS_AT + MOST_STAGES * 16 <= SHARED_BYTES);
static_assert(SLABS_AT + (COVERED_P - TILE_P - TILE_Q * PIECES) * 128 <= SHARED_BYTES);

// A position in the ring. Loaders wait for a stage's `empty` barrier and complete its `full` one; those that
// multiply do the reverse.
struct Stage {
    u32 index = 0;
    u32 parity = 0;

    KM_METHOD u32 data(const km_gemm_params &p) const {
        return shared_address(shared_memory()) + index * ((tile_m(p) + TILE_N) * PIECES * 128);
    }
    KM_METHOD BlockScales &scales() const {
        return reinterpret_cast<BlockScales *>(shared_memory() + SCALES_AT)[index];
    }
    KM_METHOD u32 full() const {
        return shared_address(shared_memory()) + BARRIERS_AT + index * 16;
    }
    KM_METHOD u32 empty() const {
        return full() + 8;
    }
    KM_METHOD void wait_until_full() const {
        barrier_wait(full(), parity);
    }
    KM_METHOD void wait_until_empty() const {
        barrier_wait(empty(), parity ^ 1);
    }
    KM_METHOD void advance(const km_gemm_params &p) {
        if (++index == (FLEXIBLE ? p.ring_stages : STAGES)) {
            index = 0;
            parity ^= 1;
        }
    }
};

KM_DEVICE int stages_of_k(const km_gemm_params &p) {
    return (u32(size_k(p)) + TILE_K - 1) / TILE_K;
}

// A cluster takes CLUSTER_M by CLUSTER_N tiles at once, some of which may lie past the edge.
KM_DEVICE u32 rank_m() {
    return blockIdx.x % CLUSTER % CLUSTER_M;
}

KM_DEVICE u32 rank_n() {
    return blockIdx.x % CLUSTER / CLUSTER_M;
}

// The first element of a tile.
struct Corner {
    int batch, m, n;
};

KM_DEVICE Corner corner_at(const km_gemm_params &p, u32 index) {
    const Tile tile = tile_at(p, index);
    return {tile.batch, min(int(tile.m * CLUSTER_M + rank_m()) * tile_m(p), p.last_tile_m),
            int(tile.n * CLUSTER_N + rank_n()) * TILE_N};
}

// Calls `work` for each of this block's tiles, once the previous kernel has finished.
template <typename Work> KM_DEVICE void for_each_tile(const km_gemm_params &p, Work work) {
    u32 index = blockIdx.x / CLUSTER;
    Corner corner = corner_at(p, index);
    // Always true. The branch keeps the compiler from leaving the first tile's arithmetic until after the
    // wait.
    if ((corner.batch | corner.m | corner.n) >= 0)
        wait_for_previous_kernel();
    if (p.release_early)
        release_next_kernel();
#pragma unroll 1
    for (;;) {
        work(corner);
        index += gridDim.x / CLUSTER;
        if (index >= p.tiles)
            return;
        corner = corner_at(p, index);
    }
}
