// A block's candidates for the k best: an unordered list of keys in shared memory, and a bar below which no
// key can matter. Atomics decide the list's order, which no result depends on, since keys are distinct.
//
// The bar comes from dealing keys into at least 2k groups: the k-th best of the groups' maxima has at least k
// keys at or above it, and usually few more. Ranking takes quadratic time, so many groups are dealt again
// into n slices, and the bar is the lowest of their (k / n)-th best. Half of one slice always falls below it.
//
// All threads of the block call each method together, but for `reserve`.
#pragma once

#include "rows/mail.cuh"
#include "rows/row.cuh"

// Loops over a list take this many keys at a time, so that their loads overlap.
constexpr u32 BATCH = 8;

KM_DEVICE u64 key_at(const u64 *list, u32 count, u32 i) {
    return i < count ? list[i] : 0;
}

struct Pool {
    const km_select_params &params;
    u64 *keys;
    u32 size;
    u64 bar;

    KM_METHOD u32 threads() const {
        return params.warps * KM_WARP;
    }

    // Calls visit(place, key) once for each key, with the number of better ones. It compares every pair.
    template <typename Visit> KM_METHOD void rank(const u64 *list, u32 count, Visit visit) const {
        constexpr u32 TEAM = 4; // lanes that share one key's comparisons
        const u32 thread = fresh(threadIdx.x);
#pragma unroll 1
        for (u32 first = thread / KM_WARP * (KM_WARP / TEAM); first < count; first += threads() / TEAM) {
            const u32 own = first + thread % KM_WARP / TEAM;
            const u64 key = list[smaller(own, count - 1)];
            u32 place = 0;
            u32 batch = thread % TEAM;
#pragma unroll 1
            for (; batch + BATCH * TEAM < count; batch += BATCH * TEAM)
#pragma unroll
                for (u32 i = 0; i < BATCH; i++)
                    place += list[batch + i * TEAM] > key;
#pragma unroll
            for (u32 i = 0; i < BATCH; i++)
                place += key_at(list, count, batch + i * TEAM) > key;
#pragma unroll
            for (u32 distance = 1; distance < TEAM; distance *= 2)
                place += shuffle_xor(place, int(distance));
            if (own < count && thread % TEAM == 0)
                visit(place, key);
        }
    }

    // Raises the bar by a list of at least k distinct keys, each no better than a distinct element's, and
    // makes the next `reserve` start at `next_size`.
    KM_METHOD void raise_bar(const u64 *list, u32 count, u32 next_size) {
        u64 *maxima = shared_at<u64>(params.maxima_at);
        const u32 groups = fresh(smaller(params.groups, count));
        const u32 slice_shift = fresh(params.groups) / 256; // 1, 2 or 4 slices, of at most 128 groups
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
            header().pool_size = next_size;
#pragma unroll 1
        for (u32 slice = 0; slice < slices; slice++)
            rank(maxima + slice * slice_size, slice_size, [&](u32 place, u64 key) {
                if (place == (params.k - 1) >> slice_shift)
                    header().bounds[slice] = key;
            });
        sync_block();
        u64 bound = header().bounds[0];
#pragma unroll 1
        for (u32 slice = 1; slice < slices; slice++)
            bound = smaller(bound, header().bounds[slice]);
        bar = larger(bar, bound);
    }

    // Room for `count` more keys. They count after `settle`.
    KM_METHOD u64 *reserve(u32 count) const {
        return keys + fetch_add(&header().pool_size, count);
    }

    KM_METHOD void settle() {
        sync_block();
        size = header().pool_size;
    }

    // Drops keys that are not among the k best, until few enough are left to rank.
    KM_METHOD void shrink() {
        while (size > params.most_ranked) {
            raise_bar(keys, size, 0);
#pragma unroll 1
            for (u32 first = 0; first < size; first += threads()) {
                const u64 key = key_at(keys, size, first + fresh(threadIdx.x));
                sync_block(); // survivors go only where every key has been read
                if (key >= bar)
                    *reserve(1) = key;
            }
            settle();
        }
    }
};
