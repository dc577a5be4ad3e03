// What templates need from the vendor, for NVIDIA. Portable templates use these names and no vendor's own.
#pragma once

#include "primitives/types.cuh"

#define KM_DEVICE static __device__ __forceinline__
#define KM_METHOD __device__ __forceinline__
#define KM_KERNEL(threads, blocks_per_sm) extern "C" __global__ __launch_bounds__(threads, blocks_per_sm) void
#define KM_PARAMS(type) const __grid_constant__ type

// The block's dynamic shared memory. Templates declare none of their own.
KM_DEVICE u8 *shared_memory() {
    extern __shared__ __align__(1024) u8 km_shared[];
    return km_shared;
}

KM_DEVICE void sync_block() {
    __syncthreads();
}

KM_DEVICE void sync_wave() {
    __syncwarp();
}

KM_DEVICE u32 shuffle(u32 value, int lane) {
    return __shfl_sync(~0u, value, lane);
}

KM_DEVICE u32 shuffle_xor(u32 value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
}

// A kernel launched with dependent_launch may start early: it must call this before it reads or writes
// global memory.
KM_DEVICE void wait_for_previous_kernel() {
#if KM_DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start its set-up. It still waits for all of this one before it touches memory.
KM_DEVICE void release_next_kernel() {
#if KM_DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// IEEE operations, rounded to nearest, that the compiler never fuses or reorders.
KM_DEVICE float add_rn(float a, float b) {
    return __fadd_rn(a, b);
}

KM_DEVICE float mul_rn(float a, float b) {
    return __fmul_rn(a, b);
}

KM_DEVICE float fma_rn(float a, float b, float c) {
    return __fmaf_rn(a, b, c);
}

KM_DEVICE float div_rn(float a, float b) {
    return __fdiv_rn(a, b);
}

KM_DEVICE u32 float_bits(float value) {
    return __float_as_uint(value);
}

KM_DEVICE float bits_float(u32 bits) {
    return __uint_as_float(bits);
}

// Widens an F32, F16 or BF16 element, exactly.
template <int DTYPE> KM_DEVICE float widen(element<DTYPE> bits) {
    if constexpr (DTYPE == F16) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    } else {
        return bits_float(DTYPE == BF16 ? u32(bits) << 16 : bits);
    }
}

// Rounds two values to the nearest F16 or BF16; `low` goes to the lower address.
template <int DTYPE> KM_DEVICE u32 narrow_pair(float low, float high) {
    u32 pair;
    if constexpr (DTYPE == F16)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <int DTYPE> KM_DEVICE element<DTYPE> narrow(float value) {
    if constexpr (DTYPE == F32)
        return float_bits(value);
    else
        return u16(narrow_pair<DTYPE>(value, 0.0f));
}
