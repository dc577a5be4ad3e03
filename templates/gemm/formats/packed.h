/* The layout of a packed 4-bit weight. Both the host and the templates include this file.
 *
 * The weight is cut into octets of 8 rows, which follow one another. An octet holds its codes, in blocks of
 * 64 of K, and then the scales of each of its groups. Whatever lies past N or K is zero. */
#pragma once

#include "gemm/params.h"

/* The values of kmint_weight_format. */
#define KM_FORMAT_INT4 1
#define KM_FORMAT_INT4_ZEROS 2
#define KM_FORMAT_MXFP4 3
#define KM_FORMAT_NVFP4 4

enum { KM_CODE_BLOCK_K = 64, KM_CODE_BLOCK_BYTES = 8 * KM_CODE_BLOCK_K / 2 };

enum { KM_PACK_THREADS = 256 };

/* The argument of the kernel that packs a weight. Strides count elements. */
typedef struct km_pack_params {
    km_gemm_view codes, scales, zeros; /* [E, N, K / 2], and twice [E, N, groups] */
    km_gemm_view out;                  /* [E, octets, bytes] */
    int n, k;
    int octet_bytes;
    unsigned octets; /* of one expert */
} km_pack_params;
