/* The argument of the FP8 quantiser. Both the host and the template include this file. */
#pragma once

/* The columns that one thread converts at a time. */
enum { KM_QUANTIZE_RUN = 8 };

typedef struct km_quantize_view {
    void *data;
    long long batch_stride;
    long long row_stride;
    long long column_stride;
} km_quantize_view;

typedef struct km_quantize_params {
    km_quantize_view input, out, scales;
    unsigned batch, rows, columns;
    unsigned aligned; /* every run of input and out is contiguous, and starts at a multiple of its size */
} km_quantize_params;
