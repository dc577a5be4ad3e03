/* Checks on the tensors that callers pass. Messages read "<op>: <name> ...".
 *
 * They run on every call, so each passes ordinary tensors inline and leaves the rest to an exact test. */
#pragma once

#include "base/dtype.h"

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

/* The bytes from a checked tensor's first element to the end of its last, if it is not empty. */
static inline int64_t km_tensor_span(const kmint_tensor *tensor) {
    int64_t last = 0;
    for (int i = 0; i < 3 && i < tensor->rank; i++)
        last += (tensor->shape[i] ? tensor->shape[i] - 1 : 0) * tensor->strides[i];
    return (last + 1) * km_dtype_bytes(tensor->dtype);
}

kmint_status km_tensor_check_exactly(const char *op, const char *name, const kmint_tensor *tensor,
                                     int least_rank, int most_rank);
kmint_status km_tensor_check_distinct_exactly(const char *op, const char *name, const kmint_tensor *output);
kmint_status km_tensor_check_apart_exactly(const char *op, const char *output_name,
                                           const kmint_tensor *output, const char *other_name,
                                           const kmint_tensor *other);

/* Checks what every tensor must meet: a known dtype, a rank within the bounds, sizes and strides in range
 * and, unless it is empty, an address that is not null and is aligned to the element. */
static inline kmint_status km_tensor_check(const char *op, const char *name, const kmint_tensor *tensor,
                                           int least_rank, int most_rank) {
    const uintptr_t bytes = (uintptr_t)km_dtype_bytes(tensor->dtype), address = (uintptr_t)tensor->data;
    /* With a dtype of no size, the mask is all ones. */
    uint64_t unusual = address & (bytes - 1);
    for (int i = 0; i < 3 && i < tensor->rank; i++)
        unusual |= (uint64_t)tensor->shape[i] >> 24 | (uint64_t)tensor->strides[i] >> 32;
    if (__builtin_expect(!unusual && address && tensor->rank >= least_rank && tensor->rank <= most_rank, 1))
        return KMINT_OK;
    return km_tensor_check_exactly(op, name, tensor, least_rank, most_rank);
}

/* Refuses a checked output in which two elements share an address. */
static inline kmint_status km_tensor_check_distinct(const char *op, const char *name,
                                                    const kmint_tensor *output) {
    /* Row-major, with or without gaps: each stride clears all that the later dimensions span. */
    int64_t inner = 1;
    for (int i = output->rank - 1; i >= 0; i--) {
        if (output->shape[i] <= 1)
            continue;
        if (__builtin_expect(output->strides[i] < inner, 0))
            return km_tensor_check_distinct_exactly(op, name, output);
        inner = output->strides[i] * output->shape[i];
    }
    return KMINT_OK;
}

/* Refuses a checked output that shares a byte with `other`, which may be absent. Views that interleave
 * without touching, such as two column ranges of one buffer, pass. */
static inline kmint_status km_tensor_check_apart(const char *op, const char *output_name,
                                                 const kmint_tensor *output, const char *other_name,
                                                 const kmint_tensor *other) {
    if (!other->data)
        return KMINT_OK;
    const uintptr_t first = (uintptr_t)output->data, second = (uintptr_t)other->data;
    const bool apart = first < second ? second - first >= (uint64_t)km_tensor_span(output)
                                      : first - second >= (uint64_t)km_tensor_span(other);
    return __builtin_expect(apart, 1)
               ? (kmint_status)KMINT_OK
               : km_tensor_check_apart_exactly(op, output_name, output, other_name, other);
}
