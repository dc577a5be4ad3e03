// BF16 and FP16 attention on NVIDIA's mma.sync. A fragment is two of the instruction's results, side by side,
// and the scores come out in the layout that the weights must go in with.
#include "attention/portable/kernel.cuh"
#include "primitives/mma_sync.cuh"

struct MmaSync {
    static constexpr int ROW_FRAGMENTS = WARP_ROWS / FRAGMENT;

    KM_DEVICE int key_of(int i) {
        return place_in_quad() * 2 + i % 2 + i / 2 * 8;
    }

    KM_DEVICE int column_of(int i) {
        return key_of(i);
    }

    // Adds x times y to two items of each of a lane's two rows.
    KM_DEVICE void multiply(float *upper, float *lower, const u32 *x, const u32 *y) {
        float sums[] = {upper[0], upper[1], lower[0], lower[1]};
        mma_sync<IN_DTYPE, IN_DTYPE>(sums, x, y);
        upper[0] = sums[0], upper[1] = sums[1], lower[0] = sums[2], lower[1] = sums[3];
    }

    template <int COUNT>
    KM_DEVICE void multiply(Fragments<COUNT> &sums, int fragment, const u32 (&x)[ROW_FRAGMENTS][4],
                            const u32 *y) {
#pragma unroll
        for (int m = 0; m < ROW_FRAGMENTS; m++)
#pragma unroll
            for (int i = 0; i < ITEMS; i += 2)
                multiply(sums[2 * m][fragment] + i, sums[2 * m + 1][fragment] + i, x[m], y + i);
    }

    KM_DEVICE void add_scores(Fragments<WARP_GROUPS> &scores, const u8 *queries, const u8 *keys) {
        const int lane = lane_index();
        queries += Queries::offset_of(lane % 16, lane / 16 * 8);
        keys += Keys::offset_of(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8);
#pragma unroll
        for (int column = 0; column < Keys::FILLED_COLUMNS; column += FRAGMENT) {
            u32 x[ROW_FRAGMENTS][4], y[4];
#pragma unroll
            for (int m = 0; m < ROW_FRAGMENTS; m++)
                load_matrices<4, false>(x[m], queries + Queries::offset_of(m * FRAGMENT, column));
#pragma unroll
            for (int group = 0; group < WARP_GROUPS; group++) {
                load_matrices<4, false>(y, keys + Keys::offset_of(group * FRAGMENT, column));
                multiply<WARP_GROUPS>(scores, group, x, y);
            }
        }
    }

    KM_DEVICE void add_values(Sums &sums, const Weights &weights, const u8 *values) {
        u32 x[ROW_FRAGMENTS][4], y[4];
#pragma unroll
        for (int m = 0; m < ROW_FRAGMENTS; m++) {
#pragma unroll
            for (int word = 0; word < 4; word++) {
                const float *pair = weights[2 * m + word % 2] + word / 2 * 2;
                x[m][word] = narrow_pair<IN_DTYPE>(pair[0], pair[1]);
            }
        }
        values += Values::offset_of(lane_index() % 16, lane_index() / 16 * 8);
#pragma unroll
        for (int fragment = 0; fragment < VALUE_FRAGMENTS; fragment++) {
            load_matrices<4, true>(y, values + Values::offset_of(0, fragment * FRAGMENT));
            multiply<VALUE_FRAGMENTS>(sums, fragment, x, y);
        }
    }
};

KM_KERNEL(THREADS, 1) attention_mma_sync(KM_PARAMS(km_attention_params) p) {
    attend<MmaSync>(p);
}
