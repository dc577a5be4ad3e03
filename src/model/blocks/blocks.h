/* The blocks of a transformer. Each derives its shapes on one rank, as SGLang and vLLM fuse and shard it. */
#pragma once

#include "model/planner.h"

typedef struct km_model {
    km_planner *planner;
    km_config *config;
    int64_t hidden;
    int64_t layers;
    int eagle; /* the generation of an EAGLE draft, 1 or 3; else 0 */
} km_model;

#define KM_SERVED_BY_OPEN_SHAPES "open-shape kernels serve their linear layers"

void km_plan_attention(const km_model *m);

/* Dense MLPs, shared experts, the router and the routed experts. */
void km_plan_feed_forward(const km_model *m);
