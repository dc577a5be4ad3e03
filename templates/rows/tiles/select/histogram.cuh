// A histogram of 64-bit integer amounts in shared memory. Each block of a row fills its own, and `find`
// searches their sum. Integers add up to the same in any order, so no result depends on the order of the
// atomics, or on how warps and blocks shared the row.
#pragma once

#include "rows/shared/warp.cuh"
#include "rows/tiles/reduction.cuh"

// The sum over a warp of amounts below 2^48.
KM_DEVICE u64 warp_amount(u64 amount) {
    return (u64(warp_add(u32(amount >> 24))) << 24) + warp_add(u32(amount) & 0xffffff);
}

// Where a running sum first reaches a target of at least 1.
struct Crossing {
    u32 index;     // of the item that takes it there, or NEVER
    u64 remaining; // the target, less all items before that one
    u64 amount;    // the item's own

    static constexpr u32 NEVER = ~0u;
};

// A whole warp calls this, with one item in each lane and the items' inclusive prefix sums.
KM_DEVICE Crossing warp_crossing(u64 amount, u64 running, u64 target) {
    const u32 lane = warp_min(running >= target ? lane_index() : Crossing::NEVER);
    const u64 before = lane == Crossing::NEVER ? running : running - amount;
    const u32 source = smaller<u32>(lane, KM_WARP - 1);
    return {lane, target - shuffle_u64(before, source), shuffle_u64(amount, source)};
}

// A sum to reach: `amount`, plus `share` / 2^64 of a total that is not known yet.
struct Target {
    u64 amount, share = 0;

    KM_METHOD u64 of(u64 total) const {
        return amount + multiply_high(share, total);
    }
};

struct alignas(16) Histogram {
    static constexpr u32 GROUP = 32; // the search has two levels: 32 groups of 32 bins
    static constexpr u32 WIDEST_WARP = 64;
    static_assert(GROUP * GROUP == KM_RADIX_BINS && GROUP <= KM_WARP);

    // Shared memory has no native 64-bit atomic add, so a bin is two words. Each lane also has a spare bin,
    // which is never read.
    u32 low[KM_RADIX_BINS + WIDEST_WARP], high[KM_RADIX_BINS + WIDEST_WARP];
    u64 groups[GROUP];
    Crossing found;
    u64 total; // of all bins of all blocks, after `find`

    // The block must pass a barrier between this and `add`.
    KM_METHOD void clear(u32 warps) {
        for (u32 bin = fresh(threadIdx.x); bin < KM_RADIX_BINS; bin += warps * KM_WARP)
            low[bin] = high[bin] = 0;
    }

    // A row's amounts add up to about 2^40 at most, so the second atomic is rare.
    KM_METHOD void add(u32 bin, u64 amount) {
        if (const u32 carry = add_low(bin, amount))
            fetch_add(&high[bin], carry);
    }

    // Several additions, whose atomics are all in flight together.
    template <int COUNT> KM_METHOD void add(const u32 (&bins)[COUNT], const u64 (&amounts)[COUNT]) {
        u32 carries[COUNT], any = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            any |= carries[i] = add_low(bins[i], amounts[i]);
        if (!any)
            return;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (carries[i])
                fetch_add(&high[bins[i]], carries[i]);
    }

    // Adds to a bin's low word, and returns what its high word must gain.
    KM_METHOD u32 add_low(u32 bin, u64 amount) {
        return u32((amount + fetch_add(&low[bin], u32(amount))) >> 32);
    }

    KM_METHOD u64 at(u32 bin) const {
        return u64(high[bin]) << 32 | low[bin];
    }

    // The bin in which the sum over all blocks, taken from bin 0 up, reaches the target. Every thread of the
    // row's blocks calls this after its last `add`, and all get the same answer.
    KM_METHOD Crossing find(u32 warps, Target target);

    // The work of `find`, which it leaves in `found` and `total`.
    KM_METHOD void search(u32 warps, Target target) {
        const u32 lane = fresh(threadIdx.x) % KM_WARP;
        sync_block();
#pragma unroll 1
        for (u32 first = converged_warp_index() * KM_WARP * 4; first < KM_RADIX_BINS;
             first += warps * KM_WARP * 4) {
            const u32 bin = first + lane * 4; // a lane takes 4 bins, and 8 lanes a group
            const Packet lows = *reinterpret_cast<const Packet *>(low + bin);
            const Packet highs = *reinterpret_cast<const Packet *>(high + bin);
            u64 sum = 0;
#pragma unroll
            for (int i = 0; i < 4; i++)
                sum += u64(highs.word[i]) << 32 | lows.word[i];
            sum = warp_total<GROUP / 4>(sum);
            if (bin % GROUP == 0)
                groups[bin / GROUP] = sum;
        }
        sync_row_for_reading();
        if (converged_warp_index() == 0) {
            const u64 in_group = over_blocks([&](const Histogram &one) { return one.groups[lane]; });
            const u64 running = warp_scan(in_group);
            const u64 all = shuffle_u64(running, KM_WARP - 1);
            Crossing crossing = warp_crossing(in_group, running, target.of(all));
            if (crossing.index != Crossing::NEVER) {
                const u32 first = crossing.index * GROUP;
                const u64 in_bin = over_blocks([&](const Histogram &one) { return one.at(first + lane); });
                crossing = warp_crossing(in_bin, warp_scan(in_bin), crossing.remaining);
                crossing.index += first;
            }
            if (lane == 0) {
                found = crossing;
                total = all;
            }
        }
        sync_row_for_reading();
    }

    // The sum of what `read` takes from each block's histogram, in the first GROUP lanes.
    template <typename Read> KM_METHOD u64 over_blocks(Read read) {
        constexpr u32 BATCH = KM_CLUSTERS ? 8 : 1;
        u64 sum = 0;
        if (lane_index() < GROUP) {
#pragma unroll 1
            for (u32 first = 0; first < row_blocks(); first += BATCH) {
                u64 amounts[BATCH]; // all loads are issued before the first is awaited
#pragma unroll
                for (u32 i = 0; i < BATCH; i++)
                    amounts[i] = first + i < row_blocks() ? read(*in_block(first + i, this)) : 0;
#pragma unroll
                for (const u64 amount : amounts)
                    sum += amount;
            }
        }
        return sum;
    }
};

KM_CALLED void call_search(u32 offset, u32 warps, Target target) {
    shared_at<Histogram>(offset)->search(warps, target);
}

KM_METHOD Crossing Histogram::find(u32 warps, Target target) {
    if (CALLS_REPEATED_STEPS)
        call_search(shared_offset(this), warps, target);
    else
        search(warps, target);
    return found;
}

// Merges a thread's consecutive additions to one bin. Among equal values all lanes add to the same bin, and a
// warp's atomics on one address run one at a time.
struct BinWriter {
    Histogram &histogram;
    u32 bin = 0;
    u64 pending = 0;

    KM_METHOD void add(u32 to, u64 amount) {
        if (to != bin)
            flush();
        bin = to;
        pending += amount;
    }

    KM_METHOD void flush() {
        if (pending)
            histogram.add(bin, pending);
        pending = 0;
    }
};
