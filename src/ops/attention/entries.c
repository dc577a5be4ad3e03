/* The manifest entries of the three attention ops. An entry is two head sizes, the dtypes and whether there
 * is a softcap. It covers every length, layout, grouping of heads, window and mask. */
#include "ops/attention/attention.h"

#include "base/error.h"
#include "base/util.h"

static const char *const kernels[] = {"tall",  "medium", "short", "general", "general_short",
                                      "merge", "spans",  "order", NULL};

/* An op's fields. One that it does not have is named "". */
#define FIELDS(largest_head, largest_value, cache_dtype, softcap)                                            \
    {                                                                                                        \
        [KM_ATTENTION_HEAD_SIZE] = {"head_size", KM_FIELD_SIZE, .largest = (largest_head)},                  \
        [KM_ATTENTION_VALUE_SIZE] = {"value_size", KM_FIELD_SIZE, .largest = (largest_value)},               \
        [KM_ATTENTION_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},                                    \
        [KM_ATTENTION_CACHE_DTYPE] = {.name = (cache_dtype), .kind = KM_FIELD_DTYPE},                        \
        [KM_ATTENTION_SOFTCAP] = {.name = (softcap), .kind = KM_FIELD_FLAG},                                 \
        [KM_ATTENTION_MASK_DTYPE] = {"mask_dtype", KM_FIELD_DTYPE, .derived = true},                         \
        [KM_ATTENTION_KERNEL] = {"kernel", KM_FIELD_CHOICE, .derived = true, .choices = kernels}, {0},       \
    }

const km_field km_attention_fields[] = FIELDS(KM_LARGEST_HEAD_SIZE, KM_LARGEST_HEAD_SIZE, "", "");
const km_field km_varlen_attention_fields[] = FIELDS(KM_MLA_HEAD_SIZE, KM_MLA_VALUE_SIZE, "", "softcap");
const km_field km_paged_attention_fields[] =
    FIELDS(KM_MLA_HEAD_SIZE, KM_MLA_VALUE_SIZE, "cache_dtype", "softcap");

kmint_status km_attention_complete(km_problem *entry) {
    int32_t *field = entry->field;
    const char *op = km_op_name(entry->op);
    const bool is_dense = entry->op == KM_OP_ATTENTION;
    const int32_t head_size = field[KM_ATTENTION_HEAD_SIZE];
    if (!head_size)
        return km_fail(KMINT_ERROR_INVALID, "%s: head_size is missing; it must be from 1 to %d", op,
                       KM_LARGEST_HEAD_SIZE);
    if (!field[KM_ATTENTION_VALUE_SIZE])
        field[KM_ATTENTION_VALUE_SIZE] = km_attention_values_are_keys(field) ? KM_MLA_VALUE_SIZE : head_size;
    const int32_t value_size = field[KM_ATTENTION_VALUE_SIZE];
    if (km_max(head_size, value_size) > KM_LARGEST_HEAD_SIZE &&
        (head_size != KM_MLA_HEAD_SIZE || value_size != KM_MLA_VALUE_SIZE))
        return km_fail(
            KMINT_ERROR_UNSUPPORTED,
            "%s: keys and values have widths of %d and %d; each must be from 1 to %d, or they must be "
            "MLA's %d and %d",
            op, head_size, value_size, KM_LARGEST_HEAD_SIZE, KM_MLA_HEAD_SIZE, KM_MLA_VALUE_SIZE);

    if (!field[KM_ATTENTION_DTYPE])
        field[KM_ATTENTION_DTYPE] = KMINT_BF16;
    const kmint_dtype dtype = (kmint_dtype)field[KM_ATTENTION_DTYPE], cache = km_attention_cache_dtype(field);
    if (!((is_dense ? KM_FLOAT_DTYPES : KM_HALF_DTYPES) & KM_DTYPE_SET(dtype)))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: dtype is %s; it must be %sf16 or bf16", op,
                       km_dtype_name(dtype), is_dense ? "f32, " : "");
    if (cache == dtype)
        field[KM_ATTENTION_CACHE_DTYPE] = KMINT_DTYPE_NONE;
    else if (cache != KMINT_E4M3 && cache != KMINT_E5M2)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: cache_dtype is %s; it must be %s, e4m3 or e5m2", op,
                       km_dtype_name(cache), km_dtype_name(dtype));
    return KMINT_OK;
}

static kmint_status visit_kernel(const km_problem *entry, km_attention_kernel kernel, int32_t mask_dtype,
                                 km_problem_visitor visit, void *user) {
    km_problem problem = *entry;
    problem.op = KM_OP_ATTENTION_PART;
    problem.field[KM_ATTENTION_MASK_DTYPE] = mask_dtype;
    problem.field[KM_ATTENTION_KERNEL] = kernel;
    return visit(&problem, user);
}

kmint_status km_attention_expand_unmasked(const km_problem *entry, km_problem_visitor visit, void *user) {
    const bool has_fast_tiles = km_attention_has_whole_packets(entry->field);
    for (km_attention_kernel kernel = has_fast_tiles ? KM_ATTENTION_TALL_TILES : KM_ATTENTION_GENERAL_TILES;
         kernel <= KM_ATTENTION_MERGE; kernel++)
        KM_TRY(visit_kernel(entry, kernel, KMINT_DTYPE_NONE, visit, user));
    return KMINT_OK;
}

kmint_status km_attention_expand_dense(const km_problem *entry, km_problem_visitor visit, void *user) {
    static const km_attention_kernel masked[] = {KM_ATTENTION_TALL_TILES, KM_ATTENTION_SHORT_TILES,
                                                 KM_ATTENTION_SPANS, KM_ATTENTION_ORDER};
    const int32_t dtype = entry->field[KM_ATTENTION_DTYPE];
    const int32_t masks[] = {KMINT_BOOL, KMINT_F32, dtype};
    KM_TRY(km_attention_expand_unmasked(entry, visit, user));
    for (size_t i = 0; i < KM_COUNT(masks) - (dtype == KMINT_F32); i++)
        for (size_t k = 0; k < KM_COUNT(masked); k++)
            KM_TRY(visit_kernel(entry, masked[k], masks[i], visit, user));
    return KMINT_OK;
}
