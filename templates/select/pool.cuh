// A block's candidates for the k best: an unordered list of keys in shared memory, and a bar below which no
// key can matter. Atomics decide the list's order, which no result depends on, since keys are distinct.
//
// The bar comes from dealing keys into at least 2k groups: the k-th best of the groups' maxima has at least k
// keys at or above it, usually few more, and never much over half of them.
//
// All threads of the block call each method together, but for `reserve`.
#pragma once

#include "select/mail.cuh"
#include "select/row.cuh"

// Loops over a list take this many keys at a time, so that their loads overlap.
constexpr u32 BATCH = 8;

// Up to this many keys, comparing every pair is quicker than a barrier for each bit.
constexpr u32 FEW_KEYS = 128;

KM_DEVICE u64 key_at(const u64 *list, u32 count, u32 i) {
    return i < count ? list[i] : 0;
}

struct Pool {
    const km_select_params &params;
    u64 *keys;
    u32 size;
    u64 bar;

    KM_METHOD u32 threads() const {
        return params.waves * KM_WAVE;
    }

    // Calls visit(place, key) once for each key, with the number of better ones. It compares every pair.
    template <typename Visit> KM_METHOD void rank(const u64 *list, u32 count, Visit visit) const {
        constexpr u32 TEAM = 4; // lanes that share one key's comparisons
        const u32 thread = fresh(threadIdx.x);
#pragma unroll 1
        for (u32 first = thread / KM_WAVE * (KM_WAVE / TEAM); first < count; first += threads() / TEAM) {
            const u32 own = first + thread % KM_WAVE / TEAM;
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

    KM_METHOD u64 kth_by_rank(const u64 *list, u32 count) const {
        rank(list, count, [&](u32 place, u64 key) {
            if (place == params.k - 1)
                header().bound = key;
        });
        sync_block();
        return header().bound;
    }

    // A bound that exactly k of the keys reach, found from its highest bit down.
    KM_METHOD u64 kth_by_bits(const u64 *list, u32 count) const {
        u64 bound = 0;
        u32 reaching = 0;
#pragma unroll 1
        for (int bit = 63; bit >= 0 && reaching != params.k; bit--) {
            const u64 trial = bound | u64(1) << bit;
            reaching = 0;
#pragma unroll 1
            for (u32 first = 0; first < count; first += threads())
                reaching += count_block(key_at(list, count, first + fresh(threadIdx.x)) >= trial);
            if (reaching >= params.k)
                bound = trial;
        }
        return bound;
    }

    // Raises the bar by a list of at least k distinct keys, each no better than a distinct element's, and
    // makes the next `reserve` start at `next_size`.
    KM_METHOD void raise_bar(const u64 *list, u32 count, u32 next_size) {
        u64 *maxima = shared_at<u64>(params.maxima_at);
        const u32 groups = fresh(smaller(params.groups, count));
#pragma unroll 1
        for (u32 group = fresh(threadIdx.x); group < groups; group += threads()) {
            u64 best = 0;
#pragma unroll 1
            for (u32 batch = group; batch < count; batch += BATCH * groups)
#pragma unroll
                for (u32 i = 0; i < BATCH; i++)
                    best = larger(best, key_at(list, count, batch + i * groups));
            maxima[group] = best;
        }
        sync_block();
        if (fresh(threadIdx.x) == 0)
            header().pool_size = next_size;
        bar = larger(bar, groups <= FEW_KEYS ? kth_by_rank(maxima, groups) : kth_by_bits(maxima, groups));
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
