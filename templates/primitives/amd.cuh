// What templates need from the vendor, for AMD. Each name does what it does in primitives/nvidia.cuh.
#pragma once

#include "primitives/types.cuh"

// HIP's __fadd_rn and __fmul_rn are plain operators, which clang would otherwise fuse.
#pragma clang fp contract(off)

#define KM_DEVICE static __device__ __forceinline__
#define KM_METHOD __device__ __forceinline__
#define KM_CALLED KM_DEVICE // a call would need scratch memory
// HIP's second bound counts waves per SIMD rather than blocks.
#define KM_KERNEL(threads, blocks_per_sm) extern "C" __global__ __launch_bounds__(threads) void
#define KM_PARAMS(type) const type

KM_DEVICE u8 *shared_memory() {
    extern __shared__ __attribute__((aligned(16))) u8 km_shared[];
    return km_shared;
}

KM_DEVICE void sync_block() {
    __syncthreads();
}

KM_DEVICE u32 count_block(bool vote) {
    return __syncthreads_count(vote);
}

KM_DEVICE u32 shuffle(u32 value, int lane) {
    return __shfl(value, lane);
}

KM_DEVICE u32 shuffle_xor(u32 value, int mask) {
    return __shfl_xor(value, mask);
}

KM_DEVICE u32 uniform(u32 value) {
    return __builtin_amdgcn_readfirstlane(value);
}

KM_DEVICE u32 fresh(u32 value) {
    asm volatile("" : "+v"(value));
    return value;
}

template <typename Params> KM_DEVICE const Params &fresh_params([[maybe_unused]] const Params &params) {
#ifdef __AMDGCN__
    auto *address = __builtin_amdgcn_kernarg_segment_ptr();
    asm volatile("" : "+s"(address));
    return *(const Params *)address;
#else
    return params;
#endif
}

KM_DEVICE u32 warp_max(u32 value) {
#pragma unroll
    for (int distance = 1; distance < KM_WARP; distance *= 2) {
        const u32 other = shuffle_xor(value, distance);
        value = other > value ? other : value;
    }
    return value;
}

KM_DEVICE u32 warp_add(u32 value) {
#pragma unroll
    for (int distance = 1; distance < KM_WARP; distance *= 2)
        value += shuffle_xor(value, distance);
    return value;
}

KM_DEVICE u64 multiply_high(u64 a, u64 b) {
    return u64(static_cast<unsigned __int128>(a) * b >> 64);
}

KM_DEVICE u32 fetch_add(u32 *counter, u32 amount) {
    return atomicAdd(counter, amount);
}

KM_DEVICE u32 count_bits(u32 value) {
    return __builtin_popcount(value);
}

// Kernels of one stream never overlap.
KM_DEVICE void prefetch_range(const void *, u32) {}
KM_DEVICE void wait_for_previous_kernel() {}
KM_DEVICE void release_next_kernel() {}

KM_DEVICE float add_rn(float a, float b) {
    return a + b;
}

KM_DEVICE float mul_rn(float a, float b) {
    return a * b;
}

KM_DEVICE float fma_rn(float a, float b, float c) {
    return __builtin_fmaf(a, b, c);
}

KM_DEVICE float div_rn(float a, float b) {
    return a / b;
}

KM_DEVICE float sqrt_rn(float x) {
    return __builtin_sqrtf(x);
}

KM_DEVICE float max_nan(float a, float b) {
    return a != a || b != b ? __builtin_nanf("") : __builtin_fmaxf(a, b);
}

KM_DEVICE float min_nan(float a, float b) {
    return a != a || b != b ? __builtin_nanf("") : __builtin_fminf(a, b);
}

KM_DEVICE float exp2_unit(float x) {
    return __builtin_amdgcn_exp2f(x);
}

KM_DEVICE float log2_unit(float x) {
    return __builtin_amdgcn_logf(x);
}

KM_DEVICE float reciprocal_unit(float x) {
    return __builtin_amdgcn_rcpf(x);
}

KM_DEVICE u32 float_bits(float value) {
    return __builtin_bit_cast(u32, value);
}

KM_DEVICE float bits_float(u32 bits) {
    return __builtin_bit_cast(float, bits);
}

template <int DTYPE> KM_DEVICE float widen(element<DTYPE> bits) {
    if constexpr (DTYPE == F16)
        return __builtin_bit_cast(_Float16, bits);
    else
        return bits_float(DTYPE == BF16 ? u32(bits) << 16 : bits);
}

// Like NVIDIA's instructions, this gives one NaN for all.
template <int DTYPE> KM_DEVICE element<DTYPE> narrow(float value) {
    const u32 bits = float_bits(value);
    if constexpr (DTYPE == F32)
        return bits;
    else if constexpr (DTYPE == F16)
        return value != value ? 0x7fff : __builtin_bit_cast(u16, _Float16(value));
    else
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <int DTYPE> KM_DEVICE u32 narrow_pair(float low, float high) {
    return narrow<DTYPE>(low) | u32(narrow<DTYPE>(high)) << 16;
}
