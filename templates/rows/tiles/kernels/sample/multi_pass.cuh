// Sampling with a large top-k, or none. Each filter keeps the best tokens down to some key, so together they
// come to one threshold. The passes over the row are:
//
//   1     for the softmax's denominator
//   2     for top-k, by a radix select on counts
//   1     for the mass that top-k or min-p kept, if top-p is a share of that
//   2     for top-p, by a radix select on masses
//   1     for the kept mass in each part of the row, unless top-p's last pass has left it
//
// The draw then picks a part by those sums, and one warp reads that part again to pick the token.
#pragma once

#include "rows/tiles/kernels/sample/distribution.cuh"
#include "rows/tiles/select/radix_select.cuh"

// The first bins of a radix select: equal steps of the tempered logit, from the largest down.
struct LinearBins {
    const Mass &mass;
    float bins_per_exponent;

    // In a row whose mean weight is 2^-n, the weights below 2^-4n hold at most 2^-3n of the mass. So the bins
    // span 4n, which keeps them narrow in a flat row.
    KM_METHOD LinearBins(const Mass &of_row, ExpSum all) : mass(of_row) {
        const float n = logarithm(larger(div_rn(float(COLUMNS), all.sum), 1.0f)) * LOG2_E;
        bins_per_exponent =
            -float(KM_RADIX_BINS) * reciprocal_unit(smaller(larger(4.0f * n, 0x1p-10f), 32.0f));
    }

    KM_METHOD u32 operator()(float x) const {
        const float bin = mul_rn(mass.softmax.exponent(x, mass.max), bins_per_exponent);
        // Adding 2^23 rounds to an integer in the low bits, faster than a conversion would.
        return float_bits(add_rn(smaller(larger(bin, 0.0f), KM_RADIX_BINS - 1.0f), 0x1p23f)) % KM_RADIX_BINS;
    }
};

// A token's mass if it reaches the threshold, and otherwise 0. With no NaN in the row, floats can be
// compared.
KM_DEVICE u64 kept_mass(const Mass &mass, float x, u32 column, u64 threshold) {
    const float lowest = value_of(key_ordinal(threshold));
    const bool kept = (x > lowest) | ((x == lowest) & (column <= key_column(threshold)));
    return mass.of(kept ? x : value_of(MINUS_INFINITY_ORDINAL));
}

// A pass that adds up the mass of the tokens that reach a threshold, for each part.
KM_DEVICE void sum_parts(RadixSelect &select, const Mass &mass, u64 threshold) {
    Row &row = select.row;
    radix_memory(row.params).parts.clear(row.params.warps);
    sync_block();
    row.sweep([&](u32 step, const Values &values) {
        u64 sum = 0;
#pragma unroll
        for (int i = 0; i < KM_LANE_VALUES; i++)
            sum += kept_mass(mass, values.at[i], row.lane_column(step) + column_offset(i), threshold);
        select.add_to_part(step, sum);
    });
}

// One warp walks a part in column order, and calls found(column) in the lane where the running sum of
// amount_of(x, column) reaches `target`. Each lane takes adjacent columns, so that one scan serves a whole
// tile.
template <typename Amount, typename Found>
KM_DEVICE void search_part(const Row &row, u32 part, u64 target, Amount amount_of, Found found) {
#pragma unroll 1
    for (u32 tile = part << row.part_shift; tile < (part + 1) << row.part_shift; tile++) {
        const u32 first = tile * TILE_COLUMNS + lane_index() * KM_LANE_VALUES;
        u64 running[KM_LANE_VALUES];
#pragma unroll
        for (int i = 0; i < KM_LANE_VALUES; i++) {
            const float x = widen<IN_DTYPE>(first + i < row.columns ? row.data[first + i] : MINUS_INFINITY);
            running[i] = (i ? running[i - 1] : 0) + amount_of(x, first + i);
        }
        const u64 own = running[KM_LANE_VALUES - 1];
        const Crossing crossing = warp_crossing(own, warp_scan(own), target);
        target = crossing.remaining;
        if (crossing.index == Crossing::NEVER)
            continue;
        u32 column = first;
#pragma unroll
        for (const u64 sum : running)
            column += sum < target;
        if (lane_index() == crossing.index)
            found(column);
        return;
    }
}

// The first part that holds the row's best value, by the maxima that came with the softmax's sums. A whole
// warp calls this.
KM_DEVICE u32 part_of_best(const Row &row, u32 best_ordinal) {
    u32 first = row.parts() - 1;
#pragma unroll 1
    for (u32 part = lane_index(); part < row.parts(); part += KM_WARP)
        if (ordinal_of(unpack_sum(part_slots()[part]).max) == best_ordinal)
            first = smaller(first, part);
    return warp_min(first);
}

// A row without a softmax gets its argmax. One warp calls this.
KM_DEVICE void write_argmax(const km_sample_params &p, const Row &row) {
    const float max = shared_total().max;
    const u32 best = ordinal_of(max);
    if (max == -LARGEST_FLOAT) { // the softmax's maximum for a row of only -inf
        if (lane_index() == 0)
            write_token(p, row, 0, max, 0);
        return;
    }
    search_part(
        row, part_of_best(row, best), 1, [&](float x, u32) { return u64(ordinal_of(x) == best); },
        [&](u32 column) { write_token(p, row, column, max, 0); });
}

// Applies the filters and returns their threshold. It leaves the kept mass of each part in the histogram
// `parts`.
KM_DEVICE u64 filter_row(const km_sample_params &p, Row &row, const Mass &mass) {
    const Range finite = {MINUS_INFINITY_ORDINAL + 1, ordinal_of(mass.max)};
    Settings &own = settings(p);
    Histogram &parts = radix_memory(p.select).parts;
    const LinearBins bins(mass, shared_total());
    RadixSelect select = {row};

    const bool has_top_k = own.top.k < COLUMNS;
    const u64 by_top_k = has_top_k ? select.find(own.top.k, Count{}, bins, finite) : 0;
    u64 threshold = larger(by_top_k, mass.min_p_threshold(own.min_p));
    if (own.top_p < 1.0f) {
        if (threadIdx.x == 0)
            own.threshold = threshold;
        u64 whole = WHOLE_MASS;
        const bool after_min_p = p.filter_order == KM_FILTER_MIN_P_FIRST && own.min_p > 0.0f;
        if (after_min_p || (has_top_k && p.filter_order != KM_FILTER_JOINT)) {
            sum_parts(select, mass, after_min_p ? threshold : by_top_k);
            parts.find(p.select.warps, [](u64 total) { return total; });
            whole = parts.total;
        }
        const u64 by_top_p = select.find(top_p_target(own.top_p, whole), mass, bins, finite);
        if (by_top_p >= own.threshold && select.listed) {
            // The parts hold the mass above the list, and the list holds the other kept tokens.
            select.for_each_listed([&](u64 key) {
                if (key >= by_top_p)
                    parts.add(key_column(key) / TILE_COLUMNS >> row.part_shift,
                              mass.of(value_of(key_ordinal(key))));
            });
            return by_top_p;
        }
        threshold = larger(own.threshold, by_top_p);
    }
    sum_parts(select, mass, threshold);
    return threshold;
}

KM_DEVICE void sample_in_passes(const km_sample_params &p, Row &row) {
    Denominators denominators(p);
    reduction_expect(denominators.results(row));
    row.sweep([&](u32 step, const Values &values) {
        denominators.add(row, step, values, values.max_ordinal(), row_blocks());
    });
    make_random(p, p.select.warps - 1);
    reduction_wait();
    if (converged_warp_index() == 0)
        denominators.share_totals(row);
    sync_block();

    const bool writes = blockIdx.x == 0 && converged_warp_index() == 0;
    const Mass mass(denominators.tempered, shared_total());
    if (!has_softmax(shared_total())) {
        if (writes)
            write_argmax(p, row);
        return;
    }
    const u64 threshold = filter_row(p, row, mass);
    release_next_kernel();
    Histogram &parts = radix_memory(p.select).parts;
    const Crossing drawn = parts.find(p.select.warps, [&](u64 total) { return draw_target(p, total); });
    if (writes)
        search_part(
            row, drawn.index, drawn.remaining,
            [&](float x, u32 column) { return kept_mass(mass, x, column, threshold); },
            [&](u32 column) { write_token(p, row, column, widen<IN_DTYPE>(row.data[column]), parts.total); });
}
