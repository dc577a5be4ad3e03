// The consumers' loop for MLA, whose 512 columns of sums need the registers of two warpgroups.
//
// The first consumer computes a block's weights and hands them to the second, thread to thread. Each then
// sums half of the columns. Only two stages fit, so a block is finished while the next one loads.
#pragma once

#include "attention/hopper/products.cuh"
#include "attention/hopper/store.cuh"

static_assert(CONSUMERS == 2);

struct Consumer {
    const km_attention_params &p;
    const int consumer;
    const ScoreScale<SOFTCAP> scale;
    BlockCursor cursor;
    Stage stage;
    Handover handover;
    QueryBuffer queries;
    Softmax softmax;
    Sums sums;

    KM_METHOD Consumer(const km_attention_params &p, int consumer) : p(p), consumer(consumer), scale(p) {}

    KM_DEVICE Packet &handed_over(int packet) {
        return shared_at<Packet>(HANDOVER_AT)[packet * 128 + threadIdx.x % 128];
    }

    KM_METHOD void make_weights(Stage keys, Weights &weights) {
        Scores scores;
        acquire(keys);
        start_scores(queries, 0, keys, scores);
        handover.wait_until_empty();
        finish_scores<0>(p, scale, cursor, queries, scores);
        softmax.raise_references(scale, scores);
        softmax.replace_with_weights(scores);
        round_weights(scores, weights);

#pragma unroll
        for (int k = 0; k < KEY_STEPS; k++)
            handed_over(k) = {{weights[k][0], weights[k][1], weights[k][2], weights[k][3]}};
        const OnlineSoftmax &first = softmax.rows[0], &last = softmax.rows[1];
        handed_over(KEY_STEPS) = {{float_bits(first.reference), float_bits(first.total),
                                   float_bits(last.reference), float_bits(last.total)}};
        barrier_arrive(handover.full());
    }

    KM_METHOD void receive_weights(Stage keys, Weights &weights) {
        acquire(keys);
        handover.wait_until_full();
#pragma unroll
        for (int k = 0; k < KEY_STEPS; k++) {
            const Packet packet = handed_over(k);
#pragma unroll
            for (int i = 0; i < 4; i++)
                weights[k][i] = packet.word[i];
        }
        const Packet states = handed_over(KEY_STEPS);
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++) {
            softmax.sum_factors[r] = softmax.rows[r].raise_reference(bits_float(states.word[2 * r]));
            softmax.rows[r].total = bits_float(states.word[2 * r + 1]);
        }
        barrier_arrive(handover.empty());
    }

    KM_METHOD void step() {
        Weights weights;
        if (consumer == 0)
            make_weights(stage, weights);
        else
            receive_weights(stage, weights);
        sums.rescale(softmax);
        start_sums(weights, address_of(stage) + consumer * SUM_COLUMNS / 64 * STAGE_CHUNK_BYTES, sums);
        wgmma_wait<0>();
        pin(sums.at);
        release(stage);
        stage = after(stage);
        handover.advance(1);
    }

    KM_METHOD void run_pass() {
        while (cursor.take_next_item()) {
            if (consumer == 0)
                queries.wait_until_full();
#pragma unroll 1
            for (;; cursor.block++) {
                step();
                if (cursor.ends_segment()) {
                    sums.close_segment(p, softmax.restart_if(true));
                    if (cursor.ends_item())
                        break;
                    sums.put_away(p);
                }
            }
            finish_item(p, cursor.item(), consumer * SUM_COLUMNS, sums);
            sums.forget_item();
        }
    }
};

KM_DEVICE void consume(const km_attention_params &p, int warp) {
    Consumer consumer(p, warp / 4);
    for_each_pass([&](u32) { consumer.run_pass(); });
}
