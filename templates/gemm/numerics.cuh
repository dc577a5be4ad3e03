// The formulas of every GEMM kernel. Changing one changes bits, and so the numerics version.
//
// A sum starts at +0 and walks K once, in order. A tail is zero-filled in both operands and in block scales.
#pragma once

#include "gemm/params.h"

// N and K are compiled in, except in open-shape kernels, where the constant is 0.
KM_DEVICE int size_n(const km_gemm_params &p) {
    return SHAPE_N ? SHAPE_N : p.n;
}

KM_DEVICE int size_k(const km_gemm_params &p) {
    return SHAPE_K ? SHAPE_K : p.k;
}

template <typename T> KM_DEVICE T *address(const km_gemm_view &view, int batch, int row, int column) {
    return static_cast<T *>(view.data) + batch * view.batch_stride + row * view.row_stride +
           column * view.column_stride;
}

// FP32: one chain of fused multiply-adds.
KM_DEVICE float add_product(float sum, float a, float b) {
    return fma_rn(a, b, sum);
}

// Outer scales. Past the edge, they repeat the last.
KM_DEVICE float row_scale(const km_gemm_params &p, int batch, int m) {
    return *address<const float>(p.a_scale, batch, m < p.m ? m : p.m - 1, 0);
}

KM_DEVICE float column_scale(const km_gemm_params &p, int batch, int n) {
    return *address<const float>(p.b_scale, batch, (n < size_n(p) ? n : size_n(p) - 1) >> p.b_scale_shift, 0);
}

KM_DEVICE float combine_scales(float a_scale, float b_scale) {
    return mul_rn(a_scale, b_scale);
}

// FP8: `partial` is the matrix unit's sum over at most one KM_FP8_BLOCK of K, started from zero. Only block
// scaling uses `scale`.
KM_DEVICE float add_partial(float sum, float partial, float scale) {
    return SCALING == KM_SCALING_BLOCK ? fma_rn(partial, scale, sum) : add_rn(sum, partial);
}

// The bias of column n as stored, or 0 where there is none. Nothing here waits for the load.
KM_DEVICE u32 load_bias_bits(const km_gemm_params &p, int n) {
    if (!p.bias || n >= size_n(p))
        return 0;
    if (p.bias_dtype == F32)
        return static_cast<const u32 *>(p.bias)[n * p.bias_stride];
    return static_cast<const u16 *>(p.bias)[n * p.bias_stride];
}

// Never -0.
KM_DEVICE float bias_of_bits(const km_gemm_params &p, u32 bits) {
    const float narrow = p.bias_dtype == F16 ? widen<F16>(u16(bits)) : widen<BF16>(u16(bits));
    return add_rn(p.bias_dtype == F32 ? bits_float(bits) : narrow, 0.0f);
}

KM_DEVICE float load_bias(const km_gemm_params &p, int n) {
    return bias_of_bits(p, load_bias_bits(p, n));
}

// The value that is rounded to the output's type. Only outer scaling uses `scale`.
//
// The bias is added even when it is absent: that turns -0 into +0, so the sign of a zero cannot depend on
// how far a tile pads K.
KM_DEVICE float finish(float sum, float scale, float bias) {
    return add_rn(SCALING == KM_SCALING_OUTER ? mul_rn(sum, scale) : sum, bias);
}
