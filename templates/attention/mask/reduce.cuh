// Reductions over the block, for the kernels that prepare a mask. They use the start of shared memory.
#pragma once

#include "attention/keys/requests.cuh"

KM_CONSTANT(THREADS); // in a block

// Gives every thread the combination of all threads' values.
template <typename Combine> KM_DEVICE u32 reduce_block(u32 value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < KM_WARP; distance *= 2)
        value = combine(value, shuffle_xor(value, distance));
    u32 *of_warp = reinterpret_cast<u32 *>(shared_memory());
    if (threadIdx.x % KM_WARP == 0)
        of_warp[threadIdx.x / KM_WARP] = value;
    sync_block();
    value = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < THREADS / KM_WARP; warp++)
        value = combine(value, of_warp[warp]);
    sync_block();
    return value;
}

KM_DEVICE int block_min(int value) {
    return reduce_block(value, [](int a, int b) { return lesser(a, b); });
}

KM_DEVICE int block_max(int value) {
    return reduce_block(value, [](int a, int b) { return greater(a, b); });
}

KM_DEVICE int block_sum(int value) {
    return reduce_block(value, [](int a, int b) { return a + b; });
}

// The largest value of the threads before this one, or 0. No value is negative.
KM_DEVICE int max_of_earlier_threads(int value) {
    const int lane = threadIdx.x % KM_WARP;
    int *of_warp = reinterpret_cast<int *>(shared_memory());
#pragma unroll
    for (int distance = 1; distance < KM_WARP; distance *= 2)
        value = greater(value, shuffle(value, greater(lane - distance, 0)));
    if (lane == KM_WARP - 1)
        of_warp[threadIdx.x / KM_WARP] = value;
    const int of_lower_lanes = shuffle(value, greater(lane - 1, 0));
    int largest = lane ? of_lower_lanes : 0;
    sync_block();
    for (u32 warp = 0; warp < threadIdx.x / KM_WARP; warp++)
        largest = greater(largest, of_warp[warp]);
    sync_block();
    return largest;
}
