// Reductions over the block, for the kernels that prepare a mask. They use the start of shared memory.
#pragma once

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
    return reduce_block(value, [](int a, int b) { return a < b ? a : b; });
}

KM_DEVICE int block_max(int value) {
    return reduce_block(value, [](int a, int b) { return a > b ? a : b; });
}

KM_DEVICE int block_sum(int value) {
    return reduce_block(value, [](int a, int b) { return a + b; });
}
