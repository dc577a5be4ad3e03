// The arithmetic that defines attention's bits, for every kernel.
//
// A row is one query of one head. Its score with a key is their dot product, added in order into FP32, and
// its logit is the score times the scale, in base 2. Keys are counted from the start of their sequence, in
// *blocks* of BLOCK_KEYS and *segments* of KM_SEGMENT_KEYS.
//
// Each segment is an online softmax that starts from nothing. For each of its blocks in turn:
//   1. The reference becomes the largest logit so far, and the total and the sums are scaled down to match.
//   2. Each key's weight, 2^(logit - reference), is added to the total. Four lanes hold a row's keys, and
//      each adds its own, in order, to a total of its own.
//   3. The weights are rounded to the query's dtype, and their products with the values are added to the
//      sums, in order, by the matrix unit.
// The segments are then folded together from first to last, and the output is the sums over the total.
//
// Since no segment depends on another, a decode can spread them over the GPU while a prefill walks them in
// turn, and both get the same bits. A hidden key has a score of minus infinity, so a hidden block or segment
// changes nothing, and a kernel may skip it.
#pragma once

#include "attention/floats.cuh"
#include "attention/params.h"

KM_CONSTANT(IN_DTYPE);   // of query and out
KM_CONSTANT(HEAD_SIZE);  // the columns of query and key
KM_CONSTANT(VALUE_SIZE); // the columns of value and out

constexpr int BLOCK_KEYS = KM_BLOCK_KEYS(HEAD_SIZE, VALUE_SIZE);
constexpr int SEGMENT_BLOCKS = KM_SEGMENT_KEYS / BLOCK_KEYS;

// What turns scores into logits. An FP8 cache's codes are widened exactly, and its key scale applies here.
template <bool HAS_SOFTCAP> struct ScoreScale {
    float to_logit;
    float to_exponent; // with a softcap: makes a score the x of tanh = 1 - 2 / (2^x + 1)

    KM_METHOD ScoreScale(const km_attention_params &p) {
        const float scale = p.key_scale ? mul_rn(p.scale, *p.key_scale) : p.scale;
        to_logit = HAS_SOFTCAP ? p.softcap : scale;
        to_exponent = mul_rn(scale, p.two_over_softcap);
    }

    // Replaces a score before any key is hidden.
    KM_METHOD float capped(float score) const {
        if (!HAS_SOFTCAP)
            return score;
        return fma_rn(reciprocal_unit(add_rn(exp2_unit(mul_rn(score, to_exponent)), 1.0f)), -2.0f, 1.0f);
    }
};

// One lane's state of one row in one segment.
struct OnlineSoftmax {
    float reference = LOWEST_FLOAT, total = 0.0f;

    // Step 1. Returns the factor for the sums.
    KM_METHOD float raise_reference(float largest_logit) {
        const float raised = max_nan(reference, largest_logit);
        const float factor = exp2_unit(add_rn(reference, -raised));
        reference = raised;
        total = mul_rn(total, factor);
        return factor;
    }

    // The reference is a rounded logit, while step 2 does not round its own. Once the logits are this large,
    // that difference could overflow a weight, so step 2 takes them rounded, with a scale of 1.
    KM_METHOD bool needs_rounded_logits() const {
        return reference > 0x1p16f || reference < -0x1p16f;
    }

    // Step 2. Returns the weight.
    KM_METHOD float add_key(float score, float to_logit) {
        const float weight = exp2_unit(fma_rn(score, to_logit, -reference));
        add_weight(weight);
        return weight;
    }

    KM_METHOD void add_weight(float weight) {
        total = add_rn(total, weight);
    }

    // The row's total, in each of the four lanes, which are `stride` apart.
    KM_METHOD float row_total(int stride) const {
        const float pair = add_rn(total, bits_float(shuffle_xor(float_bits(total), stride)));
        return add_rn(pair, bits_float(shuffle_xor(float_bits(pair), 2 * stride)));
    }
};

// How one more segment's sums join those of the segments before it.
struct FoldFactors {
    float earlier, added;

    KM_METHOD float fold(float earlier_sum, float added_sum) const {
        return fma_rn(added_sum, added, mul_rn(earlier_sum, earlier));
    }
};

// A row's state over all the segments that have been folded. Folding the first one only copies its sums.
struct FoldedSoftmax {
    float reference = LOWEST_FLOAT, total = 0.0f;

    KM_METHOD FoldFactors add_segment(float segment_reference, float segment_total) {
        const float raised = max_nan(reference, segment_reference);
        const FoldFactors factors = {exp2_unit(add_rn(reference, -raised)),
                                     exp2_unit(add_rn(segment_reference, -raised))};
        reference = raised;
        total = factors.fold(total, segment_total);
        return factors;
    }

    // What the folded sums are multiplied by. A sink is one last segment, whose only key has a value of zero.
    KM_METHOD float output_factor(const km_attention_params &p, int head) const {
        FoldedSoftmax all = *this;
        float factor = p.value_scale ? *p.value_scale : 1.0f;
        if (p.sinks)
            factor = mul_rn(factor, all.add_segment(mul_rn(sink_of(p, head), LOG2_E), 1.0f).earlier);
        return all.total == 0.0f ? 0.0f : mul_rn(factor, reciprocal_unit(all.total));
    }

    // The natural logarithm of the softmax's denominator, from which a backward pass recomputes the weights.
    KM_METHOD float log_sum(const km_attention_params &p, int head) const {
        FoldedSoftmax all = *this;
        if (p.sinks)
            all.add_segment(mul_rn(sink_of(p, head), LOG2_E), 1.0f);
        return mul_rn(add_rn(all.reference, log2_unit(all.total)), LN_2);
    }

    KM_DEVICE float sink_of(const km_attention_params &p, int head) {
        if (p.sink_dtype == F32)
            return static_cast<const float *>(p.sinks)[head * p.sink_stride];
        const u16 bits = static_cast<const u16 *>(p.sinks)[head * p.sink_stride];
        return p.sink_dtype == F16 ? widen<F16>(bits) : widen<BF16>(bits);
    }
};

// An output before it is rounded. Adding 0 removes a zero's sign, which hidden values could decide.
KM_DEVICE float output_of(float folded_sum, float output_factor) {
    return fma_rn(folded_sum, output_factor, 0.0f);
}
