/* The argument of every GEMM kernel. Both the host and the templates include this file. */
#pragma once

#include "gemm/schedule/choices.h"
#include "primitives/divisor.h"

/* FP8 products are added into FP32 after every so many of K. It is also the side of a scale's block. */
enum { KM_FP8_BLOCK = 128 };

/* Outer scales, one for each row of an operand, multiply the finished sum. Block scales multiply each FP8
 * partial sum; if K has only one block, they are treated as outer ones. */
enum { KM_SCALING_NONE, KM_SCALING_OUTER, KM_SCALING_BLOCK };

/* Strides count elements, and are 0 along a dimension that is shared or has size 1. */
typedef struct km_gemm_view {
    void *data;
    long long batch_stride;
    long long row_stride;
    long long column_stride;
} km_gemm_view;

#ifdef KM_DEVICE
template <typename T> KM_DEVICE T *address(const km_gemm_view &view, int batch, int row, int column) {
    return static_cast<T *>(view.data) + batch * view.batch_stride + row * view.row_stride +
           column * view.column_stride;
}
#endif

/* An entry of the grouped schedule's table, which has one more than MAX_GROUPS. */
typedef struct km_group_start {
    unsigned row, tile_row;
} km_group_start;

/* For portable/tiny.cuh: the threads of a block, and the columns that a warp computes. */
enum { KM_TINY_THREADS = 256, KM_TINY_FRAGMENT_N = 16 };

enum { KM_SPATIAL_RANK = 3 };

/* One spatial dimension of a convolution. A packet is 16 bytes. */
typedef struct km_patch_axis {
    km_divisor outputs, taps;
    unsigned size, stride, padding, dilation;
    unsigned packets; /* the input's stride along it */
} km_patch_axis;

/* For portable/patches.cuh. */
typedef struct km_patches {
    km_patch_axis axes[KM_SPATIAL_RANK];
    km_divisor tap_packets; /* the length of a pixel's channels */
    unsigned image_packets; /* the input's stride between images */
    unsigned has_planes;    /* out's row stride holds only within an image, or is its smallest */
    km_divisor out_pixels;  /* of an image */
    long long out_image_stride;
} km_patches;

typedef struct km_gemm_params {
    union {
        unsigned char tensor_maps[4][128]; /* TMA's descriptors of a, b, out and a packed b's scales */
        km_patches patches;
    };
    km_gemm_view a;       /* [M, K] */
    km_gemm_view b;       /* [N, K]; if it is packed, strides count bytes, and 8 rows make an octet */
    km_gemm_view out;     /* [M, N], or [M, N / 2] with a gate */
    km_gemm_view a_scale; /* outer: [M, 1]; block: [M, K / 128] */
    km_gemm_view b_scale; /* outer: [N, 1]; block: [N / 128, K / 128] */
    const void *bias;     /* [N], or null */
    long long bias_stride;
    int bias_dtype;
    int b_scale_shift; /* outer: column n has the scale at n >> b_scale_shift */
    int batch, m, n, k;
    int out_aligned; /* rows of out are contiguous, and each starts at a multiple of 16 bytes */

    /* For the dense schedule, and tiles_n for the grouped one too. */
    unsigned tiles_m, tiles_n, tiles;
    km_divisor per_batch, per_band, band_m, last_band_m;

    /* For Hopper. TMA is slow at rows past the end, so a dense tile asks for none: its box has only
     * a_box_rows, and it starts no later than last_tile_m, even if it then repeats some rows. */
    int a_box_rows, last_tile_m;
    int tile_m, ring_stages, out_box_rows; /* only a flexible kernel's are not compiled in */
    int b_octets_per_batch;                /* b's batch stride in the last dimension of an interleaving map */
    int prefetch_stages;                   /* of b, before the previous kernel has finished */
    int stream_b;                          /* b is read only once */

    /* For the grouped schedule, whose groups are the batch. */
    const int *group_rows; /* [batch]: each group's count of rows, or the offset at which they end */
    long long group_rows_stride;
    long long bias_batch_stride;
    const int *a_index; /* [M], where a is gathered */
    km_choices choices; /* if given, in place of group_rows and a_index: the group of each row of one token */
    int groups_have_offsets;
    int groups_are_ready; /* group_rows or choices may be read without waiting for the previous kernel */
    int even_tiles; /* a group's rows are shared evenly among its tiles, and do not fill the first ones */

    float limit; /* of a clamped gate */
} __attribute__((aligned(64))) km_gemm_params;
