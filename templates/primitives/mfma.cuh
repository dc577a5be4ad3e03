// AMD's warp-wide matrix instructions.
#pragma once

// sums[16][16] += x[16][K] * y[16][K], where K fills 32 bytes. Lane 16c + r holds bytes 8c to 8c + 7 of row r
// of both operands, and its sums are [4c][r] to [4c + 3][r]. FP8 must be the architecture's own kind: the
// same instruction reads fnuz on gfx942 and OCP on gfx950.
template <int X_DTYPE, int Y_DTYPE> KM_DEVICE void mfma(float *sums, u64 x, u64 y) {
    using Floats = float __attribute__((vector_size(16)));
    using Halves = _Float16 __attribute__((vector_size(8)));
    using Shorts = short __attribute__((vector_size(8)));
    Floats c = {sums[0], sums[1], sums[2], sums[3]};
    if constexpr (X_DTYPE == BF16) {
        c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__builtin_bit_cast(Shorts, x),
                                                      __builtin_bit_cast(Shorts, y), c, 0, 0, 0);
    } else if constexpr (X_DTYPE == F16 && KM_ARCH == 0x90a) {
        // This one's F16 instruction takes every value below 2^-14 for zero. Its FP32 instruction does not.
#pragma unroll
        for (int shift = 0; shift < 64; shift += 16)
            c = __builtin_amdgcn_mfma_f32_16x16x4f32(widen<F16>(u16(x >> shift)), widen<F16>(u16(y >> shift)),
                                                     c, 0, 0, 0);
    } else if constexpr (X_DTYPE == F16) {
        c = __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Halves, x),
                                                  __builtin_bit_cast(Halves, y), c, 0, 0, 0);
    } else {
        constexpr bool x_e4m3 = X_DTYPE == E4M3 || X_DTYPE == E4M3FNUZ;
        constexpr bool y_e4m3 = Y_DTYPE == E4M3 || Y_DTYPE == E4M3FNUZ;
        if constexpr (x_e4m3 && y_e4m3)
            c = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(x, y, c, 0, 0, 0);
        else if constexpr (x_e4m3)
            c = __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8(x, y, c, 0, 0, 0);
        else if constexpr (y_e4m3)
            c = __builtin_amdgcn_mfma_f32_16x16x32_bf8_fp8(x, y, c, 0, 0, 0);
        else
            c = __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8(x, y, c, 0, 0, 0);
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        sums[i] = c[i];
}
