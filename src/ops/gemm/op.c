/* The GEMM op's table: its manifest entries, and the problems that each one covers. */
#include "ops/gemm/gemm.h"

#include "base/dtype.h"
#include "base/error.h"
#include "ops/tensor.h"

static const char *const a_layouts[] = {"row", "column", NULL};

static const km_field fields[] = {
    [KM_GEMM_BATCH] = {"batch", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [KM_GEMM_N] = {"n", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [KM_GEMM_K] = {"k", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [KM_GEMM_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [KM_GEMM_B_DTYPE] = {.name = "b_dtype", .kind = KM_FIELD_DTYPE},
    [KM_GEMM_OUT_DTYPE] = {.name = "out_dtype", .kind = KM_FIELD_DTYPE},
    [KM_GEMM_A_LAYOUT] = {"a_layout", KM_FIELD_CHOICE, .choices = a_layouts},
    [KM_GEMM_B_LAYOUT] = {"b_layout", KM_FIELD_CHOICE, .choices = km_gemm_b_layouts},
    [KM_GEMM_SCALES] = {"scales", KM_FIELD_CHOICE, .choices = km_gemm_scalings},
    [KM_GEMM_OPEN_SHAPE] = {.name = "open_shape", .kind = KM_FIELD_FLAG},
    [KM_GEMM_ACTIVATION] = {"activation", KM_FIELD_CHOICE, .choices = km_gemm_activations},
    [KM_GEMM_MAX_M] = {"max_m", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [KM_GEMM_M] = {"m", KM_FIELD_SIZE, .derived = true},
    [KM_GEMM_UNALIGNED] = {"unaligned", KM_FIELD_FLAG, .derived = true},
    {0},
};

static const km_operand operands[] = {
    KM_OPERAND(kmint_gemm_args, a, 2, 3, KM_READ | KM_FOLDS),
    KM_OPERAND(kmint_gemm_args, b, 2, 3, KM_READ | KM_TRANSPOSES),
    KM_OPERAND(kmint_gemm_args, out, 2, 3, KM_WRITTEN | KM_FOLDS),
    KM_OPERAND(kmint_gemm_args, bias, 1, 1, KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_gemm_args, a_scale, 0, 3, KM_READ | KM_OPTIONAL),
    KM_OPERAND(kmint_gemm_args, b_scale, 0, 3, KM_READ | KM_OPTIONAL),
    {0},
};

static const km_scalar scalars[] = {KM_FLAG(kmint_gemm_args, open_shape),
                                    KM_INTEGER(kmint_gemm_args, b_scale_layout),
                                    KM_INTEGER(kmint_gemm_args, activation),
                                    {0}};

static km_problem entry_of(const km_problem *problem) {
    km_problem entry = *problem;
    entry.field[KM_GEMM_M] = 0;
    entry.field[KM_GEMM_UNALIGNED] = 0;
    if (entry.field[KM_GEMM_OPEN_SHAPE]) {
        entry.field[KM_GEMM_BATCH] = 0;
        entry.field[KM_GEMM_N] = 0;
    }
    return entry;
}

static kmint_status complete(km_problem *entry) {
    int32_t *field = entry->field;
    if (!field[KM_GEMM_DTYPE])
        field[KM_GEMM_DTYPE] = entry->op == KM_OP_BMM_FP8 ? KMINT_E4M3 : KMINT_BF16;
    km_gemm_shape shape = km_gemm_shape_of(entry);
    if (!km_dtype_is_fp8(shape.a) && entry->op == KM_OP_BMM_FP8)
        return km_fail(KMINT_ERROR_INVALID,
                       "bmm_fp8: dtype is %s; it names the inputs' FP8 type, and out_dtype the output's",
                       km_dtype_name(shape.a));
    if (!km_dtype_is_fp8(shape.a) && field[KM_GEMM_SCALES])
        return km_fail(KMINT_ERROR_INVALID, "gemm: scales is \"%s\" but dtype is %s; only FP8 has scales",
                       km_gemm_scalings[field[KM_GEMM_SCALES]], km_dtype_name(shape.a));
    KM_TRY(km_gemm_check_dtypes(shape.a, shape.b, shape.out));
    if (shape.open && (shape.n || shape.k || field[KM_GEMM_BATCH]))
        return km_fail(KMINT_ERROR_INVALID,
                       "gemm: open_shape covers every n, k and batch; they must be left out");
    if (!shape.open && (!shape.n || !shape.k))
        return km_fail(KMINT_ERROR_INVALID,
                       "gemm: %s is missing; it must be at least 1, unless open_shape is set",
                       shape.n ? "k" : "n");

    /* Where calls cannot tell two forms apart, neither do entries. */
    if (!shape.open) {
        shape.a_k_major |= shape.k == 1;
        shape.b_k_major |= shape.k == 1 || shape.n == 1;
        if (shape.scaling == KM_SCALING_BLOCK && shape.k <= KM_FP8_BLOCK)
            shape.scaling = KM_SCALING_OUTER;
    }
    KM_TRY(km_gemm_check_gate("gemm", (kmint_activation)shape.activation, shape.n, shape.scaling));
    const km_problem problem = km_gemm_problem(&shape);
    const int32_t max_m = field[KM_GEMM_MAX_M];
    *entry = entry_of(&problem);
    field[KM_GEMM_BATCH] = shape.batch == 1 ? 0 : (int32_t)shape.batch;
    field[KM_GEMM_MAX_M] = max_m;
    return KMINT_OK;
}

typedef struct expansion {
    km_problem_visitor visit;
    void *user;
    int64_t max_m;
} expansion;

/* The unaligned problem in each layout, all of which share one kernel, then each bucket of M. */
static kmint_status expand_m(const expansion *to, km_gemm_shape shape) {
    for (int layouts = 0; layouts < 4; layouts++) {
        km_gemm_shape unaligned = shape;
        unaligned.unaligned = true;
        unaligned.a_k_major = layouts & 1;
        unaligned.b_k_major = layouts & 2;
        const km_problem problem = km_gemm_problem(&unaligned);
        KM_TRY(to->visit(&problem, to->user));
    }
    const int64_t last = km_gemm_can_be_aligned(&shape) ? km_gemm_m_bucket(to->max_m, shape.open) : 0;
    for (shape.m = 0; shape.m < last;) {
        shape.m = km_gemm_m_bucket(shape.m + 1, shape.open);
        const km_problem problem = km_gemm_problem(&shape);
        KM_TRY(to->visit(&problem, to->user));
    }
    return KMINT_OK;
}

/* For an open shape, each bucket of the batch and of N as well. */
static kmint_status expand_sizes(const expansion *to, km_gemm_shape shape) {
    if (!shape.open)
        return expand_m(to, shape);
    const int64_t last_n = km_gemm_m_bucket(KM_LARGEST_SIZE, true);
    for (shape.batch = 1; shape.batch <= 256; shape.batch *= 16)
        for (shape.n = km_gemm_m_bucket(1, true); shape.n <= last_n; shape.n *= 2)
            KM_TRY(expand_m(to, shape));
    return KMINT_OK;
}

static kmint_status expand_layouts(const expansion *to, km_gemm_shape shape) {
    KM_TRY(expand_sizes(to, shape));
    if (shape.a_k_major)
        return KMINT_OK;
    /* The one row of a packed column-major a is contiguous along K. */
    shape.a_k_major = true;
    return expand_sizes(&(expansion){to->visit, to->user, 1}, shape);
}

static kmint_status expand(const km_problem *entry, km_problem_visitor visit, void *user) {
    const int32_t max_m = entry->field[KM_GEMM_MAX_M];
    const expansion to = {visit, user, max_m ? max_m : KM_LARGEST_SIZE};
    km_gemm_shape shape = km_gemm_shape_of(entry);
    KM_TRY(expand_layouts(&to, shape));
    if (!shape.open || shape.scaling != KM_SCALING_BLOCK)
        return KMINT_OK;
    shape.scaling = KM_SCALING_OUTER; /* for a K of one block */
    return expand_layouts(&to, shape);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const km_gemm_shape shape = km_gemm_shape_of(problem);
    return km_gemm_choose(&shape, arch, recipe);
}

/* First the open shape in the same layouts, then the unaligned kernel, which takes any. An open shape with a
 * size of 1 is itself unaligned. */
static bool generalize(km_problem *problem) {
    km_gemm_shape shape = km_gemm_shape_of(problem);
    if (shape.unaligned)
        return false;
    shape.unaligned = shape.open || shape.n == 1 || shape.k == 1;
    shape.open = true;
    *problem = km_gemm_problem(&shape);
    return true;
}

#define TABLE(op_name)                                                                                       \
    {                                                                                                        \
        .name = (op_name), .fields = fields, .operands = operands, .scalars = scalars, .complete = complete, \
        .expand = expand, .entry_of = entry_of, .describe = km_gemm_describe, .choose = choose,              \
        .pack = km_gemm_pack, .generalize = generalize                                                       \
    }

const km_op km_op_gemm = TABLE("gemm");
const km_op km_op_bmm_fp8 = TABLE("bmm_fp8");
