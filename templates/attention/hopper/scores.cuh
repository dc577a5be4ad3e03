// A consumer's scores for one block, and the softmax that turns them into weights.
//
// For j from 0, a thread holds columns 8j + 2 * (lane % 4) and the next one, of each of its rows.
#pragma once

#include "attention/hopper/items.cuh"
#include "primitives/mma_sync.cuh"
#include "primitives/wgmma.cuh"

constexpr int THREAD_KEYS = BLOCK_KEYS / 4, KEY_STEPS = BLOCK_KEYS / 16, HEAD_STEPS = (HEAD_SIZE + 15) / 16;

// The index among wgmma's accumulators of the i-th column that a thread holds of its row r.
KM_DEVICE constexpr int accumulator_of(int r, int i) {
    return i / 2 * 4 + r * 2 + i % 2;
}

using Scores = float[BLOCK_KEYS / 2];
using Weights = u32[KEY_STEPS][4]; // rounded, as wgmma's first operand

// A consumer's rows of the current item's queries.
struct Queries {
    QueryBuffer buffer;
    u32 fragments[QUERY_IN_REGISTERS ? HEAD_STEPS : 1][4];

    KM_METHOD void start_item(int row_group) {
        buffer.wait_until_full();
        if constexpr (QUERY_IN_REGISTERS) {
            const u32 lane = fresh(threadIdx.x) % 32,
                      row = row_group * 64 + threadIdx.x / 32 % 4 * 16 + lane % 16;
#pragma unroll
            for (int k = 0; k < HEAD_STEPS; k++)
                load_matrices<4, false>(
                    fragments[k], shared_at<u8>(offset_of(buffer) + k / 4 * QUERY_CHUNK_BYTES +
                                                swizzled<128>(row * 128 + k % 4 * 32 + lane / 16 * 16)));
            hand_back();
        }
    }

    // Call this once the item's last scores are complete.
    KM_METHOD void end_item() {
        if constexpr (!QUERY_IN_REGISTERS)
            hand_back();
    }

    KM_METHOD void hand_back() {
        __syncwarp();
        release(buffer);
        buffer.advance(QUERY_BUFFERS);
    }

    // Starts the product with a stage of keys, as one group of wgmma.
    KM_METHOD void start_scores(int row_group, Stage stage, Scores &scores) const {
        using Mma = Wgmma<BLOCK_KEYS, IN_DTYPE, IN_DTYPE>;
        const u64 keys = wgmma_descriptor(address_of(stage), 16);
        const u64 queries =
            wgmma_descriptor(shared_address(shared_memory()) + offset_of(buffer) + row_group * 64 * 128, 16);
        const auto at_step = [](u64 descriptor, int chunk_bytes, int k) {
            return moved(descriptor, (k / 4 * chunk_bytes + k % 4 * 32) / 16);
        };
        const auto query_step = [&](int k) -> decltype(auto) {
            if constexpr (QUERY_IN_REGISTERS)
                return (fragments[k]);
            else
                return at_step(queries, QUERY_CHUNK_BYTES, k);
        };
        wgmma_begin();
        Mma::multiply_into_new(scores, query_step(0), keys);
#pragma unroll
        for (int k = 1; k < HEAD_STEPS; k++)
            Mma::multiply(scores, query_step(k), at_step(keys, STAGE_CHUNK_BYTES, k), true);
        wgmma_commit();
    }
};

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

// Waits for a block's scores, caps them, and hides the keys that a row does not see.
template <int LATER_GROUPS>
KM_DEVICE void finish_scores(const km_attention_params &p, const ScoreScale<SOFTCAP> &scale,
                             const BlockCursor &cursor, Queries &queries, Scores &scores) {
    const bool is_plain = cursor.is_plain();
    wgmma_wait<LATER_GROUPS>();
    pin(scores);
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r++)
#pragma unroll
        for (int i = 0; i < THREAD_KEYS; i++)
            scores[accumulator_of(r, i)] = scale.capped(scores[accumulator_of(r, i)]);
    if (!is_plain) {
        if (cursor.ends_item())
            queries.end_item();
        hide_unseen_keys(p, cursor, scores);
    }
}

// The online softmax of a thread's rows.
struct Softmax {
    OnlineSoftmax rows[THREAD_ROWS];
    float sum_factors[THREAD_ROWS]; // what the latest block asks the sums to be multiplied by

    // Replaces the scores with their weights, not yet rounded. It takes a row at a time, so that the second
    // one's maximum is found while the first one's exponentials keep the special function unit busy.
    // `before_last_weights` runs once all references are known.
    template <typename Hook>
    KM_METHOD void add_block(const ScoreScale<SOFTCAP> &scale, Scores &scores, Hook before_last_weights) {
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++) {
            float to_logit = scale.to_logit;
            sum_factors[r] = rows[r].raise_reference(mul_rn(largest_score(scores, r), to_logit));
            const bool rounds = rows[r].needs_rounded_logits();
            if (__any_sync(~0u, rounds)) {
                scale_row(scores, r, rounds ? to_logit : 1.0f);
                to_logit = rounds ? 1.0f : to_logit;
            }
            if (r == THREAD_ROWS - 1)
                before_last_weights();
#pragma unroll
            for (int i = 0; i < THREAD_KEYS; i++)
                scores[accumulator_of(r, i)] = rows[r].add_key(scores[accumulator_of(r, i)], to_logit);
        }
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

KM_DEVICE void round_weights(const Scores &scores, Weights &weights) {
#pragma unroll
    for (int i = 0; i < KEY_STEPS * 4; i++)
        weights[i / 4][i % 4] =
            i % 2 < THREAD_ROWS ? narrow_pair<IN_DTYPE>(scores[2 * i], scores[2 * i + 1]) : 0;
}
