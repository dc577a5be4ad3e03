// The consumer that multiplies a short tile's weights by the values. Each warp takes a quarter of the
// columns.
#pragma once

#include "attention/hopper/short/operands.cuh"
#include "attention/hopper/store.cuh"

struct Summer {
    const km_attention_params &p;
    const int first_column;
    const ScoreScale<SOFTCAP> scale;
    BlockCursor cursor;
    Stage stage = {RINGS - 1};
    Handover handover;
    Softmax softmax;
    Sums sums;

    KM_METHOD Summer(const km_attention_params &p, int warp)
        : p(p), first_column(warp * SUM_COLUMNS), scale(p) {}

    KM_METHOD void receive_weights(Weights &weights) {
        Scores exact;
        handover.wait_until_full();
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++)
            softmax.sum_factors[r] =
                softmax.rows[r].raise_reference(mul_rn(maxima_of(handover, r).largest(), scale.to_logit));
#pragma unroll
        for (int fragment = 0; fragment < SCORE_FRAGMENTS; fragment++) {
            const Packet packet = handed_over(handover, fragment);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                exact[fragment * 4 + i] = bits_float(packet.word[i]);
                softmax.rows[i / 2].add_weight(exact[fragment * 4 + i]);
            }
        }
        barrier_arrive(handover.empty());
        handover.advance(HANDOVERS);
        round_weights(exact, weights);
    }

    // Each ldmatrix reads 16 columns of 16 keys.
    KM_METHOD void add_values(const Weights &weights, const u8 *values) {
#pragma unroll
        for (int step = 0; step < KEY_STEPS; step++)
#pragma unroll
            for (int column = 0; column < SUM_COLUMNS; column += 16) {
                const u32 place =
                    place_in_stage(lane_index() % 16, (first_column + column + lane_index() / 16 * 8) * 2);
                u32 words[4];
                load_matrices<4, true>(words, values + place + step * 16 * 128);
                mma_sync<IN_DTYPE, IN_DTYPE>(sums.at + column / 2, weights[step], words);
                mma_sync<IN_DTYPE, IN_DTYPE>(sums.at + column / 2 + 4, weights[step], words + 2);
            }
    }

    // Each ldmatrix reads 16 columns of 32 keys, and transposes pairs of codes. So a word holds two adjacent
    // columns of two keys, and one instruction takes the even columns and another the odd ones.
    KM_METHOD void add_codes(const Weights &weights, const u8 *values) {
#pragma unroll
        for (int step = 0; step < KEY_STEPS; step += 2)
#pragma unroll
            for (int column = 0; column < SUM_COLUMNS; column += 16) {
                u32 words[4];
                load_matrices<4, true>(words, values + place_in_stage(lane_index(), first_column + column) +
                                                  step * 16 * 128);
                float *own = sums.at + column / 2;
                float even[] = {own[0], own[4], own[2], own[6]}, odd[] = {own[1], own[5], own[3], own[7]};
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    u32 even_values[2], odd_values[2];
                    widen_codes(__byte_perm(words[2 * i], 0, 0x3120), even_values[0], odd_values[0]);
                    widen_codes(__byte_perm(words[2 * i + 1], 0, 0x3120), even_values[1], odd_values[1]);
                    mma_sync<IN_DTYPE, IN_DTYPE>(even, weights[step + i], even_values);
                    mma_sync<IN_DTYPE, IN_DTYPE>(odd, weights[step + i], odd_values);
                }
                own[0] = even[0], own[4] = even[1], own[2] = even[2], own[6] = even[3];
                own[1] = odd[0], own[5] = odd[1], own[3] = odd[2], own[7] = odd[3];
            }
    }

    KM_METHOD void add_block(const Weights &weights) {
        sums.rescale(softmax);
        stage.wait_until_full();
        const u8 *values = shared_memory() + stage.index * STAGE_BYTES;
        if constexpr (KEEPS_CODES)
            add_codes(weights, values);
        else
            add_values(weights, values);
        release(stage);
        stage = after(stage);
    }

    KM_METHOD void end_segment() {
        sums.close_segment(p, softmax.restart_if(true));
        if (cursor.ends_item()) {
            finish_item(p, cursor.item(), first_column, sums);
            sums.forget_item();
        } else {
            sums.put_away(p);
        }
#pragma unroll
        for (float &sum : sums.at)
            sum = 0.0f;
    }

    KM_METHOD void run_pass() {
        while (cursor.take_next_item()) {
            if constexpr (VALUES_IN_KEYS)
                stage = after(stage); // passes the queries
#pragma unroll 1
            for (; !cursor.is_past_item(); cursor.block++) {
                Weights weights;
                receive_weights(weights);
                add_block(weights);
                if (cursor.ends_segment())
                    end_segment();
            }
        }
    }
};
