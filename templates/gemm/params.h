/* The argument of every GEMM kernel. Both the host and the templates include this file. */
#pragma once

/* FP8 products are added into FP32 after every so many of K. It is also the side of a scale's block. */
enum { KM_FP8_BLOCK = 128 };

/* Block scaling needs more than one block of K. With one, the scales multiply the finished sum, as outer ones
 * do. */
enum { KM_SCALING_NONE, KM_SCALING_OUTER, KM_SCALING_BLOCK };

/* Below this K, Hopper also adds halfway through each block: its accumulator truncates, and a few whole
 * blocks would not average the error down to 1e-3 of the products' magnitudes. Block scales weigh them
 * unevenly, so it takes more. */
#define KM_FP8_LONG_K(scaling) ((scaling) == KM_SCALING_BLOCK ? 4096 : 2048)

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
    unsigned char tensor_maps[3][128]; /* Hopper's descriptors of a, b and out */
    km_gemm_view a;                    /* [M, K] */
    km_gemm_view b;                    /* [N, K] */
    km_gemm_view out;                  /* [M, N] */
    km_gemm_view a_scale;              /* outer: [M, 1]; block: [M, K / 128] */
    km_gemm_view b_scale;              /* outer: [N, 1]; block: [N / 128, K / 128] */
    const void *bias;                  /* [N], or null */
    long long bias_stride;
    int bias_dtype;
    int b_scale_shift; /* outer: column n has the scale at n >> b_scale_shift */
    int batch, m, n, k;
    int out_aligned; /* rows of out are contiguous, and each starts at a multiple of 16 bytes */
    unsigned tiles_m, tiles_n, tiles;
    km_divisor per_batch, per_group, group_m, last_group_m; /* see gemm/schedule.cuh */
    /* Hopper's own. TMA is slow at rows past the end, so a tile asks for none: it loads only
     * a_rows of a, and starts no later than last_tile_m, even if it then repeats some rows. */
    int a_rows, last_tile_m;
    /* Of these three, only a flexible kernel's are not compiled in. */
    int tile_m, ring_stages, store_rows;
    int prefetch_stages; /* of b, before the previous kernel has finished */
    int release_early;   /* the next kernel may start as soon as an SM is free */
    int stream_b;        /* b is read only once */
} __attribute__((aligned(64))) km_gemm_params;
