// Loading what an epilogue needs beside the sums: outer scales and the bias, by a tile's row or column. Past
// the edge, these repeat the last.
#pragma once

#include "gemm/epilogue/epilogue.cuh"

KM_DEVICE float load_row_scale(const km_gemm_params &p, const Tile &tile, int row) {
    if constexpr (AFormat::SCALING != KM_SCALING_OUTER)
        return 1.0f;
    const int m = smaller(tile.m + row, tile.rows_end(p) - 1);
    return *address<const float>(p.a_scale, tile.batch, a_row(p, m), 0);
}

KM_DEVICE float load_column_scale(const km_gemm_params &p, const Tile &tile, int column) {
    if constexpr (BFormat::SCALING != KM_SCALING_OUTER)
        return 1.0f;
    if (BFormat::PACKED && !p.b_scale.data) // NVFP4's global scale is optional
        return 1.0f;
    return *address<const float>(p.b_scale, tile.batch, b_row(p, tile, column) >> p.b_scale_shift, 0);
}

// The bias as stored, or 0 where there is none. bias_of_bits is a step of its own, so that a thread can start
// this load early without waiting for it.
KM_DEVICE u32 load_bias_bits(const km_gemm_params &p, const Tile &tile, int column) {
    if (!p.bias)
        return 0;
    const i64 at =
        (GROUPED || PATCHES ? tile.batch * p.bias_batch_stride : 0) + b_row(p, tile, column) * p.bias_stride;
    return p.bias_dtype == F32 ? static_cast<const u32 *>(p.bias)[at] : static_cast<const u16 *>(p.bias)[at];
}

// Never -0.
KM_DEVICE float bias_of_bits(const km_gemm_params &p, u32 bits) {
    const float narrow = p.bias_dtype == F16 ? widen<F16>(u16(bits)) : widen<BF16>(u16(bits));
    return add_rn(p.bias_dtype == F32 ? bits_float(bits) : narrow, 0.0f);
}
