/* The arguments of the kernels that sort a layer's choices and combine its results. Both the host and the
 * templates include this file. A choice is one of a token's k experts; each that names an expert of this rank
 * gets a row. */
#pragma once

#include "gemm/schedule/choices.h"
#include "rows/teams/params.h"

enum { KM_SORT_EXPERTS_PER_BLOCK = 8, KM_SORT_MOST_THREADS = 1024, KM_SORT_SHARED_BYTES = 128 };
enum { KM_COMBINE_THREADS = 128, KM_COMBINE_RUN = 8 };

typedef struct km_sort_params {
    const void *experts; /* [tokens, k] */
    long long token_stride, choice_stride;
    int experts_are_i64;
    int tokens, k, expert_count;
    int *offsets;       /* [expert_count]: where each expert's rows end */
    int *token_of_row;  /* [tokens * k]; not set past the last expert's rows */
    int *row_of_choice; /* [tokens * k]; -1 for a choice that has no row */
    unsigned threads;   /* in a block */
} km_sort_params;

typedef struct km_sort_and_quantize_params {
    km_layer_params quantize;
    km_sort_params sort;
    unsigned quantizing_blocks; /* these come first in the grid */
} km_sort_and_quantize_params;

typedef struct km_combine_params {
    /* A row of expert output for each choice. Rows are 16-byte aligned, and padded to whole runs of
     * KM_COMBINE_RUN columns, which is what one thread takes. */
    const void *rows;
    long long row_stride;
    const int *row_of_choice;
    km_choices choices; /* if given, in place of row_of_choice: one token's, whose rows are in their order */
    const float *weights; /* [tokens, k] */
    long long weights_token_stride, weights_choice_stride;
    void *out; /* [tokens, columns] */
    long long out_token_stride, out_column_stride;
    int out_aligned; /* each run of out is one aligned packet */
    float scale;     /* of the finished sum */
    int k, columns;
    unsigned blocks_per_token;
} km_combine_params;
