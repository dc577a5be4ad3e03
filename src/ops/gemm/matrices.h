/* A product's operands as batches of matrices. */
#pragma once

#include "base/dtype.h"
#include "ops/gemm/gemm.h"

/* A checked tensor, padded in front to three dimensions. */
typedef struct km_matrices {
    int64_t batch, rows, columns;
    km_gemm_view view;
} km_matrices;

static inline int64_t km_size_from_end(const kmint_tensor *tensor, int back) {
    return back <= tensor->rank ? tensor->shape[tensor->rank - back] : 1;
}

static inline int64_t km_stride_from_end(const kmint_tensor *tensor, int back) {
    return km_size_from_end(tensor, back) > 1 ? tensor->strides[tensor->rank - back] : 0;
}

static inline km_matrices km_as_matrices(const kmint_tensor *tensor) {
    return (km_matrices){km_size_from_end(tensor, 3),
                         km_size_from_end(tensor, 2),
                         km_size_from_end(tensor, 1),
                         {tensor->data, km_stride_from_end(tensor, 3), km_stride_from_end(tensor, 2),
                          km_stride_from_end(tensor, 1)}};
}

static inline km_matrices km_transposed(km_matrices x) {
    return (km_matrices){x.batch,
                         x.columns,
                         x.rows,
                         {x.view.data, x.view.batch_stride, x.view.column_stride, x.view.row_stride}};
}

static inline bool km_is_or_one(int64_t size, int64_t wanted) {
    return size == wanted || size == 1;
}

/* Whether every row is contiguous and starts at a multiple of 16 bytes, as TMA needs. */
static inline bool km_rows_aligned(km_matrices x, int element_bytes) {
    const uint64_t strides = (uint64_t)(x.view.batch_stride | x.view.row_stride) * (uint64_t)element_bytes;
    return (x.columns == 1 || x.view.column_stride == 1) && (x.rows == 1 || x.view.row_stride != 0) &&
           ((uintptr_t)x.view.data | strides) % 16 == 0 && strides < UINT64_C(1) << 40;
}

/* For an operand seen as [M or N, K]. */
static inline bool km_is_k_major(km_matrices x) {
    return x.view.row_stride != 1 || x.view.column_stride <= 1;
}
