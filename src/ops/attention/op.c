/* The tables of attention and of its parts, the kernels. An entry is two head sizes and a dtype, and covers
 * every length, layout and mask. */
#include "ops/attention/attention.h"

#include "base/error.h"
#include "base/util.h"

static const char *const kernels[] = {"tall", "short", "spans", "order", NULL};

static const km_field fields[] = {
    [KM_ATTENTION_HEAD_SIZE] = {"head_size", KM_FIELD_SIZE, .largest = KM_LARGEST_HEAD_SIZE},
    [KM_ATTENTION_VALUE_SIZE] = {"value_size", KM_FIELD_SIZE, .largest = KM_LARGEST_HEAD_SIZE},
    [KM_ATTENTION_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [KM_ATTENTION_MASK_DTYPE] = {"mask_dtype", KM_FIELD_DTYPE, .derived = true},
    [KM_ATTENTION_KERNEL] = {"kernel", KM_FIELD_CHOICE, .derived = true, .choices = kernels},
    {0},
};

static const km_operand operands[] = {
    KM_OPERAND(kmint_attention_args, query, 4, 4, KM_READ, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_attention_args, key, 4, 4, KM_READ),
    KM_OPERAND(kmint_attention_args, value, 4, 4, KM_READ),
    KM_OPERAND(kmint_attention_args, mask, 4, 4, KM_READ | KM_OPTIONAL),
    KM_OPERAND(kmint_attention_args, out, 4, 4, KM_WRITTEN),
    KM_WORKSPACE_OPERAND(kmint_attention_args),
    {0},
};

static const km_scalar scalars[] = {
    KM_FLAG(kmint_attention_args, causal),
    KM_FLOAT(kmint_attention_args, scale),
    {0},
};

static kmint_status complete(km_problem *entry) {
    int32_t *field = entry->field;
    entry->op = KM_OP_ATTENTION;
    if (!field[KM_ATTENTION_HEAD_SIZE])
        return km_fail(KMINT_ERROR_INVALID, "attention: head_size is missing; it must be from 1 to %d",
                       KM_LARGEST_HEAD_SIZE);
    if (!field[KM_ATTENTION_VALUE_SIZE])
        field[KM_ATTENTION_VALUE_SIZE] = field[KM_ATTENTION_HEAD_SIZE];
    if (!field[KM_ATTENTION_DTYPE])
        field[KM_ATTENTION_DTYPE] = KMINT_BF16;
    if (!(KM_FLOAT_DTYPES & KM_DTYPE_SET(field[KM_ATTENTION_DTYPE])))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "attention: dtype is %s; it must be f32, f16 or bf16",
                       km_dtype_name((kmint_dtype)field[KM_ATTENTION_DTYPE]));
    return KMINT_OK;
}

static kmint_status expand(const km_problem *entry, km_problem_visitor visit, void *user) {
    const int32_t dtype = entry->field[KM_ATTENTION_DTYPE];
    const int32_t masks[] = {KMINT_DTYPE_NONE, KMINT_BOOL, KMINT_F32, dtype};
    km_problem problem = *entry;
    problem.op = KM_OP_ATTENTION_PART;
    for (size_t i = 0; i < KM_COUNT(masks) - (dtype == KMINT_F32); i++) {
        problem.field[KM_ATTENTION_MASK_DTYPE] = masks[i];
        const int last = masks[i] ? KM_ATTENTION_ORDER : KM_ATTENTION_SHORT_TILES;
        for (int kernel = 0; kernel <= last; kernel++) {
            problem.field[KM_ATTENTION_KERNEL] = kernel;
            KM_TRY(visit(&problem, user));
        }
    }
    return KMINT_OK;
}

static km_problem entry_of(const km_problem *problem) {
    km_problem entry = *problem;
    entry.op = KM_OP_ATTENTION;
    entry.field[KM_ATTENTION_MASK_DTYPE] = entry.field[KM_ATTENTION_KERNEL] = 0;
    return entry;
}

const km_op km_op_attention = {.name = "attention",
                               .fields = fields,
                               .operands = operands,
                               .scalars = scalars,
                               .complete = complete,
                               .expand = expand,
                               .entry_of = entry_of,
                               .compose = km_attention_compose};

const km_op km_op_attention_part = {.name = "attention_part",
                                    .fields = fields,
                                    .complete = complete,
                                    .expand = expand,
                                    .entry_of = entry_of,
                                    .choose = km_attention_choose,
                                    .pack = km_attention_pack};
