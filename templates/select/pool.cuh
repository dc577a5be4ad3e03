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

struct Pool {
    const km_select_params &params;
    u64 *keys;
    u32 size;
    u64 bar;

    KM_METHOD u32 threads() const {
        return params.waves * KM_WAVE;
    }

    // Calls visit(place, key) once for each key, with the number of better ones. There are at most `groups`.
    template <typename Visit> KM_METHOD void rank(const u64 *list, u32 count, Visit visit) const {
        u32 shift = 0; // 1 << shift lanes share the comparisons of one key
        while ((2u << shift) <= KM_WAVE / 4 && (2 * count << shift) <= threads())
            shift++;
        const u32 team = 1u << shift;
#pragma unroll 1
        for (u32 first = wave_index() * KM_WAVE >> shift; first < count; first += threads() >> shift) {
            const u32 own = first + (lane_index() >> shift);
            const u64 key = list[smaller(own, count - 1)];
            u32 place = 0;
#pragma unroll 4
            for (u32 i = lane_index() & (team - 1); i < count; i += team)
                place += list[i] > key;
#pragma unroll 1
            for (u32 distance = 1; distance < team; distance *= 2)
                place += shuffle_xor(place, int(distance));
            if (own < count && (lane_index() & (team - 1)) == 0)
                visit(place, key);
        }
    }

    // Raises the bar by a list of at least k distinct keys, each no better than a distinct element's, and
    // makes the next `reserve` start at `next_size`.
    KM_METHOD void raise_bar(const u64 *list, u32 count, u32 next_size) {
        u64 *maxima = shared_at<u64>(params.maxima_at);
        const u32 groups = smaller(params.groups, count);
#pragma unroll 1
        for (u32 group = threadIdx.x; group < groups; group += threads()) {
            u64 best = 0;
#pragma unroll 4
            for (u32 i = group; i < count; i += groups)
                best = larger(best, list[i]);
            maxima[group] = best;
        }
        sync_block();
        if (threadIdx.x == 0)
            header().pool_size = next_size;
        rank(maxima, groups, [&](u32 place, u64 key) {
            if (place == params.k - 1)
                header().bound = key;
        });
        sync_block();
        bar = larger(bar, header().bound);
    }

    // Room for `count` more keys. They count after `settle`.
    KM_METHOD u64 *reserve(u32 count) const {
        return keys + fetch_add(&header().pool_size, count);
    }

    KM_METHOD void settle() {
        sync_block();
        size = header().pool_size;
    }

    // Drops keys that are not among the k best, until at most `groups` are left.
    KM_METHOD void shrink() {
        while (size > params.groups) {
            raise_bar(keys, size, 0);
#pragma unroll 1
            for (u32 first = 0; first < size; first += threads()) {
                const u64 key = first + threadIdx.x < size ? keys[first + threadIdx.x] : 0;
                sync_block(); // survivors go only where every key has been read
                if (key >= bar)
                    *reserve(1) = key;
            }
            settle();
        }
    }
};
