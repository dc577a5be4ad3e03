// Makes a stage's scores, and queues them until their values arrive.
#pragma once

#include "attention/portable/passes.cuh"

// A row's logits are its queued scores times a positive factor, which keeps their order. So where the scale
// is not positive, or the row has a bias, its logits themselves are queued, and the factor is 1.
struct QueueScale : ScoreScale<SOFTCAP> {
    using ScoreScale::ScoreScale;

    KM_METHOD bool queues_logits() const {
        return !(to_logit > 0.0f);
    }

    KM_METHOD float factor(bool biased = false) const {
        return biased || queues_logits() ? 1.0f : to_logit;
    }
};

KM_DEVICE bool is_biased(const km_key_span &span) {
    return IS_ADDITIVE && span.kind == KM_SPAN_BIASED;
}

// The mask's elements for a lane's scores.
using MaskElements = MaskElement[LANE_ROWS][WARP_GROUPS][ITEMS];

// No load depends on a condition of its own, so that all are in flight together.
template <typename Math>
KM_DEVICE void read_mask(const km_attention_params &p, int first_key, MaskElements &elements) {
    const auto read = [&](auto offset_of) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            const MaskElement *row = MaskRow(p, lane_row(r).mask).values;
            const int own_key = first_key + Math::key_of(0);
            for_each_item<WARP_GROUPS>([&](int group, int i) {
                elements[r][group][i] =
                    row[offset_of(own_key, group * FRAGMENT + Math::key_of(i) - Math::key_of(0))];
            });
        }
    };
    const i64 stride = p.mask.view.column_stride;
    if (stride == 1 && first_key + WARP_GROUPS * FRAGMENT <= p.bounds.keys)
        read([](int key, int further) { return i64(key) + further; });
    else
        read([&](int key, int further) { return lesser(key + further, p.bounds.keys - 1) * stride; });
}

// Caps, biases and hides the scores of WARP_GROUPS groups, from `first_key` on. Rows outside the pass get
// any.
template <typename Math>
KM_DEVICE void adjust_scores(const Pass &pass, const QueueScale &scale, int first_key,
                             const MaskElements &mask, Fragments<WARP_GROUPS> &scores) {
    const auto for_each_score = [&](int r, auto change) {
        for_each_item<WARP_GROUPS>([&](int group, int i) {
            change(scores[r][group][i], first_key + group * FRAGMENT + Math::key_of(i));
        });
    };
#pragma unroll
    for (int r = 0; r < LANE_ROWS; r++)
        for_each_score(r, [&](float &score, int) { score = scale.capped(score); });
    if (scale.queues_logits()) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            for_each_score(r, [&](float &score, int) { score = mul_rn(score, scale.to_logit); });
    }

    if (HAS_MASK && !pass.all_plain) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            const km_key_span span = lane_row(r).span;
            const float to_logit = is_biased(span) ? scale.factor() : 1.0f;
            for_each_item<WARP_GROUPS>([&](int group, int i) {
                float &score = scores[r][group][i];
                const float bias = bias_of(mask[r][group][i]);
                // A dtype's lowest value stays finite, so that a row of nothing else is an average.
                if (IS_ADDITIVE)
                    score = fma_rn(score, to_logit, max_nan(mul_rn(bias, LOG2_E), LOWEST_FLOAT));
                const int key = first_key + group * FRAGMENT + Math::key_of(i);
                score = hides(bias, span.floor) || key >= span.end ? minus_infinity() : score;
            });
        }
    } else if (first_key < pass.all.first || first_key + WARP_GROUPS * FRAGMENT > pass.all.end) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            const km_key_span span = lane_row(r).span;
            for_each_score(r, [&](float &score, int key) {
                score = key >= span.first && key < span.end ? score : minus_infinity();
            });
        }
    }
}

// The scores of the last BLOCK_KEYS keys, oldest first. Whenever a row's block starts at the front, the queue
// holds just that block, wherever the other rows' blocks start.
struct ScoreQueue {
    Fragments<BLOCK_GROUPS> scores = {};

    // Drops the oldest stage, and appends the one whose items are score_of(r, group, i).
    template <typename ScoreOf> KM_METHOD void push(ScoreOf score_of) {
        constexpr int STAYING = BLOCK_GROUPS - STAGE_GROUPS;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            for_each_item<BLOCK_GROUPS>([&](int group, int i) {
                scores[r][group][i] =
                    group < STAYING ? scores[r][group + STAGE_GROUPS][i] : score_of(r, group - STAYING, i);
            });
    }

    // Scores this warp's share of the stage whose keys start at `first_key`.
    template <typename Math>
    KM_METHOD void score_stage(const km_attention_params &p, const Pass &pass, const QueueScale &scale,
                               int first_key, const Stage &stage) {
        if (sharer_index() >= SCORERS)
            return;
        const int own_group = sharer_index() * WARP_GROUPS;
        Fragments<WARP_GROUPS> own = {};
        if (pass.warp_sees(first_key)) {
            MaskElements mask = {};
            if (HAS_MASK && !pass.all_plain)
                read_mask<Math>(p, first_key + own_group * FRAGMENT, mask);
            Math::add_scores(own, shared().queries + Queries::offset_of(warp_first_row(), 0),
                             stage.keys + Keys::offset_of(own_group * FRAGMENT, 0));
            adjust_scores<Math>(pass, scale, first_key + own_group * FRAGMENT, mask, own);
        } else {
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++)
                for_each_item<WARP_GROUPS>([&](int group, int i) { own[r][group][i] = minus_infinity(); });
        }
#if ROW_SHARERS > 1
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            for_each_item<WARP_GROUPS>([&](int group, int i) {
                exchanged(first_key, r, own_group + group).word[i] = float_bits(own[r][group][i]);
            });
#else
        push([&](int r, int group, int i) { return own[r][group][i]; });
#endif
    }

    // Follows score_stage and a barrier. Where warps share rows, only this queues the stage.
    KM_METHOD void collect_stage([[maybe_unused]] int first_key) {
#if ROW_SHARERS > 1
        push([&](int r, int group, int i) { return bits_float(exchanged(first_key, r, group).word[i]); });
#endif
    }

#if ROW_SHARERS > 1
    KM_DEVICE Packet &exchanged(int first_key, int r, int group) {
        return shared().scores[u32(first_key) / STAGE_KEYS % 2][row_warp_index()][group][r][lane_index()];
    }
#endif
};
