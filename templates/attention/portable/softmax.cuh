// The arithmetic that defines attention's bits, for every tile shape and family of instructions.
//
// A row's logits are its scores times the scale, plus the mask's bias, in base 2. It takes its keys in groups
// of KM_KEY_GROUP from its first visible one, and keeps a reference logit. For each group in turn:
//   1. If the group's largest logit is more than HEADROOM above the reference, it becomes the reference, and
//      the sums are scaled down to match.
//   2. Each key's weight is 2^(logit - reference), rounded to the inputs' dtype.
//   3. The weights times the values are added to the sums, and the weights to the total.
// The output is the sums over the total. A hidden key has a logit of minus infinity, so a group of them
// changes nothing, and no step knows where a stage or a tile begins.
#pragma once

#include "attention/portable/passes.cuh"

// Weights reach 2^HEADROOM, which FP16 holds. In return the reference seldom moves after the first group.
constexpr float HEADROOM = 8.0f;
constexpr float LOG2_E = 1.44269504088896341f;

// Turns the scores of WARP_GROUPS groups, from `first_key` on, into logits. Rows outside the pass get any.
template <typename Math>
KM_DEVICE void make_logits(const km_attention_params &p, const Pass &pass, int first_key,
                           Fragments<WARP_GROUPS> &scores) {
    const auto for_each_item = [&](int r, auto change) {
#pragma unroll
        for (int group = 0; group < WARP_GROUPS; group++)
#pragma unroll
            for (int i = 0; i < ITEMS; i++)
                change(scores[r][group][i], first_key + group * FRAGMENT + Math::key_of(i));
    };
    if (pass.all_plain && first_key >= pass.all.first && first_key + WARP_GROUPS * FRAGMENT <= pass.all.end) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            for_each_item(r, [&](float &score, int) { score = mul_rn(score, p.scale); });
    } else if (pass.all_plain) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            const km_key_span span = lane_row(r).span;
            for_each_item(r, [&](float &score, int key) {
                score = key >= span.first && key < span.end ? mul_rn(score, p.scale) : minus_infinity();
            });
        }
    } else {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            const km_key_span span = lane_row(r).span;
            const MaskRow mask(p, lane_row(r).mask);
            for_each_item(r, [&](float &score, int key) {
                const float bias = key >= span.first && key < span.end ? mask.bias(key) : minus_infinity();
                // A dtype's lowest value stays finite, so that a row of nothing else is an average.
                const float term = IS_ADDITIVE ? max_nan(mul_rn(bias, LOG2_E), LOWEST_FLOAT) : 0.0f;
                score = hides(bias, span.floor) ? minus_infinity() : fma_rn(score, p.scale, term);
            });
        }
    }
}

KM_DEVICE float largest_of(const float (&items)[ITEMS]) {
    return max_nan(max_nan(items[0], items[1]), max_nan(items[2], items[3]));
}

// The running state of a warp's rows.
template <typename Math> struct Softmax {
    Sums sums = {};
    float references[LANE_ROWS];

    KM_METHOD Softmax() {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            references[r] = LOWEST_FLOAT;
    }

    KM_METHOD bool outgrows(int r, float logit) const {
        return add_rn(logit, -references[r]) > HEADROOM;
    }

    // Step 1. Rows that keep their reference are multiplied by exactly 1.
    KM_METHOD void move_reference(int r, const float (&logits)[ITEMS]) {
        float largest = largest_of(logits);
#pragma unroll
        for (int distance = QUAD_STRIDE; distance < QUAD * QUAD_STRIDE; distance *= 2)
            largest = max_nan(largest, bits_float(shuffle_xor(float_bits(largest), distance)));
        const float reference = outgrows(r, largest) ? largest : references[r];
        const float factor = exp2_unit(add_rn(references[r], -reference));
        references[r] = reference;
#pragma unroll
        for (int fragment = 0; fragment <= TOTAL; fragment++)
#pragma unroll
            for (int i = 0; i < ITEMS; i++)
                sums[r][fragment][i] = mul_rn(sums[r][fragment][i], factor);
    }

    // One vote shows whether step 1 has anything to do for any of a stage's keys.
    KM_METHOD bool any_outgrows(const Fragments<GROUPS> &logits) const {
        bool any = false;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            float largest = largest_of(logits[r][0]);
#pragma unroll
            for (int group = 1; group < GROUPS; group++)
                largest = max_nan(largest, largest_of(logits[r][group]));
            any |= outgrows(r, largest);
        }
        return warp_max(any);
    }

    KM_METHOD void add_groups(const Fragments<GROUPS> &logits, const u8 *values, bool may_move) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            if (may_move) {
#pragma unroll
                for (int r = 0; r < LANE_ROWS; r++)
                    move_reference(r, logits[r][group]);
            }
            Weights weights;
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++)
#pragma unroll
                for (int i = 0; i < ITEMS; i++)
                    weights[r][i] = exp2_unit(add_rn(logits[r][group][i], -references[r]));
            Math::add_values(sums, weights, values + Values::offset_of(group * FRAGMENT, 0));
        }
    }

    KM_METHOD void add_stage(const Fragments<GROUPS> &logits, const u8 *values) {
        const bool may_move = any_outgrows(logits);
        // A copy without branches lets the groups overlap. Only a short 16-bit tile has the registers.
        if (SHARED_ROWS && IN_DTYPE != F32 && !may_move)
            add_groups(logits, values, false);
        else
            add_groups(logits, values, may_move);
    }

    KM_METHOD float total(int r) const {
        return sums[r][TOTAL][0];
    }

    // A row that sees no key gives zeros. Adding 0 removes a zero's sign, which hidden values could decide.
    KM_METHOD void finish(int r, Outputs &outputs) const {
        const float reciprocal = total(r) == 0.0f ? 0.0f : div_rn(1.0f, total(r));
#pragma unroll
        for (int fragment = 0; fragment < VALUE_FRAGMENTS; fragment++)
#pragma unroll
            for (int i = 0; i < ITEMS; i++)
                outputs[fragment][i] = fma_rn(sums[r][fragment][i], reciprocal, 0.0f);
    }
};
