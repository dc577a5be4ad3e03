/* The tensors that callers pass: their text for messages, and exact tests of their layout. */
#pragma once

#include "base/dtype.h"

/* The largest size of any dimension. Tile coordinates are 32-bit, and may run a little past the end. */
#define KM_LARGEST_SIZE (INT32_MAX - 1023)

/* A kmint_tensor or a kmint_tensor4, into which it points. */
typedef struct km_view {
    void *data;
    kmint_dtype dtype;
    int rank;
    const int64_t *shape, *strides;
} km_view;

static inline km_view km_view_of_tensor(const kmint_tensor *tensor) {
    return (km_view){tensor->data, tensor->dtype, tensor->rank, tensor->shape, tensor->strides};
}

static inline km_view km_view_of_tensor4(const kmint_tensor4 *tensor) {
    return (km_view){tensor->data, tensor->dtype, tensor->rank, tensor->shape, tensor->strides};
}

typedef struct km_tensor_text {
    char text[96];
} km_tensor_text;

/* "[64, 4096]" */
km_tensor_text km_list_text(const int64_t *values, int count);

/* These take the address of a checked tensor of either type, or of a view. */
#define km_shape_text(tensor) km_list_text((tensor)->shape, (tensor)->rank)
#define km_strides_text(tensor) km_list_text((tensor)->strides, (tensor)->rank)
#define km_tensor_given(tensor) ((tensor)->data || (tensor)->dtype != KMINT_DTYPE_NONE)

/* Ops reach the rest through km_check_operands. */

/* Checks what every tensor must meet: a known dtype, a rank within the bounds, sizes and strides in range
 * and, unless it is empty, an address that is not null and is aligned to the element. */
kmint_status km_view_check(const char *op, const char *name, km_view view, int least_rank, int most_rank,
                           int64_t largest_size);

/* Refuses a checked output in which two elements share an address. */
kmint_status km_view_check_distinct(const char *op, const char *name, km_view output);

/* Refuses a checked output that shares a byte with `other`. Views that interleave without touching, such as
 * two column ranges of one buffer, pass. */
kmint_status km_view_check_apart(const char *op, const char *output_name, km_view output,
                                 const char *other_name, km_view other);
