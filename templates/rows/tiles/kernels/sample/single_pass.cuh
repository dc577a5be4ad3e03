// Sampling with a small top-k, or greedily. One pass finds the k best tokens and the softmax's denominator,
// and the row's first block then filters and draws among those k.
#pragma once

#include "rows/tiles/kernels/sample/distribution.cuh"
#include "rows/tiles/select/running_topk.cuh"

// The best tokens of a sorted list.
struct Prefix {
    u32 count;
    u64 mass;
};

// The tokens that reach a key, and that have less than `target` of mass before them. A whole warp calls this.
KM_DEVICE Prefix keep_prefix(const u64 *sorted, const u64 *masses, u32 count, u64 threshold, u64 target) {
    Prefix kept = {0, 0};
#pragma unroll 1
    for (u32 first = 0; first < count && kept.count == first; first += KM_WARP) {
        const u32 i = first + lane_index();
        const u64 own = i < count ? masses[i] : 0;
        const u64 running = kept.mass + warp_scan(own);
        const u32 lanes =
            warp_min(i < count && sorted[i] >= threshold && running - own < target ? KM_WARP : lane_index());
        if (lanes > 0)
            kept = {first + lanes, shuffle_u64(running, lanes - 1)};
    }
    return kept;
}

// The mass of the tokens that reach a key. A whole warp calls this.
KM_DEVICE u64 mass_reaching(const u64 *sorted, const u64 *masses, u32 count, u64 threshold) {
    u64 own = 0;
#pragma unroll 1
    for (u32 i = lane_index(); i < count; i += KM_WARP)
        own += sorted[i] >= threshold ? masses[i] : 0;
    return warp_amount(own);
}

KM_DEVICE Draw sample_in_single_pass(const km_sample_params &p, Row &row) {
    const Settings &own = settings(p);
    Denominators denominators(p);
    reduction_expect(row_blocks() * own.top.k + denominators.results(row));
    const Candidates candidates =
        running_topk(row, own.top, [&](u32 step, const Values &values, u32 ordinal) {
            denominators.add(row, step, values, ordinal, 1);
        });
    if (blockIdx.x != 0)
        return {};
    if (converged_warp_index() == p.select.warps - 1) // the warp with the least to rank
        denominators.share_totals(row);
    make_random(p, larger(p.select.warps, 2u) - 2);
    const u64 *sorted = candidates.sort();

    // From here on each of the k tokens has a thread.
    const u32 k = own.top.k;
    const u64 key = threadIdx.x < k ? sorted[threadIdx.x] : 0;
    const float x = value_of(key_ordinal(key));
    const Mass mass(denominators.tempered, shared_total());
    if (!has_softmax(shared_total()))
        return {threadIdx.x == 0 ? key_column(key) : Draw::NONE, x};
    u64 *masses = shared_at<u64>(p.select.offsets.fragments); // the staging buffer is free by now
    if (threadIdx.x < k)
        masses[threadIdx.x] = mass.of(x);
    sync_block();
    if (converged_warp_index() * KM_WARP >= k)
        return {};

    const u64 threshold = mass.min_p_threshold(own.min_p);
    u64 whole = WHOLE_MASS;
    const bool after_min_p = top_p_follows_min_p(p);
    if (top_p_is_share(p, k))
        whole = mass_reaching(sorted, masses, k, after_min_p ? threshold : 0);
    const Prefix kept = keep_prefix(sorted, masses, k, threshold, top_p_target(own.top_p, whole));
    if (threadIdx.x >= kept.count)
        return {};

    u64 before = 0;
#pragma unroll 4
    for (u32 i = 0; i < kept.count; i++)
        before += key_column(sorted[i]) < key_column(key) ? masses[i] : 0;
    const u64 target = draw_target(p).of(kept.mass);
    const bool drawn = before < target && target <= before + masses[threadIdx.x];
    return {drawn ? key_column(key) : Draw::NONE, x, kept.mass};
}
