/* What the parts of the model reader share. blocks/ derives a model's shapes, and entries/ turns them into
 * manifest entries through the functions here. */
#pragma once

#include "model/model.h"
#include "model/quantization.h"

/* Faults go to `config`. */
typedef struct km_planner {
    km_config config;
    km_quantization quantization;
    km_model_options options; /* with every default filled in */
    km_workload *workload;
    unsigned forms;  /* all that the linear layers have had so far */
    size_t products; /* the entries of products so far */
} km_planner;

/* ---- planner.c ---- */

/* Adds an entry from the JSON text of its fields, so that it passes a manifest's checks. If it fails them,
 * the config is refused or, given `optional`, that part of the model is noted as left out. */
__attribute__((format(printf, 4, 5))) void km_plan_entry(km_planner *planner, const char *optional,
                                                         const char *op, const char *fields, ...);

typedef struct km_field_text {
    char text[40];
} km_field_text;

/* The field `name` with --max-m for its value, after a comma; empty without that option. */
km_field_text km_row_limit(const km_planner *planner, const char *name);

/* The name of the checkpoint's FP8 type on the target. */
const char *km_fp8_name(const km_planner *planner);

/* ---- entries/products.c ---- */

/* A linear layer with an [n, k] weight, in each form that the quantisation leaves it in. `what` is for notes.
 * Returns those forms. */
unsigned km_plan_linear(km_planner *planner, const char *what, km_module module, int64_t n, int64_t k);

/* A gate_up layer that has `forms`, with the gate in its epilogue. */
void km_plan_fused_gate(km_planner *planner, unsigned forms, int64_t n, int64_t k, const char *activation);

/* A router or an lm_head: never quantised, and called for the model's dtype and for FP32. */
void km_plan_scores(km_planner *planner, int64_t n, int64_t k);

/* A product per head with a slice of a weight that has `forms`. */
void km_plan_per_head(km_planner *planner, unsigned forms, int64_t heads, int64_t n, int64_t k);

/* One rank's routed experts, in each form that the quantisation leaves them in. */
void km_plan_experts(km_planner *planner, km_module module, int64_t experts, int64_t hidden, int64_t inner,
                     const char *activation);

/* Ends a block. If it was left out, its linear layers, for which `module` stands, get open shapes, as does
 * its gate if it has an `activation`. */
void km_plan_end_block(km_planner *planner, km_module module, const char *activation);

/* Kernels for the calls that an engine makes and no config implies. It comes after all the layers. */
void km_plan_open_shapes(km_planner *planner);

/* ---- entries/attention.c ---- */

/* Attention over a paged KV cache, in the model's dtype and in FP8 if the checkpoint or an option says so. */
void km_plan_paged_attention(km_planner *planner, int64_t head_size, int64_t value_size, bool softcap);

void km_plan_rotary(km_planner *planner);

/* ---- entries/rows.c ---- */

/* For these three, `columns` is 0 for any width, and `forms` are those of the layer that reads the result. */
void km_plan_quantizer(km_planner *planner, unsigned forms, int64_t columns);
void km_plan_norm(km_planner *planner, unsigned forms, int64_t columns);
void km_plan_gate(km_planner *planner, unsigned forms, int64_t columns, const char *activation);

void km_plan_routing(km_planner *planner, int64_t experts, int64_t groups);

/* Everything that picks tokens from logits. */
void km_plan_selection(km_planner *planner, int64_t vocabulary);
