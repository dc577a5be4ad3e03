// The consumers' loop for MLA, whose 512 columns of sums need the registers of two warpgroups.
//
// The first consumer computes a block's weights and hands them to the second, thread to thread. Each then
// sums half of the columns. Only two stages fit, so a block is finished while the next one loads.
#pragma once

#include "attention/hopper/store.cuh"

static_assert(CONSUMERS == 2);

enum { HANDOVER_FULL = 2, HANDOVER_EMPTY }; // named barriers

struct Consumer {
    const km_attention_params &p;
    const int consumer;
    const ScoreScale<SOFTCAP> scale;
    BlockCursor cursor;
    Stage stage;
    Queries queries;
    Softmax softmax;
    Sums sums;

    KM_METHOD Consumer(const km_attention_params &p, int consumer) : p(p), consumer(consumer), scale(p) {
        if (consumer == 1)
            signal_warpgroup(HANDOVER_EMPTY);
    }

    KM_DEVICE Packet &handover(int packet) {
        return shared_at<Packet>(HANDOVER_AT)[packet * 128 + threadIdx.x % 128];
    }

    KM_METHOD void compute_weights(Stage keys, Weights &weights) {
        if (cursor.starts_item)
            queries.start_item(0);
        Scores scores;
        keys.wait_until_full();
        queries.start_scores(0, keys, scores);
        const bool is_plain = is_plain_block(cursor);
        wait_for_signal(HANDOVER_EMPTY);
        wgmma_wait<0>();
        pin(scores);
        if (cursor.ends_item())
            queries.end_item();
        softmax.add_block(p, scale, cursor, is_plain, scores);
        round_weights(scores, weights);

#pragma unroll
        for (int k = 0; k < KEY_STEPS; k++)
            handover(k) = {{weights[k][0], weights[k][1], weights[k][2], weights[k][3]}};
        const OnlineSoftmax &first = softmax.rows[0], &last = softmax.rows[THREAD_ROWS - 1];
        handover(KEY_STEPS) = {{float_bits(first.reference), float_bits(first.total),
                                float_bits(last.reference), float_bits(last.total)}};
        signal_warpgroup(HANDOVER_FULL);
    }

    KM_METHOD void receive_weights(Stage keys, Weights &weights) {
        keys.wait_until_full();
        wait_for_signal(HANDOVER_FULL);
#pragma unroll
        for (int k = 0; k < KEY_STEPS; k++) {
            const Packet packet = handover(k);
#pragma unroll
            for (int i = 0; i < 4; i++)
                weights[k][i] = packet.word[i];
        }
        const Packet states = handover(KEY_STEPS);
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++) {
            softmax.sum_factors[r] = softmax.rows[r].raise_reference(bits_float(states.word[2 * r]));
            softmax.rows[r].total = bits_float(states.word[2 * r + 1]);
        }
        signal_warpgroup(HANDOVER_EMPTY);
    }

    KM_METHOD void run_pass() {
        while (cursor.advance()) {
            const Stage keys = take_next(stage);
            if (!sums.segment_is_open) // folding needs no weights, so it can run while the stage loads
                sums.prepare(p, softmax);
            Weights weights;
            if (consumer == 0)
                compute_weights(keys, weights);
            else
                receive_weights(keys, weights);
            if (sums.segment_is_open)
                sums.prepare(p, softmax);
            sums.start_product(weights, address_of(keys) + consumer * SUM_COLUMNS / 64 * STAGE_CHUNK_BYTES);
            if (cursor.ends_segment())
                sums.close_segment(softmax);
            wgmma_wait<0>();
            pin(sums.at);
            release(keys);
            if (cursor.ends_item())
                finish_item(p, cursor.item(), consumer * SUM_COLUMNS, sums);
        }
    }
};
