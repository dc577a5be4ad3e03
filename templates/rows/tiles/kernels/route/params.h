/* The argument of the router's kernel. Both the host and the template include this file. */
#pragma once

#include "rows/tiles/params.h"

enum { KM_ROUTE_WARPS = 4 }; /* in a block; each has a token */

typedef struct km_route_params {
    const void *logits;
    long long token_stride, expert_stride;
    const void *bias; /* or null */
    long long bias_stride;
    km_tiles_output weights, experts;
    unsigned bias_dtype;
    unsigned tokens, k;
    unsigned top_groups;
    unsigned sigmoid; /* otherwise softmax */
    unsigned renormalize;
    float scale;
    unsigned shared_experts; /* the columns after the first k */
    float shared_weight;
} km_route_params;
