/* What the parts of the model reader share: model.c derives the shapes, and planner.c their entries. */
#pragma once

#include "model/model.h"
#include "model/quantization.h"

/* Faults go to `config`. */
typedef struct km_planner {
    km_config config;
    km_quantization quantization;
    km_model_options options; /* with every default filled in */
    km_workload *workload;
} km_planner;

/* A linear layer with an [n, k] weight, in each form that the quantisation leaves it in. `what` is for notes.
 * Returns those forms. */
unsigned km_plan_linear(km_planner *planner, const char *what, km_module module, int64_t n, int64_t k);

/* A router or an lm_head: never quantised, and called for the model's dtype and for FP32. */
void km_plan_scores(km_planner *planner, int64_t n, int64_t k);

/* A product per head with a slice of a weight that has `forms`. */
void km_plan_per_head(km_planner *planner, unsigned forms, int64_t heads, int64_t n, int64_t k);

/* Everything that picks tokens from logits. */
void km_plan_selection(km_planner *planner, int64_t vocabulary);
