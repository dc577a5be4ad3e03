// Applies the definition in attention/numerics.cuh to a warp's rows, a stage at a time.
#pragma once

#include "attention/portable/scores.cuh"

template <typename Math> struct Softmax {
    OnlineSoftmax segment[LANE_ROWS];
    FoldedSoftmax folded[LANE_ROWS];
    Sums sums = {}, folded_sums;

    KM_METHOD Softmax() {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            for_each_item<VALUE_FRAGMENTS>([&](int fragment, int i) { folded_sum(r, fragment, i) = 0.0f; });
    }

    KM_METHOD float &folded_sum(int r, int fragment, int i) {
#if SPILLED_FRAGMENTS
        if (fragment < SPILLED_FRAGMENTS)
            return shared().folded_sums[r][fragment][threadIdx.x][i];
#endif
        return folded_sums[r][fragment][i];
    }

    // All lanes call this, and the next, with whether it applies to their r-th row.
    KM_METHOD void fold_segment(int r, bool applies) {
        const float total = segment[r].row_total(QUAD_STRIDE);
        if (!applies)
            return;
        const FoldFactors factors = folded[r].add_segment(segment[r].reference, total);
        segment[r] = {};
        for_each_item<VALUE_FRAGMENTS>([&](int fragment, int i) {
            folded_sum(r, fragment, i) = factors.fold(folded_sum(r, fragment, i), sums[r][fragment][i]);
            sums[r][fragment][i] = 0.0f;
        });
    }

    // Folds the last segment, and leaves the folded sums in `sums`.
    KM_METHOD void finish(int r) {
        fold_segment(r, true);
        for_each_item<VALUE_FRAGMENTS>(
            [&](int fragment, int i) { sums[r][fragment][i] = folded_sum(r, fragment, i); });
    }

    // Step 1, for the block that fills the queue.
    KM_METHOD void start_block(int r, bool applies, const ScoreQueue &queue, float to_logit) {
        float largest = minus_infinity();
        for_each_item<BLOCK_GROUPS>(
            [&](int group, int i) { largest = max_nan(largest, queue.scores[r][group][i]); });
#pragma unroll
        for (int distance = QUAD_STRIDE; distance < QUAD * QUAD_STRIDE; distance *= 2)
            largest = max_nan(largest, bits_float(shuffle_xor(float_bits(largest), distance)));
        if (!applies)
            return;
        const float factor = segment[r].raise_reference(mul_rn(largest, to_logit));
        for_each_item<VALUE_FRAGMENTS>(
            [&](int fragment, int i) { sums[r][fragment][i] = mul_rn(sums[r][fragment][i], factor); });
    }

    // Takes in the stage at the front of the queue, whose keys start at `first_key`.
    KM_METHOD void add_stage(const Pass &pass, const QueueScale &scale, int first_key,
                             const ScoreQueue &queue, const u8 *values) {
        const auto in_any_lane = [](bool holds) { return HAS_MASK ? warp_max(holds) != 0 : holds; };
        float to_logit[LANE_ROWS];
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            to_logit[r] = scale.factor(is_biased(lane_row(r).span));
            const bool starts_block = pass.row_starts<BLOCK_KEYS>(r, first_key);
            if (!in_any_lane(starts_block))
                continue;
            const bool starts_segment = pass.row_starts<KM_SEGMENT_KEYS>(r, first_key);
            if (in_any_lane(starts_segment))
                fold_segment(r, starts_segment);
            start_block(r, starts_block, queue, to_logit[r]);
        }
        if (pass.warp_sees(first_key))
            add_weights(queue, to_logit, values);
    }

    // Steps 2 and 3.
    KM_METHOD void add_weights(const ScoreQueue &queue, const float (&to_logit)[LANE_ROWS],
                               const u8 *values) {
        Weights weights[STAGE_GROUPS];
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            const bool rounds = segment[r].needs_rounded_logits();
            const float before = rounds ? to_logit[r] : 1.0f, after = rounds ? 1.0f : to_logit[r];
            for_each_item<STAGE_GROUPS>([&](int group, int i) {
                weights[group][r][i] = segment[r].add_key(mul_rn(queue.scores[r][group][i], before), after);
            });
        }
        // FP32's code is too long to repeat, so the groups move up to it in turn.
        constexpr int UNROLLED = IN_DTYPE == F32 ? 1 : STAGE_GROUPS;
#pragma unroll UNROLLED
        for (int group = 0; group < STAGE_GROUPS; group++) {
            Math::add_values(sums, weights[0], values + Values::offset_of(group * FRAGMENT, 0));
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++)
                for_each_item<STAGE_GROUPS - 1>(
                    [&](int later, int i) { weights[later][r][i] = weights[later + 1][r][i]; });
        }
    }
};
