/* The table of a whole expert layer: its manifest entry, and the problems of its launches. */
#include "base/dtype.h"
#include "base/error.h"
#include "ops/experts/experts.h"
#include "ops/rows/teams/quantize.h"
#include "ops/sequence.h"

static const char *const scalings[] = {"tensor", "row", "block", "static", NULL};

static const km_field fields[] = {
    [KM_MOE_EXPERTS] = {"experts", KM_FIELD_SIZE, .largest = KM_GEMM_MAX_GROUPS},
    [KM_MOE_HIDDEN] = {"hidden", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [KM_MOE_INTERMEDIATE] = {"intermediate", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE / 2},
    [KM_MOE_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [KM_MOE_WEIGHT_DTYPE] = {.name = "weight_dtype", .kind = KM_FIELD_DTYPE},
    [KM_MOE_SCALES] = {"scales", KM_FIELD_CHOICE, .choices = scalings},
    [KM_MOE_ACTIVATION] = {"activation", KM_FIELD_CHOICE, .choices = km_gemm_activations + 1},
    [KM_MOE_WEIGHT_FORMAT] = {"weight_format", KM_FIELD_CHOICE, .choices = km_weight_formats},
    [KM_MOE_GROUP] = {"group", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    {0},
};

#define SCALE(name)                                                                                          \
    KM_OPERAND(kmint_moe_args, name, 0, 3, KM_READ | KM_OPTIONAL, .dtypes = KM_DTYPE_SET(KMINT_F32))

static const km_operand operands[] = {
    KM_OPERAND(kmint_moe_args, x, 2, 2, KM_READ | KM_FOLDS, .dtypes = KM_HALF_DTYPES),
    KM_OPERAND(kmint_moe_args, gate_up, 3, 3, KM_READ,
               .dtypes = KM_HALF_DTYPES | KM_FP8_DTYPES | KM_DTYPE_SET(KMINT_U8)),
    KM_OPERAND(kmint_moe_args, down, 3, 3, KM_READ),
    KM_OPERAND(kmint_moe_args, weights, 2, 2, KM_READ | KM_FOLDS, .dtypes = KM_DTYPE_SET(KMINT_F32)),
    KM_OPERAND(kmint_moe_args, experts, 2, 2, KM_READ | KM_FOLDS,
               .dtypes = KM_DTYPE_SET(KMINT_I32) | KM_DTYPE_SET(KMINT_I64)),
    KM_OPERAND(kmint_moe_args, out, 2, 2, KM_WRITTEN | KM_FOLDS, .may_be = {"x"}),
    KM_WORKSPACE_OPERAND(kmint_moe_args),
    SCALE(gate_up_scale),
    SCALE(down_scale),
    SCALE(gate_up_input_scale),
    SCALE(down_input_scale),
    KM_OPERAND(kmint_moe_args, gate_up_bias, 2, 2, KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_moe_args, down_bias, 2, 2, KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES),
    {0},
};

static const km_scalar scalars[] = {KM_FLAG(kmint_moe_args, ue8m0),
                                    KM_FLOAT(kmint_moe_args, scale),
                                    KM_INTEGER(kmint_moe_args, activation),
                                    KM_INTEGER(kmint_moe_args, all_experts),
                                    KM_FLOAT(kmint_moe_args, limit),
                                    KM_INTEGER(kmint_moe_args, weight_format),
                                    KM_INTEGER(kmint_moe_args, weight_group),
                                    KM_INTEGER(kmint_moe_args, weight_scale_dtype),
                                    {0}};

static km_problem product_entry(const int32_t *field, bool first) {
    const kmint_dtype fp8 = (kmint_dtype)field[KM_MOE_WEIGHT_DTYPE];
    return (km_problem){
        first ? KM_OP_MOE_MATMUL : KM_OP_GROUPED_MATMUL,
        {
            [KM_GEMM_BATCH] = field[KM_MOE_EXPERTS],
            [KM_GEMM_N] = first ? 2 * field[KM_MOE_INTERMEDIATE] : field[KM_MOE_HIDDEN],
            [KM_GEMM_K] = field[first ? KM_MOE_HIDDEN : KM_MOE_INTERMEDIATE],
            [KM_GEMM_DTYPE] = fp8 ? (int32_t)km_gemm_quantized_dtype(fp8) : field[KM_MOE_DTYPE],
            [KM_GEMM_B_DTYPE] = (int32_t)fp8,
            [KM_GEMM_OUT_DTYPE] = field[KM_MOE_DTYPE],
            [KM_GEMM_SCALES] = field[KM_MOE_SCALES] == KM_SCALES_BLOCK ? KM_SCALES_BLOCK : 0,
            [KM_GEMM_ACTIVATION] = first ? KMINT_ACTIVATION_SILU + field[KM_MOE_ACTIVATION] : 0,
            [KM_GEMM_B_FORMAT] = field[KM_MOE_WEIGHT_FORMAT],
            [KM_GEMM_B_GROUP] = field[KM_MOE_GROUP],
        }};
}

static kmint_status complete(km_problem *entry) {
    int32_t *field = entry->field;
    for (int i = KM_MOE_EXPERTS; i <= KM_MOE_INTERMEDIATE; i++)
        if (!field[i])
            return km_fail(KMINT_ERROR_INVALID, "moe: %s is missing; it must be at least 1", fields[i].name);
    km_problem combine = {KM_OP_MOE_COMBINE, {field[KM_MOE_DTYPE]}};
    KM_TRY(km_op_moe_combine.complete(&combine));
    field[KM_MOE_DTYPE] = combine.field[0];
    if (field[KM_MOE_WEIGHT_DTYPE] == field[KM_MOE_DTYPE])
        field[KM_MOE_WEIGHT_DTYPE] = 0;
    const kmint_dtype weight_dtype = (kmint_dtype)field[KM_MOE_WEIGHT_DTYPE];
    if (weight_dtype && !km_dtype_is_fp8(weight_dtype))
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       "moe: the weights are %s but the tokens are %s; they must be the same or FP8",
                       km_dtype_name(weight_dtype), km_dtype_name((kmint_dtype)field[KM_MOE_DTYPE]));
    if (!weight_dtype && field[KM_MOE_SCALES])
        return km_fail(KMINT_ERROR_INVALID,
                       "moe: scales is \"%s\" but weight_dtype is not FP8; only FP8 has scales",
                       scalings[field[KM_MOE_SCALES]]);
    if (field[KM_MOE_SCALES] == KM_SCALES_ROW) /* the same kernels read both */
        field[KM_MOE_SCALES] = KM_SCALES_TENSOR;
    if (weight_dtype && field[KM_MOE_WEIGHT_FORMAT])
        return km_fail(KMINT_ERROR_INVALID, "moe: weight_dtype and weight_format are both given; give one");
    km_packing first = {field[KM_MOE_WEIGHT_FORMAT], field[KM_MOE_GROUP]}, second = first;
    KM_TRY(km_check_packing("moe", &first, field[KM_MOE_HIDDEN]));
    KM_TRY(km_check_packing("moe", &second, field[KM_MOE_INTERMEDIATE]));
    field[KM_MOE_GROUP] = first.group ? first.group : second.group;
    const bool blocks = field[KM_MOE_SCALES] == KM_SCALES_BLOCK && field[KM_MOE_HIDDEN] > KM_FP8_BLOCK;
    return km_gemm_check_gate(
        "moe", &(km_gemm_shape){.n = 2 * (int64_t)field[KM_MOE_INTERMEDIATE],
                                .scaling = blocks ? KM_SCALING_BLOCK : KM_SCALING_NONE,
                                .activation = KMINT_ACTIVATION_SILU + field[KM_MOE_ACTIVATION]});
}

static kmint_status expand(const km_problem *entry, km_problem_visitor visit, void *user) {
    static const int32_t scale_kinds[] = {KM_SCALE_PER_ROW, KM_SCALE_PER_ROW, KM_SCALE_PER_BLOCK,
                                          KM_SCALE_STATIC};
    const int32_t *field = entry->field;
    KM_TRY(km_expand_part(&km_op_moe_sort, (km_problem){.op = KM_OP_MOE_SORT}, visit, user));
    for (int first = 1; first >= 0; first--) {
        const km_problem product = product_entry(field, first);
        km_problem quantize = {KM_OP_QUANTIZE_FP8,
                               {[KM_QUANTIZE_COLUMNS] = product.field[KM_GEMM_K],
                                [KM_QUANTIZE_DTYPE] = field[KM_MOE_DTYPE],
                                [KM_QUANTIZE_OUT_DTYPE] = product.field[KM_GEMM_DTYPE],
                                [KM_QUANTIZE_SCALES] = scale_kinds[field[KM_MOE_SCALES]]}};
        if (field[KM_MOE_WEIGHT_DTYPE])
            KM_TRY(km_expand_part(&km_op_quantize_fp8, quantize, visit, user));
        quantize.op = KM_OP_MOE_SORT_AND_QUANTIZE;
        if (field[KM_MOE_WEIGHT_DTYPE] && first)
            KM_TRY(km_expand_part(&km_op_moe_sort_and_quantize, quantize, visit, user));
        if (field[KM_MOE_WEIGHT_FORMAT]) {
            km_packing packing = {field[KM_MOE_WEIGHT_FORMAT], field[KM_MOE_GROUP]};
            KM_TRY(km_check_packing("moe", &packing, product.field[KM_GEMM_K]));
            KM_TRY(km_expand_part(&km_op_pack_weight, km_pack_weight_entry(packing), visit, user));
        }
        KM_TRY(km_expand_part(&km_op_moe_matmul, product, visit, user));
    }
    return km_expand_part(&km_op_moe_combine, (km_problem){KM_OP_MOE_COMBINE, {field[KM_MOE_DTYPE]}}, visit,
                          user);
}

static kmint_status compose(const void *args, km_sequence *sequence) {
    KM_TRY(km_check_operands("moe", operands, args));
    KM_TRY(km_moe_compose(args, sequence));
    return complete(&sequence->entry);
}

const km_op km_op_moe = {.name = "moe",
                         .fields = fields,
                         .operands = operands,
                         .scalars = scalars,
                         .complete = complete,
                         .expand = expand,
                         .entry_of = km_entry_as_is,
                         .compose = compose};
