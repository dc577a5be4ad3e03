/* What the ops of an expert layer share. */
#pragma once

#include "base/dtype.h"
#include "experts/params.h"
#include "ops/gemm/gemm.h"

/* The fields of grouped_matmul and of moe_matmul. */
enum {
    KM_GROUPED_EXPERTS, /* in a problem, the next power of two */
    KM_GROUPED_N,
    KM_GROUPED_K,
    KM_GROUPED_DTYPE,
    KM_GROUPED_B_DTYPE,   /* zero for the same as a's */
    KM_GROUPED_OUT_DTYPE, /* zero for km_gemm_default_out */
    KM_GROUPED_B_LAYOUT,  /* zero where K is the contiguous dimension */
    KM_GROUPED_SCALES,
    KM_GROUPED_ACTIVATION,
    KM_GROUPED_ROWS, /* the bucket of all the groups' rows; zero in an unaligned problem, which serves every
                        count */
    KM_GROUPED_UNALIGNED
};

enum {
    KM_MOE_EXPERTS,
    KM_MOE_HIDDEN,
    KM_MOE_INTERMEDIATE,
    KM_MOE_DTYPE,
    KM_MOE_WEIGHT_DTYPE, /* zero for x's */
    KM_MOE_SCALES,
    KM_MOE_ACTIVATION
};

/* moe's scales are KM_SCALES_*, or this where those of the activations are given. */
enum { KM_MOE_STATIC_SCALES = KM_SCALES_BLOCK + 1 };

/* Activations are quantised to E4M3 whatever the weights are. */
static inline kmint_dtype km_moe_code_dtype(kmint_dtype weight) {
    return km_dtype_is_fnuz(weight) ? KMINT_E4M3FNUZ : KMINT_E4M3;
}

/* A product inside `moe`, where the offsets come from the sort. */
typedef struct km_moe_matmul_args {
    kmint_grouped_matmul_args product;
    /* Optional: for each row of out, its row of a and of a's scales. The op is then moe_matmul, and otherwise
     * grouped_matmul. */
    const int32_t *a_index;
    bool k_major_only; /* any other b takes the unaligned kernel, which is the one that an entry of moe covers
                        */
    bool offsets_are_ready; /* a launch between the sort and this one releases its successor only after its
                               own wait */
} km_moe_matmul_args;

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
    float scale;
} km_combine_args;

/* ---- grouped.c ---- */

km_problem km_grouped_problem(const km_gemm_shape *shape); /* from exact sizes */
km_gemm_shape km_grouped_shape_of(const km_problem *problem);

/* ---- grouped_describe.c ---- */

/* For operands that have passed km_check_operands. Messages name `op`. */
kmint_status km_grouped_describe(const char *op, const km_moe_matmul_args *all, km_call *call);

/* ---- scales.c ---- */

/* The ways in which a scale can be read for an [E, N, K] weight. A small weight's may fit both. */
typedef struct km_weight_scales {
    bool outer, block;
    km_gemm_view view; /* as km_gemm_params takes it */
} km_weight_scales;

/* Refuses scales that fit neither way. `weight` is [E, N, K]. */
kmint_status km_read_weight_scales(const char *op, const char *name, const kmint_tensor *scale,
                                   const kmint_tensor *weight, km_weight_scales *scales);

/* ---- moe_compose.c ---- */

kmint_status km_moe_compose(const void *arguments, km_sequence *sequence);
