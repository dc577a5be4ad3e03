// The router of a mixture of experts: from a token's logits to its k experts and their weights. A team of
// one warp holds a token in registers, so the kernel needs no shared memory and no barrier.
#include "rows/shared/softmax.cuh"
#include "rows/teams/team.cuh"

KM_CONSTANT(EXPERTS); // the length of a row
KM_CONSTANT(GROUPS);  // equal groups of adjacent experts, at most 32; 1 if the choice is not limited by group

// Each group has a power of two of adjacent lanes, which take its experts round-robin.
constexpr u32 GROUP_SIZE = EXPERTS / GROUPS;
constexpr u32 GROUP_LANES = KM_WARP / (GROUPS > 16  ? 32
                                       : GROUPS > 8 ? 16
                                       : GROUPS > 4 ? 8
                                       : GROUPS > 2 ? 4
                                                    : GROUPS);
constexpr u32 SLOTS = (GROUP_SIZE - 1) / GROUP_LANES + 1; // the experts of a lane

KM_DEVICE u32 own_group() {
    return lane_index() / GROUP_LANES;
}

KM_DEVICE bool has_expert(u32 slot) {
    return own_group() < GROUPS && slot * GROUP_LANES + lane_index() % GROUP_LANES < GROUP_SIZE;
}

KM_DEVICE u32 expert_in(u32 slot) {
    return own_group() * GROUP_SIZE + slot * GROUP_LANES + lane_index() % GROUP_LANES;
}

// Loads the lane's share of a vector with an element for each expert.
template <int DTYPE> KM_DEVICE void load_slots(float (&to)[SLOTS], Row<DTYPE, false> row, float absent) {
    row.start += expert_in(0) * row.stride;
#pragma unroll
    for (u32 slot = 0; slot < SLOTS; slot++)
        to[slot] = has_expert(slot) ? widen<DTYPE>(*row.element_at(slot * GROUP_LANES)) : absent;
}

// The bias is a weight of the model, and so seldom in L2. This fetches it while the previous kernel runs.
KM_DEVICE void prefetch_bias(const km_route_params &p) {
    const u32 size = p.bias_dtype == F32 ? 4 : 2, bytes = EXPERTS * size / 16 * 16;
    if (p.bias.column_stride == size && u64(p.bias.data) % 16 == 0 && bytes > 0 && blockIdx.x == 0 &&
        threadIdx.x == 0)
        prefetch_range(p.bias.data, bytes);
}

// The formula of a score. Softmax and sigmoid both use the hardware's exponential and reciprocal.
struct Scoring {
    bool sigmoid;
    float max = 0.0f, inverse_sum = 1.0f; // of the softmax

    KM_METHOD Scoring(bool is_sigmoid, const float (&logits)[SLOTS]) : sigmoid(is_sigmoid) {
        if (sigmoid)
            return;
        max = logits[0];
#pragma unroll
        for (const float x : logits)
            max = max_nan(max, x);
        max = value_of(warp_max(ordinal_of(max)));
        float sum = 0.0f;
#pragma unroll
        for (const float x : logits)
            sum = add_rn(sum, exponential(add_rn(x, -max)));
        inverse_sum = reciprocal_unit(warp_sum(sum));
    }

    static KM_METHOD float exponential(float x) {
        return exp2_unit(mul_rn(x, LOG2_E));
    }

    KM_METHOD float score(float x) const {
        const float power = exponential(sigmoid ? -x : add_rn(x, -max));
        return sigmoid ? reciprocal_unit(add_rn(1.0f, power)) : mul_rn(power, inverse_sum);
    }
};

// Whether the lane's group is among the best `top_groups`. A group counts by the sum of its two best experts
// if `by_two`, and otherwise by its best.
KM_DEVICE bool is_group_chosen(const u32 (&ordinals)[SLOTS], bool by_two, u32 top_groups) {
    u32 best = 0, second = 0;
    const auto include = [&](u32 other_best, u32 other_second) {
        second = larger(smaller(best, other_best), larger(second, other_second));
        best = larger(best, other_best);
    };
#pragma unroll
    for (const u32 ordinal : ordinals)
        include(ordinal, 0);
#pragma unroll
    for (int distance = 1; distance < int(GROUP_LANES); distance *= 2)
        include(shuffle_xor(best, distance), shuffle_xor(second, distance));
    if (by_two && GROUP_SIZE > 1)
        best = ordinal_of(add_rn(value_of(best), value_of(second)));
    u32 better = 0;
#pragma unroll
    for (u32 group = 0; group < GROUPS; group++)
        better += key_of(shuffle(best, int(group * GROUP_LANES)), group) > key_of(best, own_group());
    return better < top_groups;
}

// The best key among some of the lane's slots. Of equal ordinals it takes the first.
template <u32 FIRST = 0, u32 COUNT = SLOTS> KM_DEVICE u64 best_of_lane(const u32 (&ordinals)[SLOTS]) {
    if constexpr (COUNT == 1) {
        return key_of(ordinals[FIRST], expert_in(FIRST));
    } else {
        const u64 left = best_of_lane<FIRST, COUNT / 2>(ordinals);
        const u64 right = best_of_lane<FIRST + COUNT / 2, COUNT - COUNT / 2>(ordinals);
        return key_ordinal(right) > key_ordinal(left) ? right : left;
    }
}

// Takes the warp's best expert k times over, and returns the i-th in lane i. An ordinal of 0 is never taken.
KM_DEVICE u32 choose_experts(u32 (&ordinals)[SLOTS], u32 k) {
    u32 chosen = 0;
#pragma unroll 1
    for (u32 rank = 0; rank < k; rank++) {
        const u32 expert = key_column(warp_max_key(best_of_lane(ordinals)));
        chosen = lane_index() == rank ? expert : chosen;
#pragma unroll
        for (u32 slot = 0; slot < SLOTS; slot++)
            ordinals[slot] = expert_in(slot) == expert ? 0 : ordinals[slot];
    }
    return chosen;
}

KM_KERNEL(KM_ROUTE_WARPS *KM_WARP, 1) kmint_route_kernel(KM_PARAMS(km_route_params) p) {
    const Team<> team(p.team);
    if (!team.live)
        return;
    const auto row = team.row_of<IN_DTYPE>(p.team.input);
    prefetch_bias(p);
    wait_for_previous_kernel();
    release_next_kernel();

    float logits[SLOTS], bias[SLOTS] = {};
    load_slots(logits, row, value_of(MINUS_INFINITY_ORDINAL));
    if (p.bias_dtype == F32)
        load_slots(bias, team.row_of<F32>(p.bias), 0.0f);
    else if (p.bias_dtype == BF16)
        load_slots(bias, team.row_of<BF16>(p.bias), 0.0f);
    else if (p.bias_dtype == F16)
        load_slots(bias, team.row_of<F16>(p.bias), 0.0f);

    // Without a bias the logits give the order, since rounding can make the scores of distinct logits equal.
    const Scoring scoring(p.sigmoid, logits);
    if (p.bias.data) {
#pragma unroll
        for (u32 slot = 0; slot < SLOTS; slot++)
            logits[slot] = add_rn(scoring.score(logits[slot]), bias[slot]);
    }
    u32 ordinals[SLOTS];
#pragma unroll
    for (u32 slot = 0; slot < SLOTS; slot++)
        ordinals[slot] = has_expert(slot) ? ordinal_of(logits[slot]) : 0;
    if (GROUPS > 1 && !is_group_chosen(ordinals, p.bias.data, p.top_groups)) {
#pragma unroll
        for (u32 &ordinal : ordinals)
            ordinal = 0;
    }

    const u32 rank = lane_index();
    const u32 expert = choose_experts(ordinals, p.k);
    float weight = rank < p.k ? scoring.score(widen<IN_DTYPE>(*row.element_at(expert))) : 0.0f;
    if (p.renormalize) // the addend, as in the models' own code, keeps scores that are all 0 from giving NaN
        weight = div_rn(weight, add_rn(warp_sum(weight), 1e-20f));
    if (rank < p.k + p.shared_experts) {
        *team.row_of<F32>(p.team.out).element_at(rank) =
            float_bits(rank < p.k ? mul_rn(weight, p.scale) : p.shared_weight);
        *reinterpret_cast<u32 *>(team.start_of(p.experts) + rank * p.experts.column_stride) =
            rank < p.k ? expert : EXPERTS + rank - p.k;
    }
}
