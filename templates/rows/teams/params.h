/* The arguments of the kernels in which a team of threads takes a row. Both the host and the templates
 * include this file.
 *
 * A *team* is some or all of a block's threads. A *run* is the adjacent columns that one thread loads and
 * stores together. In each *step* along the row, the team's threads take adjacent runs. */
#pragma once

/* How a kernel's teams are formed. */
enum {
    KM_TEAM_PER_SLICE, /* KM_SLICE_TEAM adjacent threads take a slice of a row, where no row is reduced */
    KM_TEAM_PER_ROW,   /* a power of two of a warp's lanes, or else the whole block, take a row */
    KM_TEAM_SPACED     /* a power of two of evenly spaced threads take a row, or its slice blockIdx.z */
};

enum {
    KM_SLICE_TEAM = 16,      /* with runs of 8, one step covers the 128 columns that share a block scale */
    KM_SPACED_THREADS = 512, /* in a block of spaced teams */
    KM_TEAM_BUFFERS = 2,     /* in its shared memory, each of a float for every thread */
    KM_SUM_STEP_BITS = 18    /* the sum of a row takes at most 2 to this power of steps */
};

/* A row of at most so many columns, or in a softmax of one run, is too little work for a thread. So each
 * takes several such rows. */
enum { KM_FEW_SUMMED_COLUMNS = 8, KM_ROWS_PER_THREAD = 8 };

/* In the softmax of rows that are adjacent in memory, a thread may take so many adjacent columns. */
enum { KM_SOFTMAX_STRETCH = 32 };

/* [batch, rows, columns]. Strides count bytes. */
typedef struct km_team_view {
    void *data; /* null for an operand that is absent */
    long long batch_stride, row_stride, column_stride;
} km_team_view;

/* Every kernel's argument starts with this. */
typedef struct km_team_params {
    unsigned long long all_rows; /* batch * rows */
    unsigned rows;
    unsigned columns;       /* that a team walks */
    unsigned slices;        /* in a row */
    unsigned steps;         /* in a row, or in a slice */
    unsigned team_size;     /* in threads */
    unsigned team_shift;    /* the base-2 logarithm of the team's size, rounded up */
    unsigned spacing_shift; /* a spaced team's threads are 1 << spacing_shift apart */
    unsigned teams;         /* in a block */
    unsigned held;          /* all runs are whole and aligned, and fit in registers; strides fit in 32 bits */
    km_team_view input, out;
} km_team_params;

/* Where the scales of FP8 results come from. */
enum { KM_SCALE_PER_ROW, KM_SCALE_PER_BLOCK, KM_SCALE_STATIC };

/* The quantiser, the gate and RMSNorm. */
typedef struct km_layer_params {
    km_team_params team;
    km_team_view second; /* the gate's `up`, or RMSNorm's residual */
    km_team_view codes;
    km_team_view scales; /* read if they are static, else written */
    unsigned ue8m0;      /* scales are rounded up to powers of two */
    float limit;         /* of a clamped gate */

    /* RMSNorm: */
    float epsilon, weight_offset, inverse_columns;
    unsigned rows_ahead;    /* a block prefetches the row this far past its own; 0 for none */
    unsigned first_key_row; /* a batch's rows from this one on take key_weight */
    km_team_view weight, key_weight, sum_out;
} km_layer_params;

/* The gate's backward pass. `layer.team.out` takes the gradients as `layer.team.input` holds the branches. */
typedef struct km_gate_backward_params {
    km_layer_params layer;
    km_team_view gradient; /* of the gate's result */
    km_team_view up_out;   /* the second half of `out` */
} km_gate_backward_params;

/* row_sum and cumsum. */
typedef struct km_sum_params {
    km_team_params team;
    km_team_view origin, center, factor, slice_sums; /* as in kmint_sum_args, like the rest */
    unsigned slice_columns;
    unsigned about_mean, squares, magnitudes, root;
    float divisor;
} km_sum_params;

typedef struct km_layer_norm_params {
    km_team_params team;
    km_team_view weight, bias; /* one element per column, in the input's dtype */
    km_team_view mean, rstd;   /* one FP32 element per row */
    float eps;
} km_layer_norm_params;

typedef struct km_short_softmax_params {
    km_team_params team;
    unsigned log_probabilities;
    unsigned in_stretches; /* a thread's runs are adjacent, and make one KM_SOFTMAX_STRETCH */
} km_short_softmax_params;

enum { KM_ROUTE_WARPS = 4 }; /* in a block of the router; each has a token */

typedef struct km_route_params {
    km_team_params team; /* its input is the logits, and its `out` the weights */
    km_team_view bias, experts;
    unsigned bias_dtype;
    unsigned k;
    unsigned top_groups;
    unsigned sigmoid; /* otherwise softmax */
    unsigned renormalize;
    float scale;
    unsigned shared_experts; /* the columns after the first k */
    float shared_weight;
} km_route_params;

enum { KM_ROTARY_THREADS = 128 }; /* in a block */

typedef struct km_rotary_params {
    km_team_params team; /* a batch is a token, and its rows are the teams of its query, key and value */
    km_team_view key, key_out, positions, table;
    km_team_view value, slots, key_cache, value_cache; /* a cache's batch is a slot */
    unsigned cache_slots;                              /* zero without a cache */
    unsigned query_heads, key_heads, heads_per_team;
    unsigned query_teams, key_teams; /* for each token. The value has as many as the key */
    unsigned pairs;                  /* of columns that are turned, in each head */
    unsigned table_rows;
    unsigned positions_are_i64, slots_are_i64, interleaved, inverse;
} km_rotary_params;
