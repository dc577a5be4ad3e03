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

KM_DEVICE void sample_in_single_pass(const km_sample_params &p, Row &row) {
    const Settings &own = settings(p);
    Denominators denominators(p);
    reduction_expect(row_blocks() * own.top.k + denominators.results(row));
    const Candidates candidates =
        running_topk(row, own.top, [&](u32 step, const Values &values, u32 ordinal) {
            denominators.add(row, step, values, ordinal, 1);
        });
    if (blockIdx.x != 0)
        return;
    if (converged_warp_index() == p.select.warps - 1) // the warp with the least to rank
        denominators.share_totals(row);
    make_random(p, larger(p.select.warps, 2u) - 2);
    const u64 *sorted = candidates.sort();

    // From here on each of the k tokens has a thread.
    const u32 k = own.top.k;
    const u64 key = threadIdx.x < k ? sorted[threadIdx.x] : 0;
    const float x = value_of(key_ordinal(key));
    const Mass mass(denominators.tempered, shared_total());
    if (!has_softmax(shared_total())) {
        if (threadIdx.x == 0)
            write_token(p, row, key_column(key), x, 0);
        return;
    }
    u64 *masses = shared_at<u64>(p.select.offsets.fragments); // the staging buffer is free by now
    if (threadIdx.x < k)
        masses[threadIdx.x] = mass.of(x);
    sync_block();
    if (converged_warp_index() * KM_WARP >= k)
        return;

    const u64 threshold = mass.min_p_threshold(own.min_p);
    u64 whole = WHOLE_MASS;
    if (k < COLUMNS && p.filter_order == KM_FILTER_SEQUENTIAL)
        whole = keep_prefix(sorted, masses, k, 0, ~u64(0)).mass;
    else if ((k < COLUMNS || own.min_p > 0.0f) && p.filter_order == KM_FILTER_MIN_P_FIRST)
        whole = keep_prefix(sorted, masses, k, threshold, ~u64(0)).mass;
    const Prefix kept = keep_prefix(sorted, masses, k, threshold, top_p_target(own.top_p, whole));
    if (threadIdx.x >= kept.count)
        return;

    u64 before = 0;
#pragma unroll 4
    for (u32 i = 0; i < kept.count; i++)
        before += key_column(sorted[i]) < key_column(key) ? masses[i] : 0;
    const u64 target = draw_target(p, kept.mass);
    if (before < target && target <= before + masses[threadIdx.x])
        write_token(p, row, key_column(key), x, kept.mass);
}
