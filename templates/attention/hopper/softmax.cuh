// The softmax that turns a warp's scores for one block into weights.
//
// For j from 0, a thread holds columns 8j + 2 * (lane % 4) and the next one, of each of its rows.
#pragma once

#include "attention/hopper/items.cuh"

constexpr int KEY_STEPS = BLOCK_KEYS / 16, HEAD_STEPS = (HEAD_SIZE + 15) / 16;

// The index among the accumulators of the i-th column that a thread holds of its row r.
KM_DEVICE constexpr int accumulator_of(int r, int i) {
    return i / 2 * 4 + r * 2 + i % 2;
}

using Scores = float[BLOCK_KEYS / 2];
using Weights = u32[KEY_STEPS][4]; // rounded, as the first operand of wgmma or mma.sync

// A bit for each of this thread's columns that lies before `column`.
KM_DEVICE u32 columns_before(int column) {
    column = clamped(column, 0, BLOCK_KEYS);
    const int count = column / 8 * 2 + clamped(column % 8 - int(threadIdx.x % 4 * 2), 0, 2);
    return u32((1ull << count) - 1);
}

// The functions below take a thread's scores for a whole block, or for a run of its keys.
template <int COUNT>
KM_DEVICE void hide_unseen_keys(const km_attention_params &p, const BlockCursor &cursor,
                                float (&scores)[COUNT], int first_column = 0) {
    const PlannedItem &item = cursor.item();
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r++) {
        const int query = query_and_head(p, 0, item.first_row + tile_row(r)).query;
        const KeyRange keys = visible_keys(p, item.request, query, query);
        const int first_key = cursor.block * BLOCK_KEYS + first_column;
        const u32 seen = columns_before(lesser(keys.end, item.keys.end) - first_key) &
                         ~columns_before(keys.first - first_key);
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++)
            if (!(seen >> i & 1))
                scores[accumulator_of(r, i)] = minus_infinity();
    }
}

template <int COUNT> KM_DEVICE float largest_score(const float (&scores)[COUNT], int r) {
    float largest[4]; // four chains, which do not wait for each other
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++)
        largest[i % 4] =
            i < 4 ? scores[accumulator_of(r, i)] : max_nan(largest[i % 4], scores[accumulator_of(r, i)]);
    float all = max_nan(max_nan(largest[0], largest[1]), max_nan(largest[2], largest[3]));
    all = max_nan(all, bits_float(shuffle_xor(float_bits(all), 1)));
    return max_nan(all, bits_float(shuffle_xor(float_bits(all), 2)));
}

template <int COUNT> KM_DEVICE void scale_row(float (&scores)[COUNT], int r, float factor) {
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++)
        scores[accumulator_of(r, i)] = mul_rn(scores[accumulator_of(r, i)], factor);
}

KM_DEVICE void round_weights(const Scores &exact, Weights &weights) {
#pragma unroll
    for (int i = 0; i < KEY_STEPS * 4; i++)
        weights[i / 4][i % 4] = narrow_pair<IN_DTYPE>(exact[2 * i], exact[2 * i + 1]);
}

// The online softmax of a thread's rows.
struct Softmax {
    OnlineSoftmax rows[THREAD_ROWS];
    float sum_factors[THREAD_ROWS]; // what the latest block asks the sums to be multiplied by
    float to_logit[THREAD_ROWS];    // for that block's scores

    KM_METHOD void raise_references(const ScoreScale<SOFTCAP> &scale, Scores &scores) {
        raise_references(scale, scores, [&](int r) { return largest_score(scores, r); });
    }

    // `largest_of(r)` is a row's largest score in the whole block.
    template <int COUNT, typename Largest>
    KM_METHOD void raise_references(const ScoreScale<SOFTCAP> &scale, float (&scores)[COUNT],
                                    Largest largest_of) {
        bool any_needs_rounding = false;
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++) {
            to_logit[r] = scale.to_logit;
            sum_factors[r] = rows[r].raise_reference(mul_rn(largest_of(r), to_logit[r]));
            any_needs_rounding |= rows[r].needs_rounded_logits();
        }
        if (__any_sync(~0u, any_needs_rounding)) {
#pragma unroll
            for (int r = 0; r < THREAD_ROWS; r++) {
                const bool rounds = rows[r].needs_rounded_logits();
                scale_row(scores, r, rounds ? to_logit[r] : 1.0f);
                to_logit[r] = rounds ? 1.0f : to_logit[r];
            }
        }
    }

    // Follows raise_references.
    template <int COUNT> KM_METHOD void replace_with_weights(float (&scores)[COUNT]) {
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++)
#pragma unroll
            for (int r = 0; r < THREAD_ROWS; r++)
                scores[accumulator_of(r, i)] = rows[r].add_key(scores[accumulator_of(r, i)], to_logit[r]);
    }

    // Returns the state so far, and starts from nothing if a segment has ended.
    KM_METHOD Softmax restart_if(bool segment_ended) {
        const Softmax before = *this;
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++)
            rows[r] = segment_ended ? OnlineSoftmax{} : rows[r];
        return before;
    }
};
