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

// The measure of a radix select: the mass for top-p, or a count for top-k. One copy of its code serves both.
struct MassOrCount {
    const Mass &mass;
    bool weighted;

    KM_METHOD u64 of(float x) const {
        return weighted ? mass.of(x) : 1;
    }

    KM_METHOD u64 least(float x) const {
        return weighted ? mass.least(x) : 1;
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

// One warp walks a part in column order, and returns the column where the running sum of the kept masses
// reaches `target`, in one lane. Each lane takes adjacent columns, so that one scan serves a whole tile.
KM_DEVICE u32 search_part(const Row &row, u32 part, u64 target, const Mass &mass, u64 threshold) {
#pragma unroll 1
    for (u32 tile = part << row.part_shift; tile < (part + 1) << row.part_shift; tile++) {
        const u32 first = tile * TILE_COLUMNS + lane_index() * KM_LANE_VALUES;
        u64 running[KM_LANE_VALUES];
#pragma unroll
        for (int i = 0; i < KM_LANE_VALUES; i++) {
            const float x = widen<IN_DTYPE>(first + i < row.columns ? row.data[first + i] : MINUS_INFINITY);
            running[i] = (i ? running[i - 1] : 0) + kept_mass(mass, x, first + i, threshold);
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
        return lane_index() == crossing.index ? column : Draw::NONE;
    }
    return Draw::NONE;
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
KM_DEVICE Draw find_argmax(const Row &row) {
    const float max = shared_total().max;
    const u32 best = ordinal_of(max), part_columns = TILE_COLUMNS << row.part_shift;
    const u32 first = part_of_best(row, best) * part_columns,
              end = smaller(first + part_columns, row.columns);
    u32 found = Draw::NONE;
#pragma unroll 2
    for (u32 column = first + lane_index(); column < end; column += KM_WARP)
        if (ordinal_of(widen<IN_DTYPE>(row.data[column])) == best)
            found = smaller(found, column);
    found = warp_min(found);
    // This maximum is that of a row of only -inf.
    return {lane_index() != 0 ? Draw::NONE : max == -LARGEST_FLOAT ? 0 : found, max};
}

// Applies the filters and returns their threshold. It leaves the kept mass of each part in the histogram
// `parts`.
KM_DEVICE u64 filter_row(const km_sample_params &p, Row &row, const Mass &mass) {
    const Range finite = {MINUS_INFINITY_ORDINAL + 1, ordinal_of(mass.max)};
    const Settings &own = settings(p);
    Histogram &parts = radix_memory(p.select).parts;
    RadixSelect select = {row};

    const bool has_top_k = own.top.k < COLUMNS, has_top_p = own.top_p < 1.0f;
    const bool after_min_p = top_p_follows_min_p(p), is_share = top_p_is_share(p, own.top.k);
    const u64 by_min_p = mass.min_p_threshold(own.min_p);
    u64 threshold = has_top_p && !after_min_p ? 0 : by_min_p;

    // The stages are turns of a loop, so that each kind of pass is compiled once. AMD, with its warps of
    // 64, has too few scalar registers for that.
    enum { TOP_K, TOP_P, DRAW };
    constexpr int UNROLLED = KM_WARP == 64 ? 3 : 1;
#pragma unroll UNROLLED
    for (u32 stage = TOP_K; stage <= DRAW; stage++) {
        if (stage == TOP_K ? !has_top_k : stage == TOP_P && !has_top_p)
            continue;
        const bool needs_whole = stage == TOP_P && uniform(is_share);
        if (stage == DRAW || needs_whole)
            sum_parts(select, mass, threshold);
        if (stage == DRAW)
            break;
        u64 whole = WHOLE_MASS;
        if (needs_whole) {
            parts.find(p.select.warps, {WHOLE_MASS});
            whole = parts.total;
        }
        if (stage == TOP_P)
            threshold = larger(threshold, by_min_p);
        const LinearBins bins(mass, shared_total());
        const u64 found = select.find(stage == TOP_P ? top_p_target(own.top_p, whole) : own.top.k,
                                      MassOrCount{mass, stage == TOP_P}, bins, finite);
        if (stage == TOP_P && found >= threshold && select.listed) {
            // The parts hold the mass above the list, and the list holds the other kept tokens.
            select.for_each_listed([&](u64 key) {
                if (key >= found)
                    parts.add(key_column(key) / TILE_COLUMNS >> row.part_shift,
                              mass.of(value_of(key_ordinal(key))));
            });
            return found;
        }
        threshold = larger(threshold, found);
    }
    return threshold;
}

KM_DEVICE Draw sample_in_passes(const km_sample_params &p, Row &row) {
    Denominators denominators(p);
    reduction_expect(denominators.results(row));
    row.sweep([&](u32 step, const Values &values) {
        denominators.add(row, step, values, values.max_ordinal(), row_blocks());
    });
    reduction_wait();
    make_random(p, p.select.warps - 1);
    if (converged_warp_index() == 0)
        denominators.share_totals(row);
    sync_block();

    const auto draws = [] { return blockIdx.x == 0 && converged_warp_index() == 0; };
    const Mass mass(denominators.tempered, shared_total());
    if (!uniform(has_softmax(shared_total())))
        return draws() ? find_argmax(row) : Draw{};
    const u64 threshold = filter_row(p, row, mass);
    release_next_kernel();
    Histogram &parts = radix_memory(p.select).parts;
    const Crossing drawn = parts.find(p.select.warps, draw_target(p));
    const u32 token = draws() ? search_part(row, drawn.index, drawn.remaining, mass, threshold) : Draw::NONE;
    if (token == Draw::NONE)
        return {};
    return {token, widen<IN_DTYPE>(row.data[token]), parts.total};
}
