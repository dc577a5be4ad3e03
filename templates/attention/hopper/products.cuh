// A warpgroup's two products for one block, by wgmma: queries times keys, and weights times values.
#pragma once

#include "attention/hopper/sums.cuh"
#include "primitives/wgmma.cuh"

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
        for (int i = 0; i < BLOCK_KEYS / 4; i++)
            scores[accumulator_of(r, i)] = scale.capped(scores[accumulator_of(r, i)]);
    if (!is_plain) {
        if (cursor.ends_item()) {
            release(queries);
            queries.advance(1);
        }
        hide_unseen_keys(p, cursor, scores);
    }
}

// Starts the product with the values at `address`, as one group of wgmma.
KM_DEVICE void start_sums(Weights &weights, u32 address, Sums &sums) {
    const u64 values = wgmma_descriptor(address, STAGE_CHUNK_BYTES);
    pin(sums.at);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < KEY_STEPS; k++)
        Wgmma<SUM_COLUMNS, IN_DTYPE, IN_DTYPE>::multiply<1>(
            sums.at, weights[k], moved(values, k * 16 * 128 / 16), k > 0 || sums.segment_is_open);
    wgmma_commit();
    sums.segment_is_open = true;
}
