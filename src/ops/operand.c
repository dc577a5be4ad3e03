/* The checks that all ops share. They run on every call, so ordinary tensors pass a few quick tests here, and
 * only the others reach the exact tests of tensor.c. */
#include "ops/operand.h"

#include "base/buffer.h"
#include "base/error.h"
#include "base/util.h"

#include <string.h>

/* The addresses from a tensor's first byte to just past its last. */
typedef struct extent {
    const km_operand *operand;
    uintptr_t begin, end;
} extent;

__attribute__((cold)) static kmint_status refuse_dtype(const char *op, const km_operand *operand,
                                                       kmint_dtype dtype) {
    km_buffer list = {0};
    for (uint32_t left = operand->dtypes; left; left &= left - 1) {
        const char *separator = !list.size ? "" : left & (left - 1) ? ", " : " or ";
        km_buffer_printf(&list, "%s%s", separator, km_dtype_name((kmint_dtype)__builtin_ctz(left)));
    }
    km_set_error("%s: %s is %s; it must be %s", op, operand->name, km_dtype_name(dtype),
                 km_buffer_text(&list));
    km_buffer_free(&list);
    return KMINT_ERROR_UNSUPPORTED;
}

static inline kmint_status check_alone(const char *op, const km_operand *operand, const km_view *view,
                                       extent *found) {
    const uintptr_t bytes = (uintptr_t)km_dtype_bytes(view->dtype), address = (uintptr_t)view->data;
    const bool rank_fits = view->rank >= operand->least_rank && view->rank <= operand->most_rank;
    uint64_t unusual = (address & (bytes - 1)) | !address | !rank_fits; /* an unknown dtype masks no bit */
    uint64_t span = 1;     /* in elements, of the dimensions from i on */
    bool row_major = true; /* with or without gaps: each stride clears all that the later dimensions span */
    for (int i = rank_fits ? view->rank - 1 : -1; i >= 0; i--) {
        const uint64_t size = (uint64_t)view->shape[i], stride = (uint64_t)view->strides[i];
        unusual |= size >> 24 | stride >> 32;
        if (size > 1) {
            row_major &= stride >= span;
            span += (size - 1) * stride;
        }
    }
    /* Kernels count a tensor's rows and columns in 32 bits, but never a workspace's bytes. */
    if (__builtin_expect(unusual != 0, 0))
        KM_TRY(km_view_check(op, operand->name, *view, operand->least_rank, operand->most_rank,
                             operand->use & KM_WORKSPACE ? INT64_MAX : KM_LARGEST_SIZE));
    if (operand->dtypes && !(operand->dtypes & KM_DTYPE_SET(view->dtype)))
        return refuse_dtype(op, operand, view->dtype);
    *found = (extent){operand, address, address + span * bytes};
    if (!row_major && operand->use & KM_WRITTEN)
        return km_view_check_distinct(op, operand->name, *view);
    return KMINT_OK;
}

static bool same_elements(km_view x, km_view y) {
    bool same = x.data == y.data && x.dtype == y.dtype && x.rank == y.rank;
    for (int i = 0; same && i < x.rank; i++)
        same = x.shape[i] == y.shape[i] && (x.shape[i] <= 1 || x.strides[i] == y.strides[i]);
    return same;
}

/* For two operands whose extents meet, at least one of which is written. */
static kmint_status check_pair(const char *op, const km_operand *earlier, const km_operand *later,
                               const void *args) {
    const km_operand *output = earlier->use & KM_WRITTEN ? earlier : later;
    const km_operand *other = output == earlier ? later : earlier;
    const km_view written = km_operand_view(output, args), met = km_operand_view(other, args);
    for (size_t i = 0; i < KM_COUNT(output->may_be) && output->may_be[i]; i++)
        if (strcmp(output->may_be[i], other->name) == 0 && same_elements(written, met))
            return KMINT_OK;
    return km_view_check_apart(op, output->name, written, other->name, met);
}

kmint_status km_check_operands(const char *op, const km_operand *operands, const void *args) {
    extent extents[KM_MAX_OPERANDS];
    extent *next = extents;
    for (const km_operand *operand = operands; operand->name; operand++) {
        const km_view view = km_operand_view(operand, args);
        if (operand->use & KM_OPTIONAL && !view.data && view.dtype == KMINT_DTYPE_NONE)
            continue;
        KM_TRY(check_alone(op, operand, &view, next));
        for (const extent *earlier = extents; earlier < next; earlier++)
            if (__builtin_expect(earlier->begin < next->end && next->begin < earlier->end, 0) &&
                (earlier->operand->use | operand->use) & KM_WRITTEN)
                KM_TRY(check_pair(op, earlier->operand, operand, args));
        next++;
    }
    return KMINT_OK;
}
