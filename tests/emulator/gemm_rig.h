/* A seeded GEMM on the emulator, and its FP64 reference. The values depend on the dtypes and on N and K
 * alone, so that products of different M, layout and recipe can be compared. */
#pragma once

#include "emulator.h"

typedef enum gemm_layout {
    K_MAJOR,  /* rows are padded to 16 bytes, with NaN */
    MN_MAJOR, /* the same, transposed */
    SCATTERED /* odd strides, from an odd address */
} gemm_layout;

typedef enum gemm_scales { NO_SCALES, PER_TENSOR, PER_ROW, PER_BLOCK } gemm_scales;

typedef struct gemm_case {
    int batch, m, n, k;
    kmint_dtype a, b, out, bias;
    gemm_layout a_layout, b_layout, out_layout;
    gemm_scales scales;
    bool open_shape;
    /* Row 1 of a holds a NaN, and column 2 of b an infinity or NaN. In FP8 and FP16, row 3 holds the first
     * 256 codes and row 4 only subnormals. */
    bool specials;
} gemm_case;

typedef struct gemm_result {
    uint32_t *bits; /* [batch, m, n]; the caller frees it */
    int wrong;      /* elements beyond the error bound, and bytes between them that were written */
} gemm_result;

gemm_result gemm_emulate(const gemm_case *c, km_emulation emulation);
