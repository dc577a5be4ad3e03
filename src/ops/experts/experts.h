/* What the ops of an expert layer share. */
#pragma once

#include "base/dtype.h"
#include "experts/params.h"
#include "ops/gemm/gemm.h"

enum {
    KM_MOE_EXPERTS,
    KM_MOE_HIDDEN,
    KM_MOE_INTERMEDIATE,
    KM_MOE_DTYPE,
    KM_MOE_WEIGHT_DTYPE, /* zero for x's */
    KM_MOE_SCALES,
    KM_MOE_ACTIVATION,    /* a kmint_activation, less 1 */
    KM_MOE_WEIGHT_FORMAT, /* this and the next are a km_packing */
    KM_MOE_GROUP
};

/* moe's scales are KM_SCALES_*, or this where those of the activations are given. */
enum { KM_MOE_STATIC_SCALES = KM_SCALES_BLOCK + 1 };

/* Up to this many choices, the sort has small blocks, and can share its launch with the quantiser. */
enum { KM_FEW_CHOICES = 1024 };

typedef struct km_sort_and_quantize_args {
    km_sort_params sort;
    kmint_quantize_args quantize;
} km_sort_and_quantize_args;

typedef struct km_combine_args {
    kmint_tensor rows; /* [tokens * k, h], as km_combine_params describes them */
    kmint_tensor weights;
    kmint_tensor out;
    const int32_t *row_of_choice;
    km_choices choices;
    float scale;
} km_combine_args;

/* Appends the launches of a call whose operands are checked, and sets the sequence's entry, which is not yet
 * complete. */
kmint_status km_moe_compose(const kmint_moe_args *args, km_sequence *sequence);
