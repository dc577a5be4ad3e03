// The consumer that makes a short tile's scores and weights. Each warp holds all the queries in registers,
// and takes a quarter of a block's keys.
//
// From FP8 codes, ldmatrix gives a lane four adjacent columns, where mma.sync expects two pairs that lie 8
// apart. The queries are read in the same order. That changes no bit, as one instruction adds its 16 products
// all at once.
#pragma once

#include "attention/hopper/short/operands.cuh"

struct Scorer {
    static constexpr int FRAGMENTS = SCORE_FRAGMENTS / 4; // of one warp
    static constexpr int STEPS_IN_LOAD = KEEPS_CODES ? 4 : 2;
    using OwnScores = float[FRAGMENTS * 4];

    const km_attention_params &p;
    const int warp, first_fragment;
    const ScoreScale<SOFTCAP> scale;
    BlockCursor cursor;
    Stage stage;
    Handover handover;
    Softmax softmax;
    u32 queries[HEAD_STEPS][4];

    KM_METHOD Scorer(const km_attention_params &p, int warp)
        : p(p), warp(warp), first_fragment(warp * FRAGMENTS), scale(p) {}

    KM_METHOD void read_queries() {
        stage.wait_until_full();
#pragma unroll
        for (int step = 0; step < HEAD_STEPS; step++)
#pragma unroll
            for (int word = 0; word < 4; word++) {
                const int column =
                    step % 4 * 16 + word / 2 * PAIR_DISTANCE + lane_index() % 4 * LANE_DISTANCE;
                queries[step][word] =
                    *shared_at<u32>(stage.index * STAGE_BYTES + step / 4 * QUERY_CHUNK_BYTES +
                                    word % 2 * 8 * 128 + swizzled<128>(lane_index() / 4 * 128 + column * 2));
            }
        release(stage);
        stage = after(stage);
    }

    KM_METHOD void multiply(OwnScores &scores) const {
        const u8 *keys = shared_memory() + stage.index * STAGE_BYTES + first_fragment * 8 * 128;
#pragma unroll
        for (int first = 0; first < HEAD_STEPS; first += STEPS_IN_LOAD) {
            const int byte = first / STEPS_IN_LOAD * 64;
            const u8 *row = keys + byte / 128 * STAGE_CHUNK_BYTES +
                            place_in_stage(lane_index() % 8, byte % 128 + lane_index() / 8 * 16);
            u32 words[FRAGMENTS][4];
#pragma unroll
            for (int fragment = 0; fragment < FRAGMENTS; fragment++)
                load_matrices<4, false>(words[fragment], row + fragment * 8 * 128);
#pragma unroll
            for (int i = 0; i < STEPS_IN_LOAD && first + i < HEAD_STEPS; i++)
#pragma unroll
                for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
                    u32 step_keys[2];
                    if constexpr (KEEPS_CODES)
                        widen_codes(words[fragment][i], step_keys[0], step_keys[1]);
                    else
                        step_keys[0] = words[fragment][2 * i], step_keys[1] = words[fragment][2 * i + 1];
                    mma_sync<IN_DTYPE, IN_DTYPE>(scores + fragment * 4, queries[first + i], step_keys);
                }
        }
    }

    KM_METHOD void make_scores(OwnScores &scores) {
        stage.wait_until_full();
        multiply(scores);
        release(stage, !VALUES_IN_KEYS);
        stage = after(stage);
#pragma unroll
        for (float &score : scores)
            score = scale.capped(score);
        if (!cursor.is_plain())
            hide_unseen_keys(p, cursor, scores, first_fragment * 8);
    }

    // The summer adds up the totals, since a lane must add all its weights in order.
    KM_METHOD void hand_over_weights(OwnScores &scores) {
        const float largest[] = {largest_score(scores, 0), largest_score(scores, 1)};
        handover.wait_until_empty();
        if (lane_index() % 4 < THREAD_ROWS)
            maxima_of(handover, lane_index() % 4).of_warp[warp] = lane_index() % 4 ? largest[1] : largest[0];
        sync_warpgroup(1);
        softmax.raise_references(scale, scores, [&](int r) { return maxima_of(handover, r).largest(); });
        softmax.replace_with_weights(scores);
        softmax.restart_if(cursor.ends_segment());
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
            Packet packet;
#pragma unroll
            for (int i = 0; i < 4; i++)
                packet.word[i] = float_bits(scores[fragment * 4 + i]);
            handed_over(handover, first_fragment + fragment) = packet;
        }
        barrier_arrive(handover.full());
        handover.advance(HANDOVERS);
    }

    KM_METHOD void run_pass() {
        while (cursor.take_next_item()) {
            read_queries();
#pragma unroll 1
            for (; !cursor.is_past_item(); cursor.block++) {
                OwnScores scores = {};
                make_scores(scores);
                hand_over_weights(scores);
            }
        }
    }
};
