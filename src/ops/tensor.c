#include "ops/tensor.h"

#include "base/error.h"
#include "base/util.h"

#include <inttypes.h>
#include <stdio.h>

/* Far beyond any device's memory, and small enough that sums of a few spans cannot overflow. */
#define LARGEST_SPAN (INT64_C(1) << 56)

km_tensor_text km_list_text(const int64_t *values, int count) {
    km_tensor_text list = {"["};
    size_t used = 1;
    for (int i = 0; i < count && i < 4; i++)
        used += (size_t)snprintf(list.text + used, sizeof list.text - used, "%s%" PRId64, i ? ", " : "",
                                 values[i]);
    list.text[used] = ']';
    return list;
}

kmint_status km_view_check(const char *op, const char *name, km_view view, int least_rank, int most_rank,
                           int64_t largest_size) {
    const int bytes = km_dtype_bytes(view.dtype);
    if (bytes == 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s has dtype %d; it must be given, with a kmint_dtype", op,
                       name, (int)view.dtype);
    if (view.rank < least_rank || view.rank > most_rank)
        return least_rank == most_rank
                   ? km_fail(KMINT_ERROR_INVALID, "%s: %s has %d dimensions; it must have %d", op, name,
                             view.rank, least_rank)
                   : km_fail(KMINT_ERROR_INVALID, "%s: %s has %d dimensions; it must have from %d to %d", op,
                             name, view.rank, least_rank, most_rank);
    bool empty = false;
    for (int i = 0; i < view.rank; i++) {
        int64_t span = 0;
        if (view.shape[i] < 0 || view.shape[i] > largest_size)
            return km_fail(KMINT_ERROR_INVALID, "%s: %s is %s; sizes must be from 0 to %" PRId64, op, name,
                           km_shape_text(&view).text, largest_size);
        if (view.strides[i] < 0 || __builtin_mul_overflow(view.shape[i], view.strides[i], &span) ||
            span > LARGEST_SPAN)
            return km_fail(KMINT_ERROR_INVALID,
                           "%s: %s has strides %s; they must not be negative, or span over 2^56 elements", op,
                           name, km_strides_text(&view).text);
        empty |= view.shape[i] == 0;
    }
    if (empty)
        return KMINT_OK;
    if (!view.data)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: %s is %s but its data is null; only an empty tensor's may be", op, name,
                       km_shape_text(&view).text);
    if ((uintptr_t)view.data & (uintptr_t)(bytes - 1))
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is at %p; %s data must be aligned to %d bytes", op, name,
                       view.data, km_dtype_name(view.dtype), bytes);
    return KMINT_OK;
}

/* Overlap is a question about sums: is there a choice of counts, each from 0 to its term's `most`, for which
 * the sum of count * stride falls in a range? */
typedef struct term {
    int64_t stride;
    int64_t most;
} term;

typedef struct sum {
    term terms[8]; /* by falling stride, each stride once */
    int count;
} sum;

static void add_term(sum *to, int64_t stride, int64_t most) {
    if (stride == 0 || most == 0)
        return;
    int at = 0;
    while (at < to->count && to->terms[at].stride > stride)
        at++;
    if (at < to->count && to->terms[at].stride == stride) {
        to->terms[at].most += most;
        return;
    }
    for (int i = to->count++; i > at; i--)
        to->terms[i] = to->terms[i - 1];
    to->terms[at] = (term){stride, most};
}

static int64_t largest_value(const sum *of, int first) {
    int64_t total = 0;
    for (int i = first; i < of->count; i++)
        total += of->terms[i].stride * of->terms[i].most;
    return total;
}

/* A depth-first search. Real views leave one or two counts to try for each term. If `steps` runs out it
 * answers yes, so that an unclear overlap is refused. */
// NOLINTNEXTLINE(misc-no-recursion): at most eight deep
static bool reaches(const sum *of, int first, int64_t low, int64_t high, int *steps) {
    if (high < 0)
        return false;
    if (first == of->count)
        return low <= 0;
    const term *next = &of->terms[first];
    const int64_t least = km_ceil_div(km_max(low - largest_value(of, first + 1), 0), next->stride);
    const int64_t most = km_min(high / next->stride, next->most);
    for (int64_t count = least; count <= most; count++) {
        const int64_t taken = count * next->stride;
        if (--*steps < 0 || reaches(of, first + 1, low - taken, high - taken, steps))
            return true;
    }
    return false;
}

enum { SEARCH_STEPS = 1 << 16 };

static bool is_empty(const km_view *tensor) {
    for (int i = 0; i < tensor->rank; i++)
        if (tensor->shape[i] == 0)
            return true;
    return false;
}

static bool overlaps_itself(const km_view *tensor) {
    sum dimensions = {0};
    for (int i = 0; i < tensor->rank; i++) {
        const int before = dimensions.count;
        add_term(&dimensions, tensor->strides[i], tensor->shape[i] - 1);
        if (tensor->shape[i] > 1 && dimensions.count == before)
            return true; /* a zero or a repeated stride */
    }
    /* Two elements meet if steps forward along one dimension can be undone along those of smaller stride. */
    int steps = SEARCH_STEPS;
    for (int i = 0; i + 1 < dimensions.count; i++) {
        const term *outer = &dimensions.terms[i];
        const int64_t inner = largest_value(&dimensions, i + 1);
        if (outer->stride > inner)
            continue;
        sum difference = dimensions;
        difference.terms[i].most--;
        for (int j = i + 1; j < difference.count; j++)
            difference.terms[j].most *= 2;
        if (reaches(&difference, i, inner - outer->stride, inner - outer->stride, &steps))
            return true;
    }
    return false;
}

kmint_status km_view_check_distinct(const char *op, const char *name, km_view output) {
    if (is_empty(&output) || !overlaps_itself(&output))
        return KMINT_OK;
    return km_fail(KMINT_ERROR_INVALID, "%s: %s is %s with strides %s; its elements must not overlap", op,
                   name, km_shape_text(&output).text, km_strides_text(&output).text);
}

static bool share_bytes(const km_view *x, const km_view *y) {
    if (is_empty(x) || is_empty(y))
        return false;

    /* Count y's elements back from its last, so that both tensors' offsets add. */
    const int x_bytes = km_dtype_bytes(x->dtype);
    const int y_bytes = km_dtype_bytes(y->dtype);
    sum offsets = {0};
    for (int i = 0; i < x->rank; i++)
        add_term(&offsets, x->strides[i] * x_bytes, x->shape[i] - 1);
    int64_t y_last = (int64_t)((uintptr_t)y->data - (uintptr_t)x->data);
    for (int i = 0; i < y->rank; i++) {
        add_term(&offsets, y->strides[i] * y_bytes, y->shape[i] - 1);
        y_last += y->strides[i] * y_bytes * (y->shape[i] - 1);
    }
    int steps = SEARCH_STEPS;
    return reaches(&offsets, 0, y_last - (x_bytes - 1), y_last + (y_bytes - 1), &steps);
}

kmint_status km_view_check_apart(const char *op, const char *output_name, km_view output,
                                 const char *other_name, km_view other) {
    if (!share_bytes(&output, &other))
        return KMINT_OK;
    return km_fail(KMINT_ERROR_INVALID, "%s: %s at %p overlaps %s at %p; an output must have its own memory",
                   op, output_name, output.data, other_name, other.data);
}
