/* The tables of the three attention ops, and of their parts, the kernels. An entry is two head sizes, the
 * dtypes and whether there is a softcap. It covers every length, layout, grouping of heads, window and mask.
 */
#include "ops/attention/attention.h"

#include "base/error.h"
#include "base/util.h"

static const char *const kernels[] = {"tall", "short", "general", "merge", "spans", "order", NULL};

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

static const km_field dense_fields[] = FIELDS(KM_LARGEST_HEAD_SIZE, KM_LARGEST_HEAD_SIZE, "", "");
static const km_field varlen_fields[] = FIELDS(KM_MLA_HEAD_SIZE, KM_MLA_VALUE_SIZE, "", "softcap");
static const km_field paged_fields[] = FIELDS(KM_MLA_HEAD_SIZE, KM_MLA_VALUE_SIZE, "cache_dtype", "softcap");

static const km_operand dense_operands[] = {
    KM_OPERAND(kmint_attention_args, query, 4, 4, KM_READ, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_attention_args, key, 4, 4, KM_READ),
    KM_OPERAND(kmint_attention_args, value, 4, 4, KM_READ),
    KM_OPERAND(kmint_attention_args, mask, 4, 4, KM_READ | KM_OPTIONAL),
    KM_OPERAND(kmint_attention_args, out, 4, 4, KM_WRITTEN),
    KM_WORKSPACE_OPERAND(kmint_attention_args),
    {0},
};

static const km_scalar dense_scalars[] = {
    KM_FLAG(kmint_attention_args, causal),
    KM_FLOAT(kmint_attention_args, scale),
    {0},
};

static kmint_status complete(km_problem *entry) {
    int32_t *field = entry->field;
    const char *op = km_op_at((km_op_id)entry->op)->name;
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

static kmint_status expand_unmasked(const km_problem *entry, km_problem_visitor visit, void *user) {
    const bool has_fast_tiles = entry->op == KM_OP_ATTENTION || km_attention_has_whole_packets(entry->field);
    for (km_attention_kernel kernel = has_fast_tiles ? KM_ATTENTION_TALL_TILES : KM_ATTENTION_GENERAL_TILES;
         kernel <= KM_ATTENTION_MERGE; kernel++)
        KM_TRY(visit_kernel(entry, kernel, KMINT_DTYPE_NONE, visit, user));
    return KMINT_OK;
}

static kmint_status expand_dense(const km_problem *entry, km_problem_visitor visit, void *user) {
    static const km_attention_kernel masked[] = {KM_ATTENTION_TALL_TILES, KM_ATTENTION_SHORT_TILES,
                                                 KM_ATTENTION_SPANS, KM_ATTENTION_ORDER};
    const int32_t dtype = entry->field[KM_ATTENTION_DTYPE];
    const int32_t masks[] = {KMINT_BOOL, KMINT_F32, dtype};
    KM_TRY(expand_unmasked(entry, visit, user));
    for (size_t i = 0; i < KM_COUNT(masks) - (dtype == KMINT_F32); i++)
        for (size_t k = 0; k < KM_COUNT(masked); k++)
            KM_TRY(visit_kernel(entry, masked[k], masks[i], visit, user));
    return KMINT_OK;
}

/* Several ops share a kernel. This names the dense one wherever that covers it. */
static km_problem entry_of_part(const km_problem *problem) {
    km_problem entry = *problem;
    int32_t *field = entry.field;
    const bool is_dense =
        !field[KM_ATTENTION_CACHE_DTYPE] && !field[KM_ATTENTION_SOFTCAP] &&
        km_max(field[KM_ATTENTION_HEAD_SIZE], field[KM_ATTENTION_VALUE_SIZE]) <= KM_LARGEST_HEAD_SIZE;
    entry.op = is_dense ? KM_OP_ATTENTION : KM_OP_PAGED_ATTENTION;
    field[KM_ATTENTION_MASK_DTYPE] = field[KM_ATTENTION_KERNEL] = 0;
    return entry;
}

static kmint_status complete_part(km_problem *entry) {
    *entry = entry_of_part(entry);
    return complete(entry);
}

const km_op km_op_attention = {.name = "attention",
                               .fields = dense_fields,
                               .operands = dense_operands,
                               .scalars = dense_scalars,
                               .complete = complete,
                               .expand = expand_dense,
                               .entry_of = km_entry_as_is,
                               .compose = km_attention_compose};

const km_op km_op_paged_attention = {.name = "paged_attention",
                                     .fields = paged_fields,
                                     .operands = km_paged_attention_operands,
                                     .scalars = km_paged_attention_scalars,
                                     .complete = complete,
                                     .expand = expand_unmasked,
                                     .entry_of = km_entry_as_is,
                                     .compose = km_paged_attention_compose};

const km_op km_op_varlen_attention = {.name = "varlen_attention",
                                      .fields = varlen_fields,
                                      .operands = km_varlen_attention_operands,
                                      .scalars = km_varlen_attention_scalars,
                                      .complete = complete,
                                      .expand = expand_unmasked,
                                      .entry_of = km_entry_as_is,
                                      .compose = km_varlen_attention_compose};

const km_op km_op_attention_part = {.name = "attention_part",
                                    .fields = paged_fields,
                                    .complete = complete_part,
                                    .expand = km_expand_as_is,
                                    .entry_of = entry_of_part,
                                    .choose = km_attention_choose_kernel,
                                    .pack = km_attention_pack_kernel};
