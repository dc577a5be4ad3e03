// BF16 and FP16 attention on AMD's MFMA. Both products are transposed, keys by queries and values by weights,
// so that the scores come out in the layout that the weights must go in with.
#include "attention/portable/kernel.cuh"
#include "primitives/mfma.cuh"

struct Mfma {
    KM_DEVICE int key_of(int i) {
        return place_in_quad() * ITEMS + i;
    }

    KM_DEVICE int column_of(int i) {
        return key_of(i);
    }

    // This lane's four elements of the fragment whose corner is at `row` and `column`.
    KM_DEVICE u64 read_along_row(const u8 *matrix, int row, int column) {
        return *reinterpret_cast<const u64 *>(matrix +
                                              Keys::offset_of(row + row_in_warp(0), column + key_of(0)));
    }

    KM_DEVICE void add_scores(Fragments<WARP_GROUPS> &scores, const u8 *queries, const u8 *keys) {
#pragma unroll
        for (int column = 0; column < Keys::FILLED_COLUMNS; column += FRAGMENT)
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++)
#pragma unroll
                for (int group = 0; group < WARP_GROUPS; group++)
                    mfma<IN_DTYPE, IN_DTYPE>(scores[r][group], read_along_row(keys, group * FRAGMENT, column),
                                             read_along_row(queries, r * FRAGMENT, column));
    }

    KM_DEVICE void add_values(Sums &sums, const Weights &weights, const u8 *values) {
        u64 y[LANE_ROWS];
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            y[r] = narrow_pair<IN_DTYPE>(weights[r][0], weights[r][1]) |
                   u64(narrow_pair<IN_DTYPE>(weights[r][2], weights[r][3])) << 32;
        values += Values::offset_of(key_of(0), row_in_warp(0));
#pragma unroll
        for (int fragment = 0; fragment < VALUE_FRAGMENTS; fragment++) {
            u64 x = 0;
#pragma unroll
            for (int i = 0; i < ITEMS; i++)
                x |= u64(*reinterpret_cast<const u16 *>(values + Values::offset_of(i, fragment * FRAGMENT)))
                     << 16 * i;
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++)
                mfma<IN_DTYPE, IN_DTYPE>(sums[r][fragment], x, y[r]);
        }
    }
};

KM_KERNEL(THREADS, 1) attention_mfma(KM_PARAMS(km_attention_params) p) {
    attend<Mfma>(p);
}
