/* The argument of every GEMM kernel. Both the host and the templates include this file. */
#pragma once

/* FP8 products are added into FP32 after every so many of K. It is also the side of a scale's block. */
enum { KM_FP8_BLOCK = 128 };

enum { KM_SCALING_NONE, KM_SCALING_OUTER, KM_SCALING_BLOCK };

/* Strides count elements, and are 0 along a dimension that is shared or has size 1. */
typedef struct km_gemm_view {
    void *data;
    long long batch_stride;
    long long row_stride;
    long long column_stride;
} km_gemm_view;

/* For x under 2^31, x / value is x * multiplier >> shift. A GPU's own division takes a hundred cycles. */
typedef struct km_divisor {
    unsigned value, multiplier, shift;
} km_divisor;

typedef struct km_gemm_params {
    unsigned char tile_maps[3][128]; /* Hopper's descriptors of a, b and out */
    km_gemm_view a;                  /* [M, K] */
    km_gemm_view b;                  /* [N, K] */
    km_gemm_view out;                /* [M, N] */
    km_gemm_view a_scale;            /* outer: [M, 1]; block: [M, K / 128] */
    km_gemm_view b_scale;            /* outer: [N, 1]; block: [N / 128, K / 128] */
    const void *bias;                /* [N], or null */
    long long bias_stride;
    int bias_dtype;
    int batch, m, n, k;
    int out_aligned; /* rows of out are contiguous, and each starts at a multiple of 16 bytes */
    unsigned tiles_m, tiles_n, tiles;
    km_divisor per_batch, per_group, group_m, last_group_m; /* see gemm/schedule.cuh */
    int prefetch_stages, release_early, stream_b;
} __attribute__((aligned(64))) km_gemm_params;
