/* The argument of the kernels that cut a long row into tiles. Both the host and the templates include this
 * file.
 *
 * A row is cut into *tiles* of KM_LANE_VALUES columns for each lane of a warp, and its tiles into at most
 * KM_MOST_PARTS *parts* of equal length. One warp sums a part, and one warp sums the parts, each in a fixed
 * order. Both cuts depend on the column count alone, so any number of warps and blocks gives the same bits.
 */
#pragma once

enum { KM_LANE_VALUES = 16, KM_LANE_VECTOR = 4, KM_MOST_PARTS = 1024 };

/* Shared memory starts with a header of this size, and then has 8 bytes for each part. */
enum { KM_TILES_HEADER_BYTES = 64 };

/* Compiled for both the host and the device. */
#ifdef KM_DEVICE
#define KM_ROWS_FUNCTION KM_DEVICE
#else
#define KM_ROWS_FUNCTION static inline
#endif

/* The sizes that steer a running top-k: see candidates.cuh and running_topk.cuh in rows/tiles/select/. */
typedef struct km_topk_limits {
    unsigned k;
    unsigned groups;       /* whose maxima give a threshold: from 2k to 512, and a power of two above 64 */
    unsigned most_ranked;  /* more candidates than this are thinned out; at least `groups` */
    unsigned most_passing; /* if more lanes pass the threshold in one step, it is raised; at least k */
} km_topk_limits;

/* No limit falls as k rises, so shared memory that is laid out for one k serves any smaller one. */
KM_ROWS_FUNCTION km_topk_limits km_topk_limits_for(unsigned k, unsigned threads) {
    km_topk_limits limits = {k, 32, 0, 2 * k + 8};
    while (limits.groups < 2 * k)
        limits.groups *= 2;
    if (limits.groups < threads / 16)
        limits.groups = threads / 16;
    limits.most_ranked = limits.groups + (threads < 128 ? threads / 2 : 64);
    if (limits.most_passing > threads * 3 / 4)
        limits.most_passing = k > threads * 3 / 4 ? k : threads * 3 / 4;
    return limits;
}

/* A radix select has two histograms and a list of keys in shared memory. */
enum { KM_RADIX_BINS = 1024, KM_RADIX_LIST_KEYS = 4096 };
enum { KM_RADIX_SHARED_BYTES = 2 * (8 * KM_RADIX_BINS + 800) + 16 + 8 * KM_RADIX_LIST_KEYS };

typedef struct km_tiles_output {
    void *data;
    long long row_stride;
    long long column_stride;
} km_tiles_output;

/* Where arrays start in shared memory, in bytes. */
typedef struct km_tiles_offsets {
    unsigned gathered; /* the keys that the first block receives from every warp or block */
    unsigned maxima, candidates, staged_columns;
    unsigned fragments; /* top-k's staging buffer, or softmax's saved tiles */
    unsigned radix;
    unsigned settings, raw_slots; /* the sampler's settings, and its second sum for each part */
} km_tiles_offsets;

typedef struct km_tiles_params {
    const void *input;
    long long input_stride;
    km_tiles_output values; /* also the `out` of the ops that have one; null for argmax */
    km_tiles_output indices;
    const float *temperature; /* or null */
    long long temperature_stride;
    unsigned rows, columns;
    unsigned log_probabilities;
    unsigned int32_indices; /* otherwise int64 */

    unsigned warps;       /* in a block; the grid's x counts the blocks that share a row */
    unsigned part_shift;  /* a part is 1 << part_shift tiles */
    unsigned steps;       /* the tiles that each warp takes, counting those past the row's end */
    unsigned early_steps; /* those whose tiles are prefetched while the previous kernel still runs */
    unsigned saved_steps; /* softmax: those whose tiles stay in shared memory for the second pass */

    km_topk_limits top;
    unsigned staging_slack; /* the fragments that top-k's staging buffer may hold at the start of a step */
    km_tiles_offsets offsets;
} km_tiles_params;
