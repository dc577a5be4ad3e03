/* The argument of the row_sum, cumsum and layer_norm kernels. Both the host and the templates include this
 * file. rows/sums/tree.cuh explains the terms. */
#pragma once

enum {
    KM_SUMS_THREADS = 512, /* in a block */
    KM_SUMS_RUN = 16,      /* adjacent columns that a thread takes in one step */
    KM_SUMS_STEP_BITS = 18 /* a row takes at most 2 to this power of steps */
};

/* Element (batch, row, column) of a tensor. A dimension that the tensor lacks has a stride of 0. */
typedef struct km_sums_view {
    void *data; /* null for an optional operand that is absent */
    long long batch_stride, row_stride, column_stride;
} km_sums_view;

typedef struct km_sums_params {
    km_sums_view input, out;
    unsigned batch, rows, columns;

    unsigned team_shift;    /* a team has 1 << team_shift threads */
    unsigned spacing_shift; /* and they are 1 << spacing_shift apart in the block */
    unsigned steps;

    unsigned squares; /* row_sum: whether it sums the squares of the elements */

    /* layer_norm */
    float eps;
    km_sums_view weight, bias; /* optional: one element per column, in the input's dtype */
    km_sums_view mean, rstd;   /* optional: one FP32 element per row */
} km_sums_params;
