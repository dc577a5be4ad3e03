// What templates need from the vendor, for NVIDIA. Portable templates use these names and no vendor's own.
#pragma once

#include "primitives/types.cuh"

#define KM_DEVICE static __device__ __forceinline__
#define KM_METHOD __device__ __forceinline__
// A real call, for a large function that a kernel uses in several places: each inlined copy adds to the
// compile time. Pass it values, and offsets in shared memory. A pointer to a local would move that out of
// registers.
#define KM_CALLED static __device__ __noinline__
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

// sync_block that also tells every thread how many of them voted yes.
KM_DEVICE u32 count_block(bool vote) {
    return __syncthreads_count(vote);
}

KM_DEVICE u32 shuffle(u32 value, int lane) {
    return __shfl_sync(~0u, value, lane);
}

KM_DEVICE u32 shuffle_xor(u32 value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
}

// Marks a value that all lanes share, for a compiler that keeps such values apart.
KM_DEVICE u32 uniform(u32 value) {
    return value;
}

// The same value, but nothing that is computed from it moves out of a loop, where it would hold a register.
KM_DEVICE u32 fresh(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

// The kernel's argument, for a compiler that would otherwise hold every field in a register throughout.
template <typename Params> KM_DEVICE const Params &fresh_params(const Params &params) {
    return params;
}

KM_DEVICE u32 warp_max(u32 value) {
    return __reduce_max_sync(~0u, value);
}

KM_DEVICE u32 warp_add(u32 value) {
    return __reduce_add_sync(~0u, value);
}

// The high half of a 128-bit product.
KM_DEVICE u64 multiply_high(u64 a, u64 b) {
    return __umul64hi(a, b);
}

// Adds to a counter in shared memory, and returns what it held.
KM_DEVICE u32 fetch_add(u32 *counter, u32 amount) {
    return atomicAdd(counter, amount);
}

KM_DEVICE u32 count_bits(u32 value) {
    return __popc(value);
}

// A hint, and so safe ahead of wait_for_previous_kernel. The address and the size are multiples of 16.
KM_DEVICE void prefetch_range(const void *address, u32 bytes) {
#if KM_DEPENDENT_LAUNCH
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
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

KM_DEVICE float sqrt_rn(float x) {
    return __fsqrt_rn(x);
}

// The larger of two values, or NaN if either is.
KM_DEVICE float max_nan(float a, float b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
}

KM_DEVICE float min_nan(float a, float b) {
    float smaller;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
    return smaller;
}

// The hardware's 2^x, which no compiler can vary: within 2 ulp, exact at 0, and 0 for results below 2^-126.
KM_DEVICE float exp2_unit(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// The hardware's log2(x), likewise: within 2^-22 for x from 0.5 to 2, and 2 ulp elsewhere.
KM_DEVICE float log2_unit(float x) {
    float exponent;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(exponent) : "f"(x));
    return exponent;
}

// The hardware's 1 / x, likewise: within 1 ulp, and 0 for results below 2^-126.
KM_DEVICE float reciprocal_unit(float x) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    return inverse;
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

#if KM_ARCH >= 89
#define KM_HAS_NARROW_FP8_PAIR

// Rounds two values to the nearest finite E4M3 or E5M2; NaN gives 0x7f.
template <int DTYPE> KM_DEVICE u16 narrow_fp8_pair(float low, float high) {
    u16 pair;
    if constexpr (DTYPE == E4M3)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif
