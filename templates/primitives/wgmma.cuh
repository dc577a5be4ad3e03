// wgmma, Hopper's asynchronous matrix instruction. A warpgroup multiplies 64 rows of A by N rows of B, over
// 32 bytes of K, into FP32 accumulators in its registers. B is in shared memory; A is there too, or in
// registers.
#pragma once

// A recipe names the instructions that its kernel uses, and src/ops/wgmma.c defines those members alone.
//
// An operand in shared memory is given by its descriptor, and is transposed if it is not K-major, which FP8
// must be. An A in registers, and each 8 columns of d, are laid out over a warp as for mma.sync's m16n8k16.
template <int N, int A_TYPE, int B_TYPE> struct Wgmma {
    // Adds the product to d or, unless `accumulate`, replaces d with it.
    template <int A_TRANSPOSED = 0, int B_TRANSPOSED = 0>
    static KM_METHOD void multiply(float (&d)[N / 2], u64 a, u64 b, bool accumulate);
    template <int B_TRANSPOSED = 0>
    static KM_METHOD void multiply(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate);

    // Replaces d, and tells the compiler so: the result is new variables, and the old d need not stay alive.
    template <int A_TRANSPOSED = 0, int B_TRANSPOSED = 0>
    static KM_METHOD void multiply_into_new(float (&d)[N / 2], u64 a, u64 b);
    template <int B_TRANSPOSED = 0>
    static KM_METHOD void multiply_into_new(float (&d)[N / 2], const u32 (&a)[4], u64 b);

    // Begins four instructions, of the narrowest width that covers d's first `columns`, and commits them as
    // two groups. After each, the descriptors move on by their steps, in units of 16 bytes.
    template <int A_TRANSPOSED, int B_TRANSPOSED>
    static KM_METHOD void multiply_k_block(float (&d)[N / 2], u64 a, u64 b, u32 a_step, u32 b_step,
                                           u32 columns);
};

// The descriptor of an operand in shared memory with 128-byte swizzled rows, eight to a group. `chunk_bytes`
// separates the 64-element chunks of one that is not K-major.
KM_DEVICE u64 wgmma_descriptor(u32 address, u32 chunk_bytes) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = u64(1024 / 16) << 32;
    return SWIZZLE_128 | GROUP_STRIDE | ((address & 0x3ffff) / 16 | chunk_bytes / 16 << 16);
}

// The same descriptor, `units` of 16 bytes further on. The address never carries into the upper word.
KM_DEVICE u64 moved(u64 descriptor, u32 units) {
    return descriptor >> 32 << 32 | (u32(descriptor) + units);
}

KM_DEVICE void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

KM_DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> KM_DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving any read or write of these registers across this point. It does not know
// that a wgmma goes on writing its accumulators until wgmma_wait.
template <int COUNT> KM_DEVICE void pin(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(values[i])::"memory");
}

template <int SETS, int COUNT> KM_DEVICE void pin(float (&sets)[SETS][COUNT]) {
#pragma unroll
    for (int i = 0; i < SETS; i++)
        pin(sets[i]);
}
