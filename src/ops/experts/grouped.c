/* The tables of the grouped products: their manifest entries, and the problems that each one covers.
 * moe_matmul is grouped_matmul with gathered rows. */
#include "base/dtype.h"
#include "base/error.h"
#include "base/util.h"
#include "ops/experts/experts.h"

/* Rows are bucketed by powers of two, from this few in all up to this many for each group. */
enum { FEWEST_ROWS = 8, MOST_ROWS_PER_GROUP = 512 };

static const km_field fields[] = {
    [KM_GROUPED_EXPERTS] = {"experts", KM_FIELD_SIZE, .largest = KM_GEMM_MAX_GROUPS},
    [KM_GROUPED_N] = {"n", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [KM_GROUPED_K] = {"k", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [KM_GROUPED_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [KM_GROUPED_B_DTYPE] = {.name = "b_dtype", .kind = KM_FIELD_DTYPE},
    [KM_GROUPED_OUT_DTYPE] = {.name = "out_dtype", .kind = KM_FIELD_DTYPE},
    [KM_GROUPED_B_LAYOUT] = {"b_layout", KM_FIELD_CHOICE, .choices = km_gemm_b_layouts},
    [KM_GROUPED_SCALES] = {"scales", KM_FIELD_CHOICE, .choices = km_gemm_scalings},
    [KM_GROUPED_ACTIVATION] = {"activation", KM_FIELD_CHOICE, .choices = km_gemm_activations},
    [KM_GROUPED_ROWS] = {"rows", KM_FIELD_SIZE, .derived = true},
    [KM_GROUPED_UNALIGNED] = {"unaligned", KM_FIELD_FLAG, .derived = true},
    {0},
};

static const km_operand operands[] = {
    KM_OPERAND(kmint_grouped_matmul_args, a, 2, 3, KM_READ),
    KM_OPERAND(kmint_grouped_matmul_args, b, 3, 3, KM_READ),
    KM_OPERAND(kmint_grouped_matmul_args, out, 2, 3, KM_WRITTEN),
    KM_OPERAND(kmint_grouped_matmul_args, offsets, 1, 1, KM_READ | KM_OPTIONAL,
               .dtypes = KM_DTYPE_SET(KMINT_I32)),
    KM_OPERAND(kmint_grouped_matmul_args, counts, 1, 1, KM_READ | KM_OPTIONAL,
               .dtypes = KM_DTYPE_SET(KMINT_I32)),
    KM_OPERAND(kmint_grouped_matmul_args, bias, 2, 2, KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_grouped_matmul_args, a_scale, 0, 3, KM_READ | KM_OPTIONAL,
               .dtypes = KM_DTYPE_SET(KMINT_F32)),
    KM_OPERAND(kmint_grouped_matmul_args, b_scale, 0, 3, KM_READ | KM_OPTIONAL,
               .dtypes = KM_DTYPE_SET(KMINT_F32)),
    {0},
};

static const km_scalar scalars[] = {KM_INTEGER(kmint_grouped_matmul_args, expected_rows),
                                    KM_INTEGER(kmint_grouped_matmul_args, activation),
                                    {0}};

static int64_t most_rows(int64_t groups) {
    return km_ceil_pow2(groups) * MOST_ROWS_PER_GROUP;
}

km_problem km_grouped_problem(const km_gemm_shape *shape) {
    const int64_t groups = km_max(shape->batch, 1);
    const int64_t rows = km_min(km_ceil_pow2(km_max(shape->m, FEWEST_ROWS)), most_rows(groups));
    return (km_problem){
        .op = shape->gather ? KM_OP_MOE_MATMUL : KM_OP_GROUPED_MATMUL,
        .field = {
            [KM_GROUPED_EXPERTS] = (int32_t)km_ceil_pow2(groups),
            [KM_GROUPED_N] = (int32_t)shape->n,
            [KM_GROUPED_K] = (int32_t)km_max(shape->k, 1), /* a K of 0 is unaligned, whose kernel takes any */
            [KM_GROUPED_DTYPE] = (int32_t)shape->a,
            [KM_GROUPED_B_DTYPE] = shape->b == shape->a ? 0 : (int32_t)shape->b,
            [KM_GROUPED_OUT_DTYPE] = shape->out == km_gemm_default_out(shape->a) ? 0 : (int32_t)shape->out,
            [KM_GROUPED_B_LAYOUT] = !shape->b_k_major,
            [KM_GROUPED_SCALES] = shape->scaling == KM_SCALING_BLOCK ? KM_SCALES_BLOCK : KM_SCALES_TENSOR,
            [KM_GROUPED_ACTIVATION] = shape->activation,
            [KM_GROUPED_ROWS] = shape->unaligned ? 0 : (int32_t)rows,
            [KM_GROUPED_UNALIGNED] = shape->unaligned,
        }};
}

km_gemm_shape km_grouped_shape_of(const km_problem *problem) {
    const int32_t *field = problem->field;
    const kmint_dtype a = (kmint_dtype)field[KM_GROUPED_DTYPE];
    const bool blocks = field[KM_GROUPED_SCALES] == KM_SCALES_BLOCK && field[KM_GROUPED_K] > KM_FP8_BLOCK;
    return (km_gemm_shape){
        .batch = field[KM_GROUPED_EXPERTS],
        .m = field[KM_GROUPED_ROWS],
        .n = field[KM_GROUPED_N],
        .k = field[KM_GROUPED_K],
        .a = a,
        .b = field[KM_GROUPED_B_DTYPE] ? (kmint_dtype)field[KM_GROUPED_B_DTYPE] : a,
        .out =
            field[KM_GROUPED_OUT_DTYPE] ? (kmint_dtype)field[KM_GROUPED_OUT_DTYPE] : km_gemm_default_out(a),
        .scaling = !km_dtype_is_fp8(a) ? KM_SCALING_NONE
                   : blocks            ? KM_SCALING_BLOCK
                                       : KM_SCALING_OUTER,
        .a_k_major = true,
        .b_k_major = !field[KM_GROUPED_B_LAYOUT] || field[KM_GROUPED_N] == 1 || field[KM_GROUPED_K] == 1,
        .unaligned = field[KM_GROUPED_UNALIGNED],
        .activation = field[KM_GROUPED_ACTIVATION],
        .grouped = true,
        .gather = problem->op == KM_OP_MOE_MATMUL,
    };
}

static km_problem entry_of(const km_problem *problem) {
    km_problem entry = *problem;
    entry.field[KM_GROUPED_ROWS] = entry.field[KM_GROUPED_UNALIGNED] = 0;
    return entry;
}

static kmint_status complete(km_problem *entry) {
    const char *op = km_op_at((km_op_id)entry->op)->name;
    int32_t *field = entry->field;
    for (int i = KM_GROUPED_EXPERTS; i <= KM_GROUPED_K; i++)
        if (!field[i])
            return km_fail(KMINT_ERROR_INVALID, "%s: %s is missing; it must be at least 1", op,
                           fields[i].name);
    if (!field[KM_GROUPED_DTYPE])
        field[KM_GROUPED_DTYPE] = KMINT_BF16;
    const km_gemm_shape shape = km_grouped_shape_of(entry);
    if (!km_dtype_is_fp8(shape.a) && field[KM_GROUPED_SCALES])
        return km_fail(KMINT_ERROR_INVALID, "%s: scales is \"%s\" but dtype is %s; only FP8 has scales", op,
                       km_gemm_scalings[field[KM_GROUPED_SCALES]], km_dtype_name(shape.a));
    KM_TRY(km_gemm_check_dtypes(shape.a, shape.b, shape.out));
    KM_TRY(km_gemm_check_gate(op, (kmint_activation)shape.activation, shape.n, shape.scaling));
    const km_problem problem = km_grouped_problem(&shape);
    *entry = entry_of(&problem);
    return KMINT_OK;
}

/* The unaligned problem in both of b's layouts, which share one kernel, then each bucket of rows. */
static kmint_status expand(const km_problem *entry, km_problem_visitor visit, void *user) {
    km_gemm_shape shape = km_grouped_shape_of(entry);
    for (int layout = 0; layout < 2; layout++) {
        km_gemm_shape unaligned = shape;
        unaligned.unaligned = true;
        unaligned.b_k_major = layout;
        const km_problem problem = km_grouped_problem(&unaligned);
        KM_TRY(visit(&problem, user));
    }
    if (!km_gemm_can_be_aligned(&shape))
        return KMINT_OK;
    for (shape.m = FEWEST_ROWS; shape.m <= most_rows(shape.batch); shape.m *= 2) {
        const km_problem problem = km_grouped_problem(&shape);
        KM_TRY(visit(&problem, user));
    }
    return KMINT_OK;
}

static kmint_status describe(const void *args, km_call *call) {
    KM_TRY(km_check_operands("grouped_matmul", operands, args));
    return km_grouped_describe(
        "grouped_matmul", &(km_moe_matmul_args){.product = *(const kmint_grouped_matmul_args *)args}, call);
}

static kmint_status describe_in_moe(const void *args, km_call *call) {
    return km_grouped_describe("moe", args, call);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const km_gemm_shape shape = km_grouped_shape_of(problem);
    return km_gemm_choose(&shape, arch, recipe);
}

/* The unaligned kernel takes any sizes, and any count of experts. */
static bool generalize(km_problem *problem) {
    if (problem->field[KM_GROUPED_UNALIGNED])
        return false;
    problem->field[KM_GROUPED_ROWS] = 0;
    problem->field[KM_GROUPED_UNALIGNED] = true;
    return true;
}

#define SHARED_MEMBERS                                                                                       \
    .fields = fields, .complete = complete, .expand = expand, .entry_of = entry_of, .choose = choose,        \
    .pack = km_gemm_pack, .generalize = generalize

const km_op km_op_grouped_matmul = {
    .name = "grouped_matmul", .operands = operands, .scalars = scalars, .describe = describe, SHARED_MEMBERS};
const km_op km_op_moe_matmul = {.name = "moe_matmul", .describe = describe_in_moe, SHARED_MEMBERS};
