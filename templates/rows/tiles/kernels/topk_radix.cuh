// Top-k for k above 256, with or without probabilities. A radix select finds the k-th best key, one more pass
// gathers the keys that reach it into the row's first block, and that block sorts them.
#include "rows/tiles/select/radix_select.cuh"
#include "rows/tiles/select/result.cuh"

// The top 10 bits of the value as FP16, in order: 16 bins for each power of two, where FP32 would give 2. The
// bin of -inf is the last, which is not counted.
KM_DEVICE u32 half_precision_bin(float x) {
    const u32 bits = narrow<F16>(add_rn(x, 0.0f));
    const u32 descending = bits & 0x8000 ? bits : bits ^ 0x7fff;
    return descending >= 0xfc00 ? KM_RADIX_BINS - 1 : descending >> 6;
}

// Appends the keys that reach the threshold to the first block's list, in any order.
KM_DEVICE void gather(Row &row, u64 threshold) {
    threshold = larger(threshold, key_of(MINUS_INFINITY_ORDINAL, row.columns - 1)); // leaves out the padding
    RadixMemory &first = *in_block(0, &radix_memory(row.params));
    row.sweep([&](u32 step, const Values &values) {
        const u32 first_column = row.lane_column(step);
        u32 passing = 0;
#pragma unroll
        for (int i = 0; i < KM_LANE_VALUES; i++)
            passing |= u32(key_of(ordinal_of(values.at[i]), first_column + column_offset(i)) >= threshold)
                       << i;
        if (!passing)
            return;
        u64 *to = first.list + fetch_add(&first.gathered, count_bits(passing));
        row.for_each_key(step, passing, [&](u64 key) { *to++ = key; });
    });
}

// A bottom-up merge sort of distinct keys, best first. In each round a key finds its place in the merged list
// by a binary search of the other half. Returns whichever of the two buffers holds the result.
KM_DEVICE const u64 *merge_sort(u64 *keys, u64 *spare, u32 count, u32 threads) {
#pragma unroll 1
    for (u32 width = 1; width < count; width *= 2) {
        for (u32 i = threadIdx.x; i < count; i += threads) {
            const u64 key = keys[i];
            const u32 other = (i ^ width) & ~(width - 1);
            const auto beats_key = [&](u32 place) {
                return other + place < count && keys[other + place] > key;
            };
            u32 better = 0;
#pragma unroll 1
            for (u32 stride = width / 2; stride > 0; stride /= 2)
                better += beats_key(better + stride - 1) ? stride : 0;
            better += beats_key(better);
            spare[(i & ~width) + better] = key;
        }
        sync_block();
        u64 *merged = spare;
        spare = keys;
        keys = merged;
    }
    return keys;
}

KM_KERNEL(1024, 1) kmint_topk_radix_kernel(KM_PARAMS(km_tiles_params) p) {
    if (row_index() >= p.rows)
        return;
    Row row(p);
    RadixMemory &memory = radix_memory(p);
    if (threadIdx.x == 0)
        memory.gathered = 0;
    if (SOFTMAX)
        reduction_begin(row.parts());
    row.start();
    Denominator softmax;
    if (SOFTMAX) {
        softmax.read_temperature(p);
        softmax.sweep(row);
    }

    RadixSelect select = {row};
    const u64 threshold =
        select.find(p.top.k, Count{}, half_precision_bin, {MINUS_INFINITY_ORDINAL, NAN_ORDINAL});
    gather(row, threshold);
    release_next_kernel();
    sync_row();
    if (blockIdx.x != 0)
        return;

    const u32 threads = p.warps * KM_WARP;
    const u64 *sorted = merge_sort(memory.list, memory.list + KM_RADIX_LIST_KEYS / 2, p.top.k, threads);
#pragma unroll 1
    for (u32 place = threadIdx.x; place < p.top.k; place += threads)
        write_result(row, place, sorted[place], softmax, SOFTMAX ? shared_total() : ExpSum{});
}
