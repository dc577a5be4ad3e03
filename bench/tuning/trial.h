/* A product and a tiling as the tuning's files spell them. The sweep, the fit and the test of regret share
 * this. */
#pragma once

#include "ops/gemm/hopper/tiling.h"

#include <stdlib.h>
#include <string.h>

#define TUNING_SHAPE_COLUMNS "kind,batch,m,n,k"
#define TUNING_TILING_COLUMNS                                                                                \
    "swap,p,q,cluster,most_q,consumers,k_blocks,stages,subtile_q,buffers,deferred,partials,prefetch"
enum { TUNING_TILING_FIELDS = sizeof(km_tiling) / sizeof(int) };

/* Reads the next number after any commas and spaces, or 0 at the end. */
static inline double tuning_number(const char **text) {
    char *end = NULL;
    const double number = strtod(*text + strspn(*text, ", "), &end);
    *text = end;
    return number;
}

/* Reads a kind and four sizes. A kind is bf16, fp8 (a scale per tensor), block, mxfp4, nvfp4, int4 or zeros.
 * The last two have groups of 128 unless `/32` follows. `+gate`, `+grouped` and `+gather` may be added. For a
 * grouped product, the batch is the experts and M all their rows. */
static inline km_gemm_shape tuning_shape(const char **text) {
    const char *kind = *text;
    const size_t length = strcspn(kind, ", ");
    const int scaling = memmem(kind, length, "block", 5) ? KM_SCALING_BLOCK
                        : memmem(kind, length, "fp8", 3) ? KM_SCALING_OUTER
                                                         : KM_SCALING_NONE;
    const kmint_dtype dtype = scaling == KM_SCALING_NONE ? KMINT_BF16 : KMINT_E4M3;
    km_gemm_shape shape = {.a = dtype,
                           .b = dtype,
                           .out = KMINT_BF16,
                           .scaling = scaling,
                           .a_k_major = true,
                           .b_k_major = true,
                           .activation = memmem(kind, length, "+gate", 5) ? KMINT_ACTIVATION_SILU : 0,
                           .grouped = memmem(kind, length, "+grouped", 8),
                           .gather = memmem(kind, length, "+gather", 7)};
    const int group = memmem(kind, length, "/32", 3) ? 32 : 128;
    shape.packing = memmem(kind, length, "int4", 4)    ? (km_packing){KMINT_WEIGHT_INT4, group}
                    : memmem(kind, length, "zeros", 5) ? (km_packing){KMINT_WEIGHT_INT4_ZEROS, group}
                    : memmem(kind, length, "mxfp4", 5) ? (km_packing){KMINT_WEIGHT_MXFP4, 32}
                    : memmem(kind, length, "nvfp4", 5) ? (km_packing){KMINT_WEIGHT_NVFP4, 16}
                                                       : (km_packing){0};
    *text += length;
    shape.batch = (int64_t)tuning_number(text);
    shape.m = (int64_t)tuning_number(text);
    shape.n = (int64_t)tuning_number(text);
    shape.k = (int64_t)tuning_number(text);
    return shape;
}

/* Reads km_tiling's fields in order. */
static inline km_tiling tuning_tiling(const char **text) {
    int fields[TUNING_TILING_FIELDS];
    for (int i = 0; i < TUNING_TILING_FIELDS; i++)
        fields[i] = (int)tuning_number(text);
    km_tiling tiling;
    memcpy(&tiling, fields, sizeof tiling);
    return tiling;
}
