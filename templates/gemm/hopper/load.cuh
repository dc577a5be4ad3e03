// Filling the ring: by TMA where it can address the operands, and by hand where it cannot.
#pragma once

#include "gemm/hopper/layout.cuh"

// Calls copy(offset in the stage, box) for each box of an operand's step-th stage.
//
// Where K is a whole number of pieces (FOLDED), a K-major map is [batch][piece][row][128 bytes] and one box
// holds the stage. Otherwise it is [batch][1][row][K], so that the engine zero-fills the tail.
template <typename X, typename Copy>
KM_DEVICE void for_each_box(const km_gemm_params &p, const Corner &corner, int step, Copy copy) {
    const void *map = p.tensor_maps[X::MAP];
    const int row = X::MAP ? corner.n : corner.m;
    const int batch = (X::MAP ? p.b : p.a).batch_stride ? corner.batch : 0;
    if constexpr (!X::K_MAJOR) {
#pragma unroll
        for (int i = 0; i < X::ROWS; i += 64)
            copy(X::OFFSET + 16 * X::at(p, i, 0), Box{map, row + i, step * TILE_K, 0, batch});
    } else if constexpr (FOLDED) {
        copy(X::OFFSET, Box{map, 0, row, step * PIECES, batch});
    } else {
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            copy(X::OFFSET + 16 * X::at(p, 0, 4 * i), Box{map, step * TILE_K + i * PIECE_K, row, 0, batch});
    }
}

// Starts b on its way to L2 while the previous kernel drains. Unlike a load, this is safe even if that kernel
// is still writing b.
KM_DEVICE void prefetch_b(const km_gemm_params &p) {
    const Corner corner = corner_at(p, blockIdx.x / CLUSTER);
    if (corner.m > 0)
        return;
#pragma unroll 1
    for (int step = 0; step < p.prefetch_stages; step++)
        for_each_box<B>(p, corner, step, [&](u32, Box box) { prefetch_box(box, p.stream_b); });
}

// The SHARERS blocks that need the same rows take turns to load a stage for all.
template <typename X, int SHARERS>
KM_DEVICE void load_operand(const km_gemm_params &p, const Corner &corner, int step, Stage stage,
                            bool read_once, u32 turn, u16 sharers) {
    if (step % SHARERS != turn)
        return;
    for_each_box<X>(p, corner, step, [&](u32 offset, Box box) {
        if constexpr (SHARERS == 1)
            load_box(stage.data(p) + offset, box, stage.full(), read_once);
        else
            multicast_box(stage.data(p) + offset, box, stage.full(), read_once, sharers);
    });
}

// Run by one thread.
KM_DEVICE void load_tiles(const km_gemm_params &p) {
    constexpr u32 ALONG_M = (1 << CLUSTER_M) - 1, ALONG_N = ((1 << CLUSTER) - 1) / ALONG_M;
    const u32 bytes = (p.a_rows + TILE_N) * PIECES * 128;
    Stage stage;
    for_each_tile(p, [&](const Corner &corner) {
#pragma unroll 1
        for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
            stage.wait_until_empty();
            barrier_expect(stage.full(), bytes);
            load_operand<B, CLUSTER_M>(p, corner, step, stage, p.stream_b, rank_m(),
                                       ALONG_M << rank_n() * CLUSTER_M);
            load_operand<A, CLUSTER_N>(p, corner, step, stage, false, rank_n(), ALONG_N << rank_m());
        }
    });
    if constexpr (CLUSTER > 1) {
        // The block must outlive its neighbours' last arrivals at its barriers.
#pragma unroll 1
        for (int step = 0; step < STAGES; step++, stage.advance(p))
            stage.wait_until_empty();
    }
}

// One thread's share of a tile's block scales. They have any strides and are only 4-byte aligned, which rules
// out TMA. Threads 0 to 63 take rows of a, and those from 64 on take runs of b.
struct ScaleLoader {
    static constexpr int OF_A = TILE_M < 64 ? TILE_M : 64, OF_B = TILE_N / SCALE_RUN;
    const float *from;
    i64 row_step, block_step;
    u32 to, piece_bytes;
    int rows_left;

    static KM_METHOD bool takes_part(int thread) {
        return u32(thread) < OF_A || u32(thread - 64) < OF_B;
    }

    KM_METHOD ScaleLoader(const km_gemm_params &p, const Corner &corner, int thread) {
        BlockScales &first = Stage().scales();
        if (thread < 64) {
            from = address<float>(p.a_scale, corner.batch, corner.m + thread, 0);
            block_step = p.a_scale.column_stride;
            to = shared_address(&first.a[0][thread]);
            piece_bytes = sizeof first.a[0];
            rows_left = min(TILE_M, p.m - corner.m) - thread;
        } else {
            const int n = corner.n + (thread - 64) * SCALE_RUN;
            from = address<float>(p.b_scale, corner.batch, n / KM_FP8_BLOCK, 0);
            block_step = p.b_scale.column_stride;
            to = shared_address(&first.b[0][thread - 64]);
            piece_bytes = sizeof first.b[0];
            rows_left = n < size_n(p);
        }
        row_step = 64 * p.a_scale.row_stride;
    }

    // Call once for each step, in order.
    KM_METHOD void load(const km_gemm_params &p, int step, Stage stage) {
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++, from += block_step) {
            const bool in_k =
                (SHAPE_K && SHAPE_K % TILE_K == 0) || (step * PIECES + piece) * PIECE_K < size_k(p);
#pragma unroll
            for (int row = 0; row < TILE_M; row += 64)
                if (row < rows_left)
                    copy_word(to + stage.index * sizeof(BlockScales) + piece * piece_bytes + row * 4,
                              from + row / 64 * row_step, in_k);
        }
        barrier_arrive_after_words(stage.full());
    }
};

KM_DEVICE void load_block_scales(const km_gemm_params &p, int thread) {
    Stage stage;
    for_each_tile(p, [&](const Corner &corner) {
        ScaleLoader scales(p, corner, thread);
#pragma unroll 1
        for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
            stage.wait_until_empty();
            scales.load(p, step, stage);
        }
    });
    wait_for_words();
}

// Run by one warpgroup: reads its operand's share of a stage element by element, and lays it out as the copy
// engine would. Neighbouring threads go along whichever dimension is closer in memory.
template <typename X>
KM_DEVICE void gather(const km_gemm_view &view, int batch, int first_row, int rows, int first_k, int k,
                      Stage stage) {
    constexpr int PER_WORD = 4 / sizeof(Input), AT_ONCE = 32 / PER_WORD, WORDS = 32 * PIECES;
    static_assert(!UNALIGNED ||
                  (128 % WORDS == 0 && 128 % X::ROWS == 0 && X::ROWS * WORDS / 128 % AT_ONCE == 0));
    // Reading it afresh keeps what follows from it out of registers between stages.
    int thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    thread &= 127;
    const bool along_k = view.column_stride <= view.row_stride || rows == 1;
    const int row_step = along_k ? 128 / WORDS : 0, word_step = along_k ? 0 : 128 / X::ROWS;
    const i64 stride = row_step * view.row_stride + word_step * PER_WORD * view.column_stride;
    int row = along_k ? thread / WORDS : thread % X::ROWS;
    int word = along_k ? thread % WORDS : thread / X::ROWS;
    const Input *from = address<Input>(view, batch, first_row + row, first_k + word * PER_WORD);
    u8 *to = shared_memory() + stage.index * STAGE_BYTES + X::OFFSET;
#pragma unroll 1
    for (int done = 0; done < X::ROWS * WORDS / 128 && first_row + row < rows; done += AT_ONCE) {
        u32 values[AT_ONCE][PER_WORD];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++, from += stride) {
            const bool in_rows = first_row + row + i * row_step < rows;
            const int left = in_rows ? k - first_k - (word + i * word_step) * PER_WORD : 0;
#pragma unroll
            for (int j = 0; j < PER_WORD; j++)
                values[i][j] = j < left ? from[j * view.column_stride] : 0;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++, row += row_step, word += word_step) {
            u32 packed = 0;
#pragma unroll
            for (int j = 0; j < PER_WORD; j++)
                packed |= values[i][j] << j * 8 * sizeof(Input);
            *reinterpret_cast<u32 *>(
                to + swizzled((u32(word) / 32 * X::ROWS + row) * 128 + u32(word) % 32 * 4)) = packed;
        }
    }
}

// Run by two warpgroups, one for each operand.
KM_DEVICE void gather_tiles(const km_gemm_params &p, int warp) {
    Stage stage;
    for_each_tile(p, [&](const Corner &corner) {
        ScaleLoader scales(p, corner, threadIdx.x);
#pragma unroll 1
        for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
            stage.wait_until_empty();
            if (BLOCK_SCALED && ScaleLoader::takes_part(threadIdx.x))
                scales.load(p, step, stage);
            if (warp < 4)
                gather<A>(p.a, corner.batch, corner.m, p.m, step * TILE_K, size_k(p), stage);
            else
                gather<B>(p.b, corner.batch, corner.n, size_n(p), step * TILE_K, size_k(p), stage);
            publish_shared();
            barrier_arrive(stage.full());
        }
    });
    wait_for_words();
}
