// Loading block scales into the ring. They have any strides and are only 4-byte aligned, which rules out TMA.
#pragma once

#include "gemm/hopper/stage.cuh"

// One thread's share of a tile's scales. Threads 0 to 63 take the rows of a, and those from 64 on the runs of
// b.
struct ScaleLoader {
    static constexpr int OF_A = TILE_M < 64 ? TILE_M : 64, OF_B = BRANCHES * RUNS_PER_BRANCH;
    static constexpr int THREADS = BLOCK_SCALED ? OF_A + OF_B : 0;
    static constexpr int PASSES = (TILE_M + 63) / 64;

    const float *from; // the first pass's scale for the next K block
    i64 k_block_step;
    int rows_further[PASSES]; // how far below the first pass's row each one's is
    u32 to, k_block_bytes;
    int rows_left;

    static KM_METHOD bool has_share(int thread) {
        return BLOCK_SCALED && (u32(thread) < OF_A || u32(thread - 64) < OF_B);
    }

    KM_METHOD ScaleLoader(const km_gemm_params &p, const Tile &tile, int thread) {
        const int m = tile.m + thread;
        rows_left = thread < 64 ? min(TILE_M, tile.rows_end(p) - tile.m) - thread : 1;
        const auto row_of = [&](int pass) {
            return GATHER && (thread >= 64 || pass * 64 >= rows_left) ? 0 : a_row(p, m + pass * 64);
        };
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            rows_further[pass] = row_of(pass) - row_of(0);
        if (thread < 64) {
            from = address<float>(p.a_scale, tile.batch, row_of(0), 0);
            k_block_step = p.a_scale.column_stride;
            to = shared_address(Stage().a_scales(0) + thread);
            k_block_bytes = TILE_M * sizeof(float);
        } else {
            const u32 run = thread - 64;
            const int column =
                TileColumn::of(run / RUNS_PER_BRANCH % BRANCHES, run % RUNS_PER_BRANCH * SCALE_RUN);
            from = address<float>(p.b_scale, tile.batch, u32(b_row(p, tile, column)) / KM_FP8_BLOCK, 0);
            k_block_step = p.b_scale.column_stride;
            to = shared_address(Stage().b_scales(0) + run);
            k_block_bytes = B_SCALES * sizeof(float);
        }
    }

    // Starts the copies of a stage. Call it once for each step, in order.
    KM_METHOD void load(const km_gemm_params &p, int step, Stage stage) {
#pragma unroll
        for (int block = 0; block < K_BLOCKS; block++, from += k_block_step) {
            const bool in_k =
                (SHAPE_K && SHAPE_K % TILE_K == 0) || (step * K_BLOCKS + block) * BLOCK_K < size_k(p);
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++)
                if (pass * 64 < rows_left)
                    copy_word(to + (stage.index * K_BLOCKS + block) * k_block_bytes +
                                  pass * 64 * sizeof(float),
                              from + rows_further[pass] * p.a_scale.row_stride, in_k);
        }
    }
};
