// A block's candidates for the k best: an unordered list of keys in shared memory, and a threshold that at
// least k of the row's keys are known to reach, so that any key below it can be dropped. Atomics decide the
// order of the list, but no result depends on it, since keys are distinct.
//
// To find a threshold without sorting, the keys are divided into at least 2k groups. The k-th best of the
// groups' maxima is reached by at least k keys, and usually by few more. Ranking the maxima takes quadratic
// time, so more than 128 of them are split into n slices, and the threshold is the lowest of the slices' (k /
// n)-th best. At least half of one slice falls below it, so `shrink` always makes progress.
//
// All threads of the block call each method together, except `reserve`.
#pragma once

#include "rows/tiles/reduction.cuh"
#include "rows/tiles/walk.cuh"

// Loops over a list take this many keys at a time, so that their loads overlap.
constexpr u32 BATCH = 8;

KM_DEVICE u64 key_at(const u64 *list, u32 count, u32 i) {
    return i < count ? list[i] : 0;
}

struct Candidates {
    const km_tiles_params &params;
    const km_topk_limits &limits;
    u64 *keys;
    u32 size;
    u64 threshold;

    KM_METHOD u32 threads() const {
        return params.warps * KM_WARP;
    }

    // An enumeration sort: calls visit(place, key) once for each key, where `place` counts the better keys.
    template <typename Visit> KM_METHOD void rank(const u64 *list, u32 count, Visit visit) const {
        constexpr u32 LANES = 4; // lanes that share one key's comparisons
        const u32 thread = fresh(threadIdx.x);
#pragma unroll 1
        for (u32 first = thread / KM_WARP * (KM_WARP / LANES); first < count; first += threads() / LANES) {
            const u32 own = first + thread % KM_WARP / LANES;
            const u64 key = list[smaller(own, count - 1)];
            u32 place = 0;
            u32 batch = thread % LANES;
#pragma unroll 1
            for (; batch + BATCH * LANES < count; batch += BATCH * LANES)
#pragma unroll
                for (u32 i = 0; i < BATCH; i++)
                    place += list[batch + i * LANES] > key;
#pragma unroll
            for (u32 i = 0; i < BATCH; i++)
                place += key_at(list, count, batch + i * LANES) > key;
#pragma unroll
            for (u32 distance = 1; distance < LANES; distance *= 2)
                place += shuffle_xor(place, int(distance));
            if (own < count && thread % LANES == 0)
                visit(place, key);
        }
    }

    // Raises the threshold, given a list of at least k distinct keys. Each must be the key of a different
    // element of the row, or a lower bound on it. The next `reserve` then starts at `next_size`.
    KM_METHOD void raise_threshold(const u64 *list, u32 count, u32 next_size);

    // The work of `raise_threshold`. Returns a threshold that at least k of the list's keys reach.
    KM_METHOD u64 find_threshold(const u64 *list, u32 count, u32 next_size) const {
        u64 *maxima = shared_at<u64>(params.offsets.maxima);
        const u32 groups = fresh(smaller(limits.groups, count));
        const u32 slice_shift = fresh(limits.groups) / 256; // 1, 2 or 4 slices, of at most 128 groups
        const u32 slices = 1u << slice_shift;
        const u32 slice_size = groups >> slice_shift;
#pragma unroll 1
        for (u32 group = fresh(threadIdx.x); group < groups; group += threads()) {
            u64 best = 0;
#pragma unroll 1
            for (u32 batch = group; batch < count; batch += BATCH * groups)
#pragma unroll
                for (u32 i = 0; i < BATCH; i++)
                    best = larger(best, key_at(list, count, batch + i * groups));
            maxima[(group & (slices - 1)) * slice_size + (group >> slice_shift)] = best;
        }
        sync_block();
        if (fresh(threadIdx.x) == 0)
            header().candidate_count = next_size;
#pragma unroll 1
        for (u32 slice = 0; slice < slices; slice++)
            rank(maxima + slice * slice_size, slice_size, [&](u32 place, u64 key) {
                if (place == (limits.k - 1) >> slice_shift)
                    header().slice_thresholds[slice] = key;
            });
        sync_block();
        u64 bound = header().slice_thresholds[0];
#pragma unroll 1
        for (u32 slice = 1; slice < slices; slice++)
            bound = smaller(bound, header().slice_thresholds[slice]);
        return bound;
    }

    // Room for `count` more keys. `size` includes them after `commit`.
    KM_METHOD u64 *reserve(u32 count) const {
        return keys + fetch_add(&header().candidate_count, count);
    }

    KM_METHOD void commit() {
        sync_block();
        size = header().candidate_count;
    }

    // Drops keys that are not among the k best, until few enough are left to rank.
    KM_METHOD void shrink() {
        while (size > limits.most_ranked) {
            raise_threshold(keys, size, 0);
#pragma unroll 1
            for (u32 first = 0; first < size; first += threads()) {
                const u64 key = key_at(keys, size, first + fresh(threadIdx.x));
                sync_block(); // the list is compacted in place, so all reads come before any write
                if (key >= threshold)
                    *reserve(1) = key;
            }
            commit();
        }
    }

    // The k best keys, in order, in shared memory.
    KM_METHOD const u64 *sort() const {
        u64 *sorted = shared_at<u64>(params.offsets.maxima);
        rank(keys, size, [&](u32 place, u64 key) {
            if (place < limits.k)
                sorted[place] = key;
        });
        sync_block();
        return sorted;
    }
};

// `find_threshold` as a real call, which gets by value the few parameters that it reads.
KM_CALLED u64 call_find_threshold(u32 list_at, u32 count, u32 maxima_at, u32 k, u32 groups, u32 warps,
                                  u32 next_size) {
    km_tiles_params params = {};
    params.warps = warps;
    params.offsets.maxima = maxima_at;
    const km_topk_limits limits = {k, groups, 0, 0};
    return Candidates{params, limits, nullptr, 0, 0}.find_threshold(shared_at<u64>(list_at), count,
                                                                    next_size);
}

KM_METHOD void Candidates::raise_threshold(const u64 *list, u32 count, u32 next_size) {
    const u64 found = CALLS_REPEATED_STEPS
                          ? call_find_threshold(shared_offset(list), count, params.offsets.maxima, limits.k,
                                                limits.groups, params.warps, next_size)
                          : find_threshold(list, count, next_size);
    threshold = larger(threshold, found);
}
