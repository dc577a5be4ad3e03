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

// One warp walks a part in column order, to the token at which the running sum of the kept masses reaches
// `target`. Each lane takes adjacent columns, so that one scan serves a whole tile. The lane that finds the
// token returns it, and the others return Crossing::NEVER.
KM_DEVICE u32 search_part(const Row &row, u32 part, u64 target, const Mass &mass, u64 threshold) {
#pragma unroll 1
    for (u32 tile = 0;; tile++) {
        const u32 first = ((part << row.part_shift) + tile) * TILE_COLUMNS + lane_index() * KM_LANE_VALUES;
        u64 running[KM_LANE_VALUES];
#pragma unroll
        for (int i = 0; i < KM_LANE_VALUES; i++) {
            const float x = widen<IN_DTYPE>(first + i < row.columns ? row.data[first + i] : MINUS_INFINITY);
            running[i] = (i ? running[i - 1] : 0) + kept_mass(mass, x, first + i, threshold);
        }
        const u64 own = running[KM_LANE_VALUES - 1];
        const Crossing crossing = warp_crossing(own, warp_scan(own), target);
        target = crossing.remaining;
        if (crossing.index == Crossing::NEVER && !row.ends_part(tile))
            continue;
        u32 column = first;
#pragma unroll
        for (const u64 sum : running)
            column += sum < target;
        return lane_index() == crossing.index ? column : Crossing::NEVER;
    }
}

// The argmax of a row without a softmax, whose largest value is `max`. The maxima that came with the
// softmax's sums tell which part holds it. A whole warp calls this.
KM_DEVICE u32 find_argmax(const Row &row, float max) {
    if (max == -LARGEST_FLOAT) // the softmax's maximum for a row of only -inf
        return 0;
    u32 part = lane_index();
#pragma unroll 1
    while (part < row.parts() && ordinal_of(unpack_sum(part_slots()[part]).max) != ordinal_of(max))
        part += KM_WARP;
    u32 column = (warp_min(part) << row.part_shift) * TILE_COLUMNS + lane_index();
    const u32 end = smaller(column + (TILE_COLUMNS << row.part_shift), row.columns);
#pragma unroll 1
    while (column < end && ordinal_of(widen<IN_DTYPE>(row.data[column])) != ordinal_of(max))
        column += KM_WARP;
    return warp_min(column);
}

// Each stage fills a histogram and searches it, once or in several rounds. As turns of one loop the stages
// share that code, which is slow to compile.
enum Stage { TOP_K, MASS_BEFORE_TOP_P, TOP_P, DRAW };

// Applies the filters, and leaves their lowest key in `threshold` and the kept mass of each part in the
// histogram `parts`. Returns the part that holds the drawn token.
KM_DEVICE Crossing filter_and_draw_part(const km_sample_params &p, Row &row, const Mass &mass,
                                        u64 &threshold) {
    const Settings &own = settings(p);
    RadixMemory &memory = radix_memory(p.select);
    const LinearBins bins(mass, shared_total());
    const auto after_min_p = [&] { return p.filter_order == KM_FILTER_MIN_P_FIRST && own.min_p > 0.0f; };
    const auto stage_after_top_k = [&] {
        const bool renormalizes = after_min_p() || (own.top.k < COLUMNS && p.filter_order != KM_FILTER_JOINT);
        return !(own.top_p < 1.0f) ? DRAW : renormalizes ? MASS_BEFORE_TOP_P : TOP_P;
    };
    threshold = mass.min_p_threshold(own.min_p);
    RadixSelect select = {row};
    Stage stage = own.top.k < COLUMNS ? TOP_K : stage_after_top_k();
    select.start(stage == TOP_K ? own.top.k : top_p_target(own.top_p, WHOLE_MASS));

#pragma unroll 1
    for (;;) {
        stage = Stage(uniform(stage));
        const bool selects = stage == TOP_K || stage == TOP_P;
        if (stage == TOP_K) {
            select.fill_bins(Count{}, bins);
        } else if (stage == TOP_P) {
            select.fill_bins(mass, bins);
        } else if (uniform(select.listed && threshold == select.window.low)) {
            // Top-p has left the mass above its list in the parts, and the list holds the other kept tokens.
            select.for_each_listed([&](u64 key) {
                if (key >= threshold)
                    memory.parts.add(key_column(key) / TILE_COLUMNS >> row.part_shift,
                                     mass.of(value_of(key_ordinal(key))));
            });
        } else {
            const u64 by_top_k = select.window.low;
            sum_parts(select, mass, stage == DRAW || after_min_p() ? threshold : by_top_k);
        }
        if (stage == DRAW)
            release_next_kernel();
        const Crossing crossing = (selects ? memory.bins : memory.parts).find(p.select.warps, [&](u64 total) {
            return selects ? select.target : draw_target(p, total);
        });
        if (stage == DRAW)
            return crossing;
        const auto least_of = [&](float x) { return stage == TOP_P ? mass.least(x) : 1; };
        const Range finite = {MINUS_INFINITY_ORDINAL + 1, ordinal_of(shared_total().max)};
        if (selects && uniform(select.narrow(crossing, least_of, bins, finite)))
            continue;

        threshold = larger(threshold, select.window.low);
        if (stage != TOP_P)
            select.start(top_p_target(own.top_p, stage == TOP_K ? WHOLE_MASS : memory.parts.total));
        stage = stage == TOP_K ? stage_after_top_k() : stage == TOP_P ? DRAW : TOP_P;
    }
}

KM_DEVICE Draw sample_in_passes(const km_sample_params &p, Row &row) {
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

    const auto searches = [] { return blockIdx.x == 0 && converged_warp_index() == 0; };
    const Mass mass(denominators.tempered, shared_total());
    if (!uniform(has_softmax(shared_total())))
        return searches() ? Draw{lane_index() == 0, find_argmax(row, mass.max), mass.max, 0} : Draw{};
    u64 threshold;
    const Crossing part = filter_and_draw_part(p, row, mass, threshold);
    if (!searches())
        return {};
    const u32 token = search_part(row, part.index, part.remaining, mass, threshold);
    if (token == Crossing::NEVER)
        return {};
    return {true, token, widen<IN_DTYPE>(row.data[token]), radix_memory(p.select).parts.total};
}
