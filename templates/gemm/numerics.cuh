// The formulas of every GEMM kernel. Changing one changes bits, and so the numerics version.
//
// A sum starts at +0 and walks K once, in order. A tail is zero-filled in both operands and in block scales.
#pragma once

#include "gemm/problem.cuh"

// FP32: one chain of fused multiply-adds.
KM_DEVICE float add_product(float sum, float a, float b) {
    return fma_rn(a, b, sum);
}

KM_DEVICE float combine_scales(float a_scale, float b_scale) {
    return mul_rn(a_scale, b_scale);
}

// FP8: `partial` is the matrix unit's sum over at most one KM_FP8_BLOCK of K, started from zero. Only block
// scaling uses `scale`.
KM_DEVICE float add_partial(float sum, float partial, float scale) {
    return BLOCK_SCALED ? fma_rn(partial, scale, sum) : add_rn(sum, partial);
}

// An element of the product, before it is rounded to the output's type. Only outer scaling uses `scale`.
//
// The bias is added even when it is absent: that turns -0 into +0, so the sign of a zero cannot depend on
// how far a tile pads K.
KM_DEVICE float finish(float sum, float scale, float bias) {
    return add_rn(OUTER_SCALED ? mul_rn(sum, scale) : sum, bias);
}
