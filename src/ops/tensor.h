/* Checks on the tensors that callers pass. Messages read "<op>: <name> ...". */
#pragma once

#include <kmint.h>
#include <stdbool.h>

/* The largest size of any dimension. Tile coordinates are 32-bit, and may run a little past the end. */
#define KM_LARGEST_SIZE (INT32_MAX - 1023)

typedef struct km_tensor_text {
    char text[80];
} km_tensor_text;

/* "[64, 4096]" */
km_tensor_text km_shape_text(const kmint_tensor *tensor);
km_tensor_text km_strides_text(const kmint_tensor *tensor);

static inline bool km_tensor_given(const kmint_tensor *tensor) {
    return tensor->data || tensor->dtype != KMINT_DTYPE_NONE;
}

/* Checks what every tensor must meet: a known dtype, a rank within the bounds, sizes and strides in range
 * and, unless it is empty, an address that is not null and is aligned to the element. */
kmint_status km_tensor_check(const char *op, const char *name, const kmint_tensor *tensor, int least_rank,
                             int most_rank);

/* Refuses a checked output in which two elements share an address. */
kmint_status km_tensor_check_distinct(const char *op, const char *name, const kmint_tensor *output);

/* Refuses a checked output that shares a byte with `other`, which may be absent. Views that interleave
 * without touching, such as two column ranges of one buffer, pass. */
kmint_status km_tensor_check_apart(const char *op, const char *output_name, const kmint_tensor *output,
                                   const char *other_name, const kmint_tensor *other);
