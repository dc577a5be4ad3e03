// The constants that every GEMM kernel has, and how it addresses its operands.
#pragma once

#include "gemm/formats/formats.cuh"

KM_CONSTANT(OUT_DTYPE);  // what the epilogue's results are rounded to
KM_CONSTANT(SHAPE_N);    // the rows of b, or 0 where they come at run time
KM_CONSTANT(SHAPE_K);    // likewise
KM_CONSTANT(A_K_MAJOR);  // K is a's contiguous dimension
KM_CONSTANT(B_K_MAJOR);  // K is b's contiguous dimension
KM_CONSTANT(UNALIGNED);  // the operands may have any address and strides
KM_CONSTANT(MAX_GROUPS); // 0 for the dense schedule; else the most groups in a launch, a power of two
KM_CONSTANT(GATHER);     // row m of the product is row a_index[m] of a and of its scales
KM_CONSTANT(PATCHES);    // the product is a convolution: see portable/patches.cuh
KM_CONSTANT(ACTIVATION); // 0 for the plain epilogue; for the gate, a kmint_activation

constexpr bool GROUPED = MAX_GROUPS > 0;

KM_DEVICE int size_n(const km_gemm_params &p) {
    return SHAPE_N ? SHAPE_N : p.n;
}

KM_DEVICE int size_k(const km_gemm_params &p) {
    return SHAPE_K ? SHAPE_K : p.k;
}

// moe always sorts for FP8, whose kernels have no registers to spare.
KM_DEVICE bool has_choices(const km_gemm_params &p) {
    return !FP8 && p.choices.experts;
}

// The row of a, and of its scales, behind row m of the product.
KM_DEVICE int a_row(const km_gemm_params &p, int m) {
    return !GATHER ? m : has_choices(p) ? 0 : p.a_index[m];
}

KM_DEVICE int smaller(int x, int y) {
    return x < y ? x : y;
}
