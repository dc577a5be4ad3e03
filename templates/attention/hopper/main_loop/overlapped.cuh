// The consumers' loop where each has rows of its own.
//
// A step starts one block's scores and the previous block's product with its values, and runs the softmax of
// the first while the tensor cores finish the second. The two blocks may belong to different items, so the
// pipeline never drains between them. Consumers take turns to start their products, which puts each one's
// softmax under the others' products too.
#pragma once

#include "attention/hopper/store.cuh"

constexpr int FIRST_TURN_BARRIER = 2;

KM_DEVICE void wait_for_turn(int consumer) {
    if constexpr (CONSUMERS > 1)
        wait_for_signal(FIRST_TURN_BARRIER + consumer);
}

KM_DEVICE void pass_turn(int consumer) {
    if constexpr (CONSUMERS > 1)
        signal_warpgroup(FIRST_TURN_BARRIER + (consumer + 1) % CONSUMERS);
}

struct Consumer {
    const km_attention_params &p;
    const int consumer;
    const ScoreScale<SOFTCAP> scale;
    BlockCursor cursor;
    Stage stage;
    Queries queries;
    Softmax softmax;
    Sums sums;

    // The previous block, whose weights wait for their product.
    Weights weights = {};
    bool has_previous = false, previous_ends_segment = false, previous_ends_item = false;
    u32 previous_item = 0;

    KM_METHOD Consumer(const km_attention_params &p, int consumer) : p(p), consumer(consumer), scale(p) {
        if (consumer == CONSUMERS - 1)
            pass_turn(consumer);
    }

    // Ends this consumer's turn.
    KM_METHOD void start_previous_product(Stage values) {
        sums.prepare(p, softmax);
        values.wait_until_full();
        sums.start_product(weights, address_of(values));
        pass_turn(consumer);
        if (previous_ends_segment)
            sums.close_segment(softmax);
    }

    // The first step has no previous block. It multiplies by its keys instead, under the softmax, and drops
    // the result: ptxas would serialise a wgmma that is conditional.
    KM_METHOD void step() {
        if (cursor.starts_item)
            queries.start_item(consumer);
        const Stage keys = take_next(stage), values = has_previous ? take_next(stage) : keys;
        keys.wait_until_full();
        wait_for_turn(consumer);
        Scores scores;
        queries.start_scores(consumer, keys, scores);
        start_previous_product(values);
        sums.segment_is_open &= has_previous;

        const bool is_plain = is_plain_block(cursor);
        wgmma_wait<1>();
        pin(scores);
        release(keys);
        if (cursor.ends_item())
            queries.end_item();
        softmax.add_block(p, scale, cursor, is_plain, scores);
        pin(scores);

        // This passes at once. Its branch keeps ptxas from moving the next wait ahead of the softmax.
        if (has_previous)
            values.wait_until_full();
        wgmma_wait<0>();
        pin(sums.at);
        if (has_previous)
            release(values);
        round_weights(scores, weights);
    }

    KM_METHOD void last_step() {
        const Stage values = take_next(stage);
        wait_for_turn(consumer);
        start_previous_product(values);
        wgmma_wait<0>();
        pin(sums.at);
        release(values);
    }

    KM_METHOD void run_pass() {
#pragma unroll 1
        do {
            const bool has_current = cursor.advance();
            if (has_current)
                step();
            else if (has_previous)
                last_step();
            if (previous_ends_item)
                finish_item(p, listed_item(previous_item), 0, sums);
            has_previous = has_current;
            previous_item = cursor.position.index;
            previous_ends_segment = has_current && cursor.ends_segment();
            previous_ends_item = has_current && cursor.ends_item();
        } while (has_previous);
    }
};
