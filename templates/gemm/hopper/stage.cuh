// What a stage of the ring holds: TILE_K of both operands, P first, and their block scales.
#pragma once

#include "gemm/hopper/tiles.cuh"
#include "primitives/ring.cuh"
#if B_FORMAT
#include "gemm/formats/packed_tile.cuh"
#endif

constexpr int A_ROW_BYTES = AFormat::bytes(TILE_K);
#if B_FORMAT
using BTile = PackedTile<TILE_N, TILE_K>;
constexpr int B_LOADED_BYTES = BTile::BYTES;
#else
constexpr int B_LOADED_BYTES = TILE_N * BFormat::bytes(TILE_K);
#endif
constexpr int B_STAGE_BYTES =
    (B_LOADED_BYTES + 1023) / 1024 * 1024; // a swizzled operand starts at such a multiple

// One operand's share of a stage: [K block][row][128 bytes] if it is K-major, else [row / 64][k][128 bytes].
template <bool OF_B, typename Stored> struct Operand : Stored {
    static constexpr bool IS_B = OF_B;
    static constexpr int ROWS = IS_B ? TILE_N : TILE_M;
    static constexpr bool K_MAJOR = IS_B ? B_K_MAJOR : A_K_MAJOR;
    static constexpr int OFFSET = IS_B == bool(SWAP) ? 0 : SWAP ? B_STAGE_BYTES : TILE_M * A_ROW_BYTES;
    static constexpr int CHUNK_BYTES = TILE_K * 128;
    // How many of its rows go into one row or column of the output.
    static constexpr int PER_OUTPUT = IS_B ? BRANCHES : 1;
    // The tile's rows follow one another in memory: they are neither gathered nor a gate's.
    static constexpr bool EVENLY_SPACED = IS_B ? BRANCHES == 1 : !GATHER;
    // One TMA box brings all the stage's K blocks.
    static constexpr bool ONE_BOX = WHOLE_K_BLOCKS && K_MAJOR && EVENLY_SPACED;
    static_assert(ROWS % (K_MAJOR ? 8 : 64) == 0 && (K_MAJOR || !FP8));

    // Whether it is not K-major in shared memory. The unaligned kernel learns that from the strides.
    static KM_METHOD bool is_transposed(const km_gemm_params &p) {
        const km_gemm_view &view = IS_B ? p.b : p.a;
        return UNALIGNED ? !FP8 && !BFormat::PACKED && EVENLY_SPACED && view.row_stride == 1 &&
                               view.column_stride != 1
                         : !K_MAJOR;
    }

    // Where a row that is a multiple of 64 is for the stage's step-th wgmma, in units of 16 bytes. A box has
    // no gaps, so the K blocks of an a with few rows lie closer together.
    template <bool TRANSPOSED = !K_MAJOR>
    static KM_METHOD u32 at(const km_gemm_params &p, int row, int step) {
        const u32 rows = ONE_BOX && !IS_B ? p.a_box_rows : ROWS;
        return TRANSPOSED ? row / 64 * (CHUNK_BYTES / 16) + step * 128
                          : (step / 4 * rows + row) * 8 + step % 4 * 2;
    }
};

using A = Operand<false, AFormat>;
using B = Operand<true, BFormat>;
#if SWAP
using P = B;
using Q = A;
#else
using P = A;
using Q = B;
#endif

// A tile has one scale of b for each run of each branch. This is the one of a column.
constexpr int RUNS_PER_BRANCH = TILE_N / BRANCHES / SCALE_RUN;
KM_DEVICE constexpr int b_scale_index(int column) {
    return TileColumn(column).branch * RUNS_PER_BRANCH + u32(TileColumn(column).n) / SCALE_RUN;
}

struct Stage : RingPosition<BARRIERS_AT> {
    KM_METHOD u32 offset(const km_gemm_params &p) const {
        return index * (tile_height(p) * A_ROW_BYTES + B_STAGE_BYTES);
    }
    KM_METHOD u32 data(const km_gemm_params &p) const {
        return shared_address(shared_memory()) + offset(p);
    }
    KM_METHOD float *a_scales(int k_block) const {
        return reinterpret_cast<float *>(shared_memory() + A_SCALES_AT) +
               (index * K_BLOCKS + k_block) * TILE_M;
    }
    KM_METHOD float *b_scales(int k_block) const {
        return reinterpret_cast<float *>(shared_memory() + B_SCALES_AT) +
               (index * K_BLOCKS + k_block) * B_SCALES;
    }
    KM_METHOD void advance(const km_gemm_params &p) {
        RingPosition::advance(HEIGHT_PER_LAUNCH ? p.ring_stages : STAGES);
    }
};

KM_DEVICE int stages_of_k(const km_gemm_params &p) {
    return (u32(size_k(p)) + TILE_K - 1) / TILE_K;
}

// For a producer: calls fill(step) for each stage of one tile, once that stage is empty.
template <typename Fill> KM_DEVICE void fill_stages(const km_gemm_params &p, Stage &stage, Fill fill) {
#pragma unroll 1
    for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
        stage.wait_until_empty();
        fill(step);
    }
}
