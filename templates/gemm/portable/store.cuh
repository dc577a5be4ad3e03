// The epilogue of a tiled GEMM. Sums pass through shared memory, so that whichever lanes an instruction left
// them in, one short loop scales them, adds the bias, rounds, and stores whole runs of a row.
#pragma once

#include "gemm/numerics.cuh"

// Where a block's tile starts, in elements.
struct Corner {
    int batch, m, n;
};

KM_DEVICE float *staged_sum(int m, int n) {
    return reinterpret_cast<float *>(shared_memory()) + m * STAGED_PITCH + n;
}

template <int THREADS> KM_DEVICE void store_staged_sums(const km_gemm_params &p, Corner corner) {
    using Out = element<OUT_DTYPE>;
    constexpr int RUN = 4;
    constexpr int ACROSS = TILE_N / RUN;
    constexpr int DOWN = THREADS / ACROSS;
    struct alignas(RUN * sizeof(Out)) Run {
        Out value[RUN];
    };

    const int column = threadIdx.x % ACROSS * RUN;
    const int n = corner.n + column;
    if (threadIdx.x >= DOWN * ACROSS || n >= size_n(p))
        return;
    float bias[RUN], b_scale[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        bias[i] = load_bias(p, n + i);
        b_scale[i] = SCALING == KM_SCALING_OUTER ? column_scale(p, corner.batch, n + i) : 0.0f;
    }

    const bool whole = p.out_aligned && n + RUN <= size_n(p);
    const int rows = p.m - corner.m < TILE_M ? p.m - corner.m : TILE_M;
#pragma unroll 2
    for (int row = threadIdx.x / ACROSS; row < rows; row += DOWN) {
        const Packet sums = *reinterpret_cast<const Packet *>(staged_sum(row, column));
        const float a_scale = SCALING == KM_SCALING_OUTER ? row_scale(p, corner.batch, corner.m + row) : 0.0f;
        Run run;
#pragma unroll
        for (int i = 0; i < RUN; i++)
            run.value[i] = narrow<OUT_DTYPE>(
                finish(bits_float(sums.word[i]), combine_scales(a_scale, b_scale[i]), bias[i]));
        Out *to = address<Out>(p.out, corner.batch, corner.m + row, n);
        if (whole) {
            *reinterpret_cast<Run *>(to) = run;
            continue;
        }
#pragma unroll
        for (int i = 0; i < RUN; i++)
            if (n + i < size_n(p))
                to[i * p.out.column_stride] = run.value[i];
    }
}
