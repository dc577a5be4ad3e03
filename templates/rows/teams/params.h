/* The argument of the quantiser, the gate and RMSNorm. Both the host and the templates include this file.
 *
 * A *run* is KM_RUN adjacent columns, which one thread loads and stores together. A *team* of threads takes a
 * *segment*: a whole row, or a slice of one where nothing is reduced along the row. At each *step* the team's
 * threads take adjacent runs. */
#pragma once

enum { KM_RUN = 8 };

/* The team of a slice. One of its steps covers the 128 columns that share a block scale. */
enum { KM_SLICE_TEAM = 16 };

/* Where the scales of FP8 results come from. */
enum { KM_SCALE_PER_ROW, KM_SCALE_PER_BLOCK, KM_SCALE_STATIC };

/* [batch, rows, columns]. Strides count bytes. */
typedef struct km_team_view {
    void *data; /* null for an operand that is absent */
    long long batch_stride;
    long long row_stride;
    long long column_stride;
} km_team_view;

typedef struct km_team_params {
    unsigned lines; /* batch * rows */
    unsigned rows;
    unsigned columns;    /* of the result */
    unsigned segments;   /* in a row */
    unsigned steps;      /* in a segment */
    unsigned team_size;  /* a power of two up to a warp, or else the whole block */
    unsigned team_shift; /* a thread's index, shifted by this, is its team's within the block */
    unsigned teams;      /* in a block */
    unsigned aligned;    /* every run is contiguous and aligned for one access, and strides fit in 32 bits */
    unsigned held;       /* also, no run is partial, and a thread's runs all fit in its registers */
    unsigned ue8m0;      /* scales are rounded up to powers of two */
    float epsilon, weight_offset, inverse_columns; /* RMSNorm */
    unsigned rows_ahead;    /* RMSNorm: a block prefetches the row this far past its own; 0 for none */
    unsigned first_key_row; /* RMSNorm: a batch's rows from this one on take key_weight */

    km_team_view input;
    km_team_view second; /* the gate's `up`, or RMSNorm's residual */
    km_team_view out, codes;
    km_team_view scales;                      /* read if they are static, else written */
    km_team_view weight, key_weight, sum_out; /* RMSNorm */
} km_team_params;
