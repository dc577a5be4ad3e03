// A radix select over a whole row: the key at which the running sum of a *measure*, taken in sorted order,
// reaches a target. A measure of 1 for each element gives the k-th best key, and one of its probability gives
// top-p.
//
// The first pass makes a histogram of the measure, with bins that the caller fits to the data, and so narrows
// the search to one bin's keys: the *window*. The second pass copies the window's keys, usually under 1% of
// the row, into a list in shared memory. Each further round splits the window into 1024 bins of key bits, and
// reads only the list. A block whose list overflowed reads the row again, until the window has become small
// enough.
//
// A measure is a struct with:
//   of(x)       an element's amount, as an integer
//   least(x)    a lower bound on the amount of any element that is at least x
//   weighted    false if every amount is 1. If true, -inf must have an amount of 0, and the pass that lists a
//               window also adds up the amounts above it, for each part of the row
#pragma once

#include "rows/tiles/select/histogram.cuh"
#include "rows/tiles/walk.cuh"

struct Count {
    static constexpr bool weighted = false;

    KM_METHOD u64 of(float) const {
        return 1;
    }

    KM_METHOD u64 least(float) const {
        return 1;
    }
};

struct alignas(16) RadixMemory {
    Histogram bins;
    Histogram parts; // a bin for each part of the row
    u32 edges[2];
    u32 list_size; // may pass the list's capacity
    u32 gathered;  // for the kernel's own use
    u64 list[KM_RADIX_LIST_KEYS];
};
static_assert(sizeof(RadixMemory) == KM_RADIX_SHARED_BYTES && int(KM_RADIX_BINS) >= int(KM_MOST_PARTS));

KM_DEVICE RadixMemory &radix_memory(const km_tiles_params &p) {
    return *shared_at<RadixMemory>(p.offsets.radix);
}

// Ordinals. No element is above the highest, and those below the lowest are never selected.
struct Range {
    u32 lowest, highest;
};

// The keys from `low` to `high`, in bins of 2^shift keys that are numbered from `high` down.
struct Window {
    u64 low, high;
    u32 shift;

    // Chooses the shift. Columns are split only once a single value is left, since most of their 32 bits are
    // unused.
    KM_METHOD void split(u32 columns) {
        const bool one_value = key_ordinal(low) == key_ordinal(high);
        if (one_value)
            low = larger(low, key_of(key_ordinal(low), columns - 1));
        const u32 span = one_value ? u32(high - low) : key_ordinal(high) - key_ordinal(low);
        // The span's length in bits, from a float's exponent. Rounding may add one, which does no harm.
        const u32 bits = (float_bits(float(span | KM_RADIX_BINS / 2)) >> 23) - 126;
        shift = bits - count_bits(KM_RADIX_BINS - 1) + (one_value ? 0 : 32);
    }

    KM_METHOD u32 bin(u64 key) const {
        return u32((high - key) >> shift);
    }

    KM_METHOD void narrow_to(u32 bin) {
        high -= u64(bin) << shift;
        low = high - smaller(high - low, (u64(1) << shift) - 1);
    }
};

// Adds a lane's values to their bins, but leaves out the last bin: masked columns and long tails fall there,
// and a warp's atomics on one address run one at a time.
template <typename Measure, typename BinOf>
KM_DEVICE void add_tile(Histogram &histogram, const Values &values, const Measure &measure, BinOf bin_of) {
    if (!measure.weighted) {
#pragma unroll
        for (const float x : values.at)
            if (const u32 bin = bin_of(x); bin < KM_RADIX_BINS - 1)
                fetch_add(&histogram.low[bin], 1);
        return;
    }
    constexpr int BATCH = 8;
#pragma unroll
    for (int first = 0; first < KM_LANE_VALUES; first += BATCH) {
        u32 bins[BATCH];
        u64 amounts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const float x = values.at[first + i];
            const u32 bin = bin_of(x);
            // An atomic on the lane's spare bin is cheaper than a branch.
            bins[i] = bin < KM_RADIX_BINS - 1 ? bin : KM_RADIX_BINS + lane_index();
            amounts[i] = measure.of(x);
        }
        histogram.add(bins, amounts);
    }
}

// Every thread of the row's blocks calls the methods together.
struct RadixSelect {
    Row &row;
    bool listed = false; // whether this block's list holds all of its keys in the window

    // Calls visit(key) for each key in the list.
    template <typename Visit> KM_METHOD void for_each_listed(Visit visit) const {
        const RadixMemory &memory = radix_memory(row.params);
#pragma unroll 1
        for (u32 i = fresh(threadIdx.x); i < memory.list_size; i += row.params.warps * KM_WARP)
            visit(memory.list[i]);
    }

    // The first pass. If the target lies in the last bin, which is not counted, that bin's amount is unknown.
    template <typename Measure, typename BinOf>
    KM_METHOD Crossing first_pass(u64 target, const Measure &measure, BinOf bin_of) {
        RadixMemory &memory = radix_memory(row.params);
        memory.bins.clear(row.params.warps);
        sync_block();
        row.sweep([&](u32, const Values &values) { add_tile(memory.bins, values, measure, bin_of); });
        const Crossing crossing = memory.bins.find(row.params.warps, {target});
        return crossing.index == Crossing::NEVER ? Crossing{KM_RADIX_BINS - 1, crossing.remaining, ~u64(0)}
                                                 : crossing;
    }

    // The keys that the first pass puts into a bin.
    template <typename BinOf> KM_METHOD Window window_of(u32 bin, BinOf bin_of, Range range) const {
        RadixMemory &memory = radix_memory(row.params);
#pragma unroll 1
        for (u32 edge = converged_warp_index(); edge < 2; edge += row.params.warps) {
            const u32 ordinal = highest_failing_ordinal([&](float x) { return bin_of(x) < bin + edge; });
            if (lane_index() == 0)
                memory.edges[edge] = ordinal;
        }
        sync_block();
        return {key_of(larger(memory.edges[1] + 1, range.lowest), ~0u),
                key_of(smaller(memory.edges[0], range.highest), 0), 0};
    }

    // A pass over the row that counts the window's keys into their bins, and lists as many as fit.
    template <typename Measure> KM_METHOD void list_window(const Window &window, const Measure &measure) {
        RadixMemory &memory = radix_memory(row.params);
        if (measure.weighted)
            memory.parts.clear(row.params.warps);
        if (fresh(threadIdx.x) == 0)
            memory.list_size = 0;
        sync_block();
        const float lowest = value_of(key_ordinal(window.low)), highest = value_of(key_ordinal(window.high));
        BinWriter writer = {memory.bins};
        u32 slot = 0;
        row.sweep([&](u32 step, const Values &values) {
            // Comparing floats places all but a few values. Only the others need their keys.
            u64 above = 0;
            u32 undecided = 0;
            const auto place_values = [&](bool weighted) {
#pragma unroll
                for (int i = 0; i < KM_LANE_VALUES; i++) {
                    const float x = values.at[i];
                    if (weighted)
                        above += measure.of(x > highest ? x : value_of(MINUS_INFINITY_ORDINAL));
                    undecided |= x > highest || x < lowest ? 0 : 1u << i;
                }
            };
            if (measure.weighted)
                place_values(true);
            else
                place_values(false);
            row.for_each_key(step, undecided, [&](u64 key) {
                const u64 amount = measure.of(value_of(key_ordinal(key)));
                if (key > window.high) {
                    above += amount;
                } else if (key >= window.low) {
                    writer.add(window.bin(key), amount);
                    if (slot < KM_RADIX_LIST_KEYS &&
                        (slot = fetch_add(&memory.list_size, 1)) < KM_RADIX_LIST_KEYS)
                        memory.list[slot] = key;
                }
            });
            if (measure.weighted)
                add_to_part(step, above);
        });
        writer.flush();
        sync_block();
        listed = memory.list_size <= KM_RADIX_LIST_KEYS;
    }

    // A whole warp calls this, with each lane's amount in a step's tile.
    KM_METHOD void add_to_part(u32 step, u64 amount) const {
        amount = warp_amount(amount);
        if (lane_index() == 0)
            radix_memory(row.params).parts.add(row.part(step), amount);
    }

    // Returns a threshold: an element reaches it if the amounts of all better elements add up to less than
    // `target`, which is at least 1.
    //
    // bin_of(x) gives the first pass's bins. It must never rise with x, and must give 0 for NaN. The result
    // does not depend on it.
    template <typename Measure, typename BinOf>
    KM_METHOD u64 find(u64 target, const Measure &measure, BinOf bin_of, Range range) {
        RadixMemory &memory = radix_memory(row.params);
        listed = false;
        Crossing crossing = first_pass(target, measure, bin_of);
        Window window = window_of(crossing.index, bin_of, range);
        // The search ends when the window passes the target by less than any of its elements: all are then
        // needed.
        while (window.low < window.high &&
               crossing.amount - crossing.remaining >= measure.least(value_of(key_ordinal(window.low)))) {
            window.split(row.columns);
            memory.bins.clear(row.params.warps);
            if (listed) {
                sync_block();
                for_each_listed([&](u64 key) {
                    if (key >= window.low && key <= window.high)
                        memory.bins.add(window.bin(key), measure.of(value_of(key_ordinal(key))));
                });
            } else {
                list_window(window, measure);
            }
            crossing = memory.bins.find(row.params.warps, {crossing.remaining});
            if (crossing.index == Crossing::NEVER)
                break;
            window.narrow_to(crossing.index);
        }
        return window.low;
    }
};
