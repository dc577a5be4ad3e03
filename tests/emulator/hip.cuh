// HIP's keywords and builtins on the emulated machine, so that AMD's primitives compile for the host
// unchanged.
#pragma once

#include "machine.h"
#include "primitives/types.cuh"

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define threadIdx km_thread_index
#define blockIdx km_block_index
#define gridDim km_grid_size
#define km_shared (*km_block_memory)

#define __syncthreads() km_block_barrier(false)
#define __syncthreads_count km_block_barrier
#define __shfl km_shuffle
#define __shfl_xor(value, mask) km_shuffle(value, threadIdx.x % KM_WARP ^ (mask))
#define __builtin_amdgcn_readfirstlane(value) (value)
#define atomicAdd(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED)

static inline float __builtin_amdgcn_rcpf(float x) {
    return __builtin_fabsf(x) > 0x1p126f ? 0.0f * (1.0f / x) : 1.0f / x;
}

static inline float __builtin_amdgcn_logf(float x) {
    return __builtin_log2f(x);
}

static inline float __builtin_amdgcn_exp2f(float x) {
    return x < -126.0f ? 0.0f : __builtin_exp2f(x);
}

// gfx90a flushes subnormal inputs, and the FP8 of the same instruction depends on the architecture.
#define KM_MFMA(x_dtype, y_dtype, x, y, sums, ...)                                                           \
    (km_mfma(reinterpret_cast<float *>(&sums), __builtin_bit_cast(u64, x), x_dtype,                          \
             __builtin_bit_cast(u64, y), y_dtype, KM_ARCH == 0x90a),                                         \
     sums)
#define KM_FP8 (KM_ARCH == 0x942 ? E4M3FNUZ : E4M3)
#define KM_BF8 (KM_ARCH == 0x942 ? E5M2FNUZ : E5M2)
#define __builtin_amdgcn_mfma_f32_16x16x4f32(x, y, sums, ...)                                                \
    (km_mfma(reinterpret_cast<float *>(&sums), __builtin_bit_cast(u32, x), F32, __builtin_bit_cast(u32, y),  \
             F32, false),                                                                                    \
     sums)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(...) KM_MFMA(BF16, BF16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(...) KM_MFMA(F16, F16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(...) KM_MFMA(KM_FP8, KM_FP8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8(...) KM_MFMA(KM_FP8, KM_BF8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_fp8(...) KM_MFMA(KM_BF8, KM_FP8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8(...) KM_MFMA(KM_BF8, KM_BF8, __VA_ARGS__)
