/* The argument of the sampler. Both the host and the templates include this file. */
#pragma once

#include "rows/tiles/params.h"

/* The values of kmint_filter_order and kmint_log_probability_kind. */
enum { KM_FILTER_SEQUENTIAL, KM_FILTER_JOINT, KM_FILTER_MIN_P_FIRST };
enum { KM_LOG_TEMPERED, KM_LOG_RAW, KM_LOG_FILTERED };

/* The most threads on an SM. Each then has 96 registers; with 80 the kernel would spill. */
enum { KM_SAMPLE_THREADS = 640 };

/* Shared memory has this much room for a row's settings. */
enum { KM_SAMPLE_SETTINGS_BYTES = 80 };

/* One number for each row. */
typedef struct km_sample_setting {
    const void *data; /* or null */
    long long stride;
    unsigned is_int64; /* otherwise int32, or FP32 */
} km_sample_setting;

typedef struct km_sample_params {
    /* The logits, the temperatures and the launch. The tokens are its `indices`, and their log-probabilities
     * its `values`. `top.k` is the largest top-k for which a single pass has room. */
    km_tiles_params select;
    km_sample_setting seeds, positions, top_k, top_p, min_p;
    unsigned filter_order, log_probability_kind;
} km_sample_params;
