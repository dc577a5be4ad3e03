// An epilogue says what becomes of a finished sum. It offers:
//
//   BRANCHES                   how many sums make one element of the output. A gate has two: b's rows are
//                           cut into its branches, gate and up, and column n takes row n of each
//   output(p, at, sums)     the element at a given place, before it is rounded
//
// One with much arithmetic defines TWO_STEPS, and also offers `output` in two steps, so that a kernel can
// defer the second:
//
//   begin_output(p, at, sums)   one word, which is all that the second step needs
//   end_output(word)            what `output` gives
//
// Kernels call these for elements past the output's edges too, and drop those results.
#pragma once

#include "gemm/epilogue/activation.cuh"
#include "gemm/numerics.cuh"
#include "gemm/schedule/schedule.cuh"

// An element's place in the output.
struct Coordinates {
    int batch, m, n;
};

// A finished sum, with the product of its outer scales and its bias.
struct Sum {
    float value, scale, bias;
};

#if ACTIVATION
#include "gemm/epilogue/gate.cuh"
#else
#include "gemm/epilogue/scale_and_bias.cuh"
#endif

// gpt-oss's gate and up take every other row of b. Other gates' take its halves.
constexpr bool ALTERNATING = ACTIVATION == ACTIVATION_GPT_OSS;

KM_DEVICE int out_columns(const km_gemm_params &p) {
    return u32(size_n(p)) / BRANCHES;
}

// A tile's columns alternate between the branches, 8 at a time. That puts the sums of one output in the same
// thread, whichever side of wgmma b is on.
struct TileColumn {
    int branch;
    int n; // in the output, from the tile's first column

    KM_METHOD constexpr explicit TileColumn(u32 column)
        : branch(column / 8 % BRANCHES),
          n(BRANCHES == 1 ? column : column / (8 * BRANCHES) * 8 + column % 8) {}

    static KM_METHOD constexpr int of(int branch, u32 n) {
        return (n / 8 * BRANCHES + branch) * 8 + n % 8;
    }
};

// The row of b behind a column of a tile. Past the edge, it repeats the last.
KM_DEVICE int b_row(const km_gemm_params &p, const Tile &tile, int column) {
    const TileColumn at(column);
    const int n = smaller(tile.n + at.n, out_columns(p) - 1);
    return ALTERNATING ? 2 * n + at.branch : at.branch * out_columns(p) + n;
}
