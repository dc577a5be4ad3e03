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

// The running maximum of a sequence, of which each call takes one value from each thread. None is negative.
struct RunningMax {
    int so_far = 0;

    KM_METHOD int add(int value) {
        const int lane = threadIdx.x % KM_WARP, warp = threadIdx.x / KM_WARP;
        int *of_warp = reinterpret_cast<int *>(shared_memory());
#pragma unroll
        for (int distance = 1; distance < KM_WARP; distance *= 2)
            value = greater(value, shuffle(value, greater(lane - distance, 0)));
        if (lane == KM_WARP - 1)
            of_warp[warp] = value;
        sync_block();
        const int through_warp = greater(so_far, lane < THREADS / KM_WARP ? of_warp[lane] : 0);
        value = greater(value, warp_max(lane < warp ? through_warp : so_far));
        so_far = warp_max(through_warp);
        sync_block();
        return value;
    }
};
