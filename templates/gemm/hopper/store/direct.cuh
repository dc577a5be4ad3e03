// The store for a tile of few tokens, which goes straight from registers to global memory.
#pragma once

#include "gemm/hopper/outputs.cuh"

struct Store {
    static_assert(P::IS_B);
    // Every row of every wgmma is a column of the output. Only a packed b's tiles are short enough to gain by
    // it.
    static constexpr bool ALL_INSIDE = B::PACKED && SHAPE_N && SHAPE_N % TILE_P == 0 && TILE_P % 64 == 0;

    KM_METHOD void write(const km_gemm_params &p, const Tile &tile, const Outputs &outputs,
                         const Sums &sums) {
        const Place place = outputs.place;
        const int m = tile.m + place.q_row();
        const int columns = min(TILE_N / BRANCHES, out_columns(p) - tile.n);
        // Only moe has groups with a packed b, and they write to its workspace.
        const i64 column_stride = GROUPED && B::PACKED ? 1 : p.out.column_stride;
#pragma unroll
        for (int mma = 0; mma < MMAS; mma++) {
            const int n = place.first_p_row(mma) / BRANCHES + out_p_row(place, 0);
            Output *to = address<Output>(p.out, tile.batch, m, 0) + (tile.n + n) * column_stride;
#pragma unroll
            for (int octet = 0; octet < TILE_M / 8; octet++, to += 8 * p.out.row_stride) {
                if (octet > 0 && tile.m + octet * 8 >= tile.rows_end(p))
                    break;
                float values[OUT_ITEMS];
                outputs.compute(p, tile, sums, mma, octet, values);
#pragma unroll
                for (int i = 0; i < OUT_ITEMS; i++)
                    if ((ALL_INSIDE || n + i / 2 * 8 < columns) && octet * 8 + i % 2 < tile.rows_end(p) - m)
                        to[i % 2 * p.out.row_stride + i / 2 * 8 * column_stride] =
                            narrow<OUT_DTYPE>(values[i]);
            }
        }
    }

    KM_METHOD void write_due_subtiles(const km_gemm_params &, Place, int) {}
    KM_METHOD void drain(const km_gemm_params &, Place) {}
};
