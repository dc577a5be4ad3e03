// The consumers' loop where each has rows of its own.
//
// A step starts one block's scores and the previous block's product with its values, and runs the softmax of
// the first while the tensor cores finish the second. The two blocks may belong to different items, so the
// pipeline never drains between them. Consumers take turns to start their products, which puts each one's
// softmax under the others' products too.
#pragma once

#include "attention/hopper/products.cuh"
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
    Stage keys, values; // of the current block, and of the previous one
    QueryBuffer queries;
    Softmax softmax;
    Sums sums;

    // The previous block, whose weights wait for their product.
    Weights weights = {};
    u32 has_previous = false, previous_ends_segment = true;

    KM_METHOD Consumer(const km_attention_params &p, int consumer) : p(p), consumer(consumer), scale(p) {
        if (consumer == CONSUMERS - 1)
            pass_turn(consumer);
    }

    // The other consumers' turns come after the first one's, which has waited for their stages too.
    KM_METHOD void acquire_in_turn(Stage stage) const {
        if (consumer == 0 || WIDENS)
            acquire(stage);
    }

    // Ends this consumer's turn.
    KM_METHOD void start_previous_product() {
        sums.rescale(softmax);
        acquire_in_turn(values);
        start_sums(weights, address_of(values), sums);
        pass_turn(consumer);
    }

    KM_METHOD void finish_previous_product() {
        wgmma_wait<0>();
        pin(sums.at);
        release(values, has_previous);
        keys = after(values);
        values = after(keys);
    }

    // Returns the softmax as the previous block left it.
    KM_METHOD Softmax step() {
        acquire_in_turn(keys);
        wait_for_turn(consumer);
        Scores scores;
        wgmma_wait<0>(); // nothing is pending, but ptxas loses track of that and would wait for the scores
        pin(sums.at);
        start_scores(queries, consumer, keys, scores);
        start_previous_product();
        const Softmax previous = softmax.restart_if(previous_ends_segment);
        finish_scores<1>(p, scale, cursor, queries, scores);
        release(keys);
        softmax.raise_references(scale, scores);
        finish_previous_product();
        softmax.replace_with_weights(scores);
        round_weights(scores, weights);
        return previous;
    }

    KM_METHOD Softmax last_step() {
        wait_for_turn(consumer);
        start_previous_product();
        finish_previous_product();
        return softmax;
    }

    // The first step has no previous block. It multiplies by its keys instead, under the softmax, and drops
    // the result: ptxas would serialise a wgmma that is conditional.
    KM_METHOD void run_pass() {
        has_previous = false;
        previous_ends_segment = true;
#pragma unroll 1
        for (bool has_current = true; has_current;) {
            const u32 previous_item = cursor.position.index;
            const bool previous_ends_item = cursor.is_past_item();
            const bool finishes_item = previous_ends_item && has_previous;
            if (previous_ends_item) {
                has_current = cursor.take_next_item();
                if (has_current)
                    queries.wait_until_full();
                else if (!has_previous)
                    return;
                if (!has_current || !has_previous)
                    values = keys;
            }

            Softmax closed;
            u32 closes_segment = true;
            if (!has_current) {
                closed = last_step();
            } else {
                // A branch that is taken costs some 50 cycles, so this inner loop has few.
#pragma unroll 1
                do {
                    closes_segment = previous_ends_segment;
                    closed = step();
                    has_previous = true;
                    previous_ends_segment = cursor.ends_segment();
                    cursor.block++;
                } while (!(closes_segment | cursor.is_past_item()));
            }
            if (!closes_segment)
                continue;
            sums.close_segment(p, closed);
            if (finishes_item)
                finish_item(p, listed_item(previous_item), 0, sums);
            if (previous_ends_item)
                sums.forget_item();
            else
                sums.put_away(p);
        }
    }
};

KM_DEVICE void consume(const km_attention_params &p, int warp) {
    Consumer consumer(p, warp / 4);
    for_each_pass([&](u32) { consumer.run_pass(); });
}
