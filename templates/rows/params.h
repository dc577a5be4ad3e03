/* The argument of the selection and row kernels. Both the host and the templates include this file.
 *
 * A row is cut into *tiles* of KM_LANE_VALUES columns for each lane of a warp, and its tiles into at most
 * KM_MOST_PARTS *parts* of equal length. One warp sums a part, and one warp sums the parts, each in a fixed
 * order. Both cuts depend on the column count alone, so any number of warps and blocks gives the same bits.
 */
#pragma once

enum { KM_LANE_VALUES = 16, KM_LANE_RUN = 4, KM_MOST_PARTS = 1024 };

/* Shared memory starts with this many bytes of counters, and then has 8 bytes for each part. */
enum { KM_SELECT_HEADER_BYTES = 64 };

typedef struct km_select_output {
    void *data;
    long long row_stride;
    long long column_stride;
} km_select_output;

typedef struct km_select_params {
    const void *input;
    long long input_stride;
    km_select_output values; /* also the `out` of log_softmax and row_mean; null for argmax */
    km_select_output indices;
    const float *temperature; /* or null */
    long long temperature_stride;
    unsigned rows, columns, k;
    unsigned log_probabilities;

    unsigned warps;       /* in a block; the grid's x counts the blocks that share a row */
    unsigned part_shift;  /* a part is 1 << part_shift tiles */
    unsigned steps;       /* the tiles that each warp takes, counting those past the row's end */
    unsigned early_steps; /* those whose tiles are prefetched while the previous kernel still runs */

    unsigned row_per_warp; /* row_mean: no row is longer than a tile, and each warp has its own */
    unsigned kept_steps;   /* log_softmax: those whose tiles stay in shared memory for the second pass */

    /* Top-k: see rows/common/candidates.cuh and rows/topk.cuh. */
    unsigned groups;      /* a power of two, from 2k to 512 */
    unsigned most_ranked; /* at least `groups` */
    unsigned crowd;       /* at least k */
    unsigned shelf_slack;

    /* Offsets into shared memory. */
    unsigned inbox_at, maxima_at, pool_at, columns_at;
    unsigned runs_at; /* top-k's staging buffer, or log_softmax's kept tiles */
} km_select_params;
