// The store of a tiled GEMM. Sums pass through shared memory, so that whichever lanes an instruction left
// them in, one short loop applies the epilogue, rounds, and writes whole runs of a row.
#pragma once

#include "gemm/epilogue/terms.cuh"
#include "gemm/portable/constants.cuh"

KM_DEVICE float *shared_sum(int m, int n) {
    return reinterpret_cast<float *>(shared_memory()) + m * SUMS_PITCH + n;
}

template <int THREADS> KM_DEVICE void store_shared_sums(const km_gemm_params &p, const Tile &tile) {
    using Out = element<OUT_DTYPE>;
    constexpr int RUN = 4;
    constexpr int ACROSS = TILE_N / BRANCHES / RUN;
    constexpr int DOWN = THREADS / ACROSS;
    struct alignas(RUN * sizeof(Out)) Run {
        Out value[RUN];
    };

    const int column = threadIdx.x % ACROSS * RUN;
    const int n = tile.n + column;
    if (threadIdx.x >= DOWN * ACROSS || n >= out_columns(p))
        return;
    float bias[BRANCHES][RUN], b_scale[BRANCHES][RUN];
#pragma unroll
    for (int i = 0; i < BRANCHES * RUN; i++) {
        const int tile_column = TileColumn::of(i / RUN, column) + i % RUN;
        bias[i / RUN][i % RUN] = bias_of_bits(p, load_bias_bits(p, tile, tile_column));
        b_scale[i / RUN][i % RUN] = load_column_scale(p, tile, tile_column);
    }

    const bool whole = p.out_aligned && n + RUN <= out_columns(p);
    const int rows = smaller(tile.rows_end(p) - tile.m, TILE_M);
#pragma unroll 2
    for (int row = threadIdx.x / ACROSS; row < rows; row += DOWN) {
        const float a_scale = load_row_scale(p, tile, row);
        Sum sums[RUN][BRANCHES];
#pragma unroll
        for (int branch = 0; branch < BRANCHES; branch++) {
            const Packet four =
                *reinterpret_cast<const Packet *>(shared_sum(row, TileColumn::of(branch, column)));
#pragma unroll
            for (int i = 0; i < RUN; i++)
                sums[i][branch] = {bits_float(four.word[i]), combine_scales(a_scale, b_scale[branch][i]),
                                   bias[branch][i]};
        }
        Run run;
#pragma unroll
        for (int i = 0; i < RUN; i++)
            run.value[i] = narrow<OUT_DTYPE>(output(p, {tile.batch, tile.m + row, n + i}, sums[i]));
        Out *to = address<Out>(p.out, tile.batch, tile.m + row, n);
        if (whole) {
            *reinterpret_cast<Run *>(to) = run;
            continue;
        }
#pragma unroll
        for (int i = 0; i < RUN; i++)
            if (n + i < out_columns(p))
                to[i * p.out.column_stride] = run.value[i];
    }
}
