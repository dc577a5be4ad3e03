/* The tables of the five ops that are a matrix product. */
#include "base/dtype.h"
#include "base/error.h"
#include "ops/gemm/gemm.h"

static const char *const a_layouts[] = {"row", "column", NULL};
static const char *const b_layouts[] = {"column", "row", NULL};

#define SHARED_FIELDS                                                                                        \
    [KM_GEMM_N] = {"n", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},                                          \
    [KM_GEMM_K] = {"k", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},                                          \
    [KM_GEMM_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},                                             \
    [KM_GEMM_B_DTYPE] = {.name = "b_dtype", .kind = KM_FIELD_DTYPE},                                         \
    [KM_GEMM_OUT_DTYPE] = {.name = "out_dtype", .kind = KM_FIELD_DTYPE},                                     \
    [KM_GEMM_B_LAYOUT] = {"b_layout", KM_FIELD_CHOICE, .choices = b_layouts},                                \
    [KM_GEMM_SCALES] = {"scales", KM_FIELD_CHOICE, .choices = km_gemm_scalings},                             \
    [KM_GEMM_ACTIVATION] = {"activation", KM_FIELD_CHOICE, .choices = km_gemm_activations},                  \
    [KM_GEMM_B_FORMAT] = {"b_format", KM_FIELD_CHOICE, .choices = km_weight_formats},                        \
    [KM_GEMM_B_GROUP] = {"group", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},                                \
    [KM_GEMM_UNALIGNED] = {"unaligned", KM_FIELD_FLAG, .derived = true}

static const km_field dense_fields[KM_MAX_FIELDS] = {
    SHARED_FIELDS,
    [KM_GEMM_BATCH] = {"batch", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [KM_GEMM_A_LAYOUT] = {"a_layout", KM_FIELD_CHOICE, .choices = a_layouts},
    [KM_GEMM_OPEN_SHAPE] = {.name = "open_shape", .kind = KM_FIELD_FLAG},
    [KM_GEMM_MAX_M] = {"max_m", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [KM_GEMM_M] = {"m", KM_FIELD_SIZE, .derived = true},
    [KM_GEMM_TINY] = {"tiny", KM_FIELD_FLAG, .derived = true},
};

static const km_field grouped_fields[KM_MAX_FIELDS] = {
    SHARED_FIELDS,
    [KM_GEMM_BATCH] = {"experts", KM_FIELD_SIZE, .largest = KM_GEMM_MAX_GROUPS},
    [KM_GEMM_A_LAYOUT] = {.name = ""},
    [KM_GEMM_OPEN_SHAPE] = {.name = ""},
    [KM_GEMM_MAX_M] = {.name = ""},
    [KM_GEMM_M] = {"rows", KM_FIELD_SIZE, .derived = true},
};

static const km_operand dense_operands[] = {
    KM_OPERAND(kmint_gemm_args, a, 2, 3, KM_READ | KM_FOLDS),
    KM_OPERAND(kmint_gemm_args, b, 2, 3, KM_READ | KM_TRANSPOSES),
    KM_OPERAND(kmint_gemm_args, out, 2, 3, KM_WRITTEN | KM_FOLDS),
    KM_OPERAND(kmint_gemm_args, bias, 1, 1, KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_gemm_args, a_scale, 0, 3, KM_READ | KM_OPTIONAL),
    KM_OPERAND(kmint_gemm_args, b_scale, 0, 3, KM_READ | KM_OPTIONAL),
    {0},
};

static const km_scalar dense_scalars[] = {KM_FLAG(kmint_gemm_args, open_shape),
                                          KM_INTEGER(kmint_gemm_args, b_scale_layout),
                                          KM_INTEGER(kmint_gemm_args, activation),
                                          KM_FLOAT(kmint_gemm_args, limit),
                                          {0}};

static const km_operand grouped_operands[] = {
    KM_OPERAND(kmint_grouped_matmul_args, a, 2, 3, KM_READ),
    KM_OPERAND(kmint_grouped_matmul_args, b, 3, 3, KM_READ),
    KM_OPERAND(kmint_grouped_matmul_args, out, 2, 3, KM_WRITTEN),
    KM_OPERAND(kmint_grouped_matmul_args, offsets, 1, 1, KM_READ | KM_OPTIONAL,
               .dtypes = KM_DTYPE_SET(KMINT_I32)),
    KM_OPERAND(kmint_grouped_matmul_args, counts, 1, 1, KM_READ | KM_OPTIONAL,
               .dtypes = KM_DTYPE_SET(KMINT_I32)),
    KM_OPERAND(kmint_grouped_matmul_args, bias, 2, 2, KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_grouped_matmul_args, a_scale, 0, 3, KM_READ | KM_OPTIONAL),
    KM_OPERAND(kmint_grouped_matmul_args, b_scale, 0, 3, KM_READ | KM_OPTIONAL),
    {0},
};

static const km_scalar grouped_scalars[] = {KM_INTEGER(kmint_grouped_matmul_args, expected_rows),
                                            KM_INTEGER(kmint_grouped_matmul_args, activation),
                                            KM_FLOAT(kmint_grouped_matmul_args, limit),
                                            {0}};

static kmint_status describe_dense(const void *args, km_call *call) {
    KM_TRY(km_check_operands("gemm", dense_operands, args));
    return km_gemm_describe(&(km_product){.op = "gemm", .gemm = *(const kmint_gemm_args *)args}, call);
}

static kmint_status describe_grouped(const void *arguments, km_call *call) {
    const kmint_grouped_matmul_args *args = arguments;
    KM_TRY(km_check_operands("grouped_matmul", grouped_operands, args));
    const km_product product = {.op = "grouped_matmul",
                                .gemm = {.a = args->a,
                                         .b = args->b,
                                         .out = args->out,
                                         .bias = args->bias,
                                         .a_scale = args->a_scale,
                                         .b_scale = args->b_scale,
                                         .activation = args->activation,
                                         .limit = args->limit},
                                .grouped = true,
                                .offsets = args->offsets,
                                .counts = args->counts,
                                .expected_rows = args->expected_rows};
    return km_gemm_describe(&product, call);
}

static kmint_status describe_product(const void *product, km_call *call) {
    return km_gemm_describe(product, call);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const km_gemm_shape shape = km_gemm_shape_of(problem);
    if (arch->vendor == KM_NVIDIA && km_dtype_is_fnuz(shape.a))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "gemm: a is %s; on %s, FP8 must be e4m3 or e5m2",
                       km_dtype_name(shape.a), arch->name);
    if (shape.tiny)
        km_gemm_choose_tiny(&shape, arch, recipe);
    else if (arch->matrix_unit == KM_WGMMA && shape.a != KMINT_F32)
        km_gemm_choose_hopper(&shape, arch, recipe);
    else
        km_gemm_choose_portable(&shape, arch, recipe);
    return KMINT_OK;
}

#define SHARED_MEMBERS                                                                                       \
    .complete = km_gemm_complete, .expand = km_gemm_expand, .entry_of = km_gemm_entry_of, .choose = choose,  \
    .pack = km_gemm_pack, .generalize = km_gemm_generalize
#define DENSE_MEMBERS                                                                                        \
    .fields = dense_fields, .operands = dense_operands, .scalars = dense_scalars, .describe = describe_dense

const km_op km_op_gemm = {.name = "gemm", DENSE_MEMBERS, SHARED_MEMBERS};
const km_op km_op_bmm_fp8 = {.name = "bmm_fp8", DENSE_MEMBERS, SHARED_MEMBERS};
const km_op km_op_gemm_4bit = {
    .name = "gemm_4bit", .fields = dense_fields, .describe = describe_product, SHARED_MEMBERS};
const km_op km_op_grouped_matmul = {.name = "grouped_matmul",
                                    .fields = grouped_fields,
                                    .operands = grouped_operands,
                                    .scalars = grouped_scalars,
                                    .describe = describe_grouped,
                                    SHARED_MEMBERS};
const km_op km_op_moe_matmul = {
    .name = "moe_matmul", .fields = grouped_fields, .describe = describe_product, SHARED_MEMBERS};
