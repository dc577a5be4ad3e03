/* Random operands for one case of the sweep. */
#pragma once

#include "ops/experts/experts.h"

typedef struct sweep_operands {
    km_gemm_shape shape;
    /* A dense product walks over copies of b. A grouped one has a single b, and walks over routings. */
    int copies;
    kmint_gemm_args args;
    int32_t *offsets; /* [copies][experts] */
    int32_t *a_index;
} sweep_operands;

sweep_operands sweep_allocate(const km_gemm_shape *shape);
void sweep_free(const sweep_operands *operands);

kmint_gemm_args sweep_dense_args(const sweep_operands *operands, int copy);
void sweep_describe(const sweep_operands *operands, int copy, km_call *call);

size_t sweep_bytes(const kmint_tensor *tensor);
