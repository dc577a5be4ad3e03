// A consumer's scores for one block, and the softmax that turns them into weights.
//
// For j from 0, a thread holds columns 8j + 2 * (lane % 4) and the next one, of each of its rows.
#pragma once

#include "attention/hopper/items.cuh"
#include "primitives/wgmma.cuh"

constexpr int THREAD_KEYS = BLOCK_KEYS / 4, KEY_STEPS = BLOCK_KEYS / 16, HEAD_STEPS = (HEAD_SIZE + 15) / 16;

// The index among wgmma's accumulators of the i-th column that a thread holds of its row r.
KM_DEVICE constexpr int accumulator_of(int r, int i) {
    return i / 2 * 4 + r * 2 + i % 2;
}

using Scores = float[BLOCK_KEYS / 2];
using Weights = u32[KEY_STEPS][4]; // rounded, as wgmma's first operand

// Starts the product of a consumer's queries with a stage of keys, as one group of wgmma.
KM_DEVICE void start_scores(QueryBuffer buffer, int row_group, Stage stage, Scores &scores) {
    using Mma = Wgmma<BLOCK_KEYS, IN_DTYPE, IN_DTYPE>;
    const u64 queries = wgmma_descriptor(address_of(buffer) + row_group * 64 * 128, 16);
    const u64 keys = wgmma_descriptor(address_of(stage), 16);
    const auto at_step = [](u64 descriptor, int chunk_bytes, int k) {
        return moved(descriptor, (k / 4 * chunk_bytes + k % 4 * 32) / 16);
    };
    wgmma_begin();
    Mma::multiply_into_new(scores, queries, keys);
#pragma unroll
    for (int k = 1; k < HEAD_STEPS; k++)
        Mma::multiply(scores, at_step(queries, QUERY_CHUNK_BYTES, k), at_step(keys, STAGE_CHUNK_BYTES, k),
                      true);
    wgmma_commit();
}

// A bit for each of this thread's columns that lies before `column`.
KM_DEVICE u32 columns_before(int column) {
    column = clamped(column, 0, BLOCK_KEYS);
    const int count = column / 8 * 2 + clamped(column % 8 - int(threadIdx.x % 4 * 2), 0, 2);
    return u32((1ull << count) - 1);
}

KM_DEVICE void hide_unseen_keys(const km_attention_params &p, const BlockCursor &cursor, Scores &scores) {
    const PlannedItem &item = cursor.item();
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r++) {
        const int query = query_and_head(p, 0, item.first_row + tile_row(r)).query;
        const KeyRange keys = visible_keys(p, item.request, query, query);
        const int first_key = cursor.block * BLOCK_KEYS;
        const u32 seen = columns_before(lesser(keys.end, item.keys.end) - first_key) &
                         ~columns_before(keys.first - first_key);
#pragma unroll
        for (int i = 0; i < THREAD_KEYS; i++)
            if (!(seen >> i & 1))
                scores[accumulator_of(r, i)] = minus_infinity();
    }
}

KM_DEVICE float largest_score(const Scores &scores, int r) {
    float largest[4]; // four chains, which do not wait for each other
#pragma unroll
    for (int i = 0; i < THREAD_KEYS; i++)
        largest[i % 4] =
            i < 4 ? scores[accumulator_of(r, i)] : max_nan(largest[i % 4], scores[accumulator_of(r, i)]);
    float all = max_nan(max_nan(largest[0], largest[1]), max_nan(largest[2], largest[3]));
    all = max_nan(all, bits_float(shuffle_xor(float_bits(all), 1)));
    return max_nan(all, bits_float(shuffle_xor(float_bits(all), 2)));
}

KM_DEVICE void scale_row(Scores &scores, int r, float factor) {
#pragma unroll
    for (int i = 0; i < THREAD_KEYS; i++)
        scores[accumulator_of(r, i)] = mul_rn(scores[accumulator_of(r, i)], factor);
}

// Waits for a block's scores, caps them, and hides the keys that a row does not see. After an item's last
// block, which is never plain, it frees the queries.
template <int LATER_GROUPS>
KM_DEVICE void finish_scores(const km_attention_params &p, const ScoreScale<SOFTCAP> &scale,
                             const BlockCursor &cursor, QueryBuffer &queries, Scores &scores) {
    const bool is_plain = cursor.is_plain();
    wgmma_wait<LATER_GROUPS>();
    pin(scores);
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r++)
#pragma unroll
        for (int i = 0; i < THREAD_KEYS; i++)
            scores[accumulator_of(r, i)] = scale.capped(scores[accumulator_of(r, i)]);
    if (!is_plain) {
        if (cursor.ends_item()) {
            release(queries);
            queries.advance(QUERY_BUFFERS);
        }
        hide_unseen_keys(p, cursor, scores);
    }
}

// The online softmax of a thread's rows.
struct Softmax {
    OnlineSoftmax rows[THREAD_ROWS];
    float sum_factors[THREAD_ROWS]; // what the latest block asks the sums to be multiplied by
    float to_logit[THREAD_ROWS];    // for that block's scores

    KM_METHOD void raise_references(const ScoreScale<SOFTCAP> &scale, Scores &scores) {
        bool any_needs_rounding = false;
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++) {
            to_logit[r] = scale.to_logit;
            sum_factors[r] = rows[r].raise_reference(mul_rn(largest_score(scores, r), to_logit[r]));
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

    // Follows raise_references. It overwrites the scores.
    KM_METHOD void compute_weights(Scores &scores, Weights &weights) {
#pragma unroll
        for (int i = 0; i < THREAD_KEYS; i++)
#pragma unroll
            for (int r = 0; r < THREAD_ROWS; r++)
                scores[accumulator_of(r, i)] = rows[r].add_key(scores[accumulator_of(r, i)], to_logit[r]);
#pragma unroll
        for (int i = 0; i < KEY_STEPS * 4; i++)
            weights[i / 4][i % 4] =
                i % 2 < THREAD_ROWS ? narrow_pair<IN_DTYPE>(scores[2 * i], scores[2 * i + 1]) : 0;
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
