/* The gate of a gated MLP, as an op of its own, and its backward pass. */
#include "base/error.h"
#include "ops/gemm/gemm.h"
#include "ops/rows/teams/results.h"

/* The activation's field is its kmint_activation minus 1. */
static const km_field fields[] = {
    KM_TEAM_FIELDS,
    [KM_ACT_AND_MUL_ACTIVATION] = {"activation", KM_FIELD_CHOICE, .choices = km_gemm_activations + 1},
    {0},
};

static const km_operand operands[] = {
    KM_OPERAND(kmint_act_and_mul_args, input, 2, 3, KM_READ | KM_FOLDS),
    KM_OPERAND(kmint_act_and_mul_args, out, 2, 3, KM_WRITTEN | KM_OPTIONAL | KM_FOLDS),
    KM_OPERAND(kmint_act_and_mul_args, codes, 2, 3, KM_WRITTEN | KM_OPTIONAL | KM_FOLDS),
    KM_SCALE_OPERANDS(kmint_act_and_mul_args),
    {0},
};

static const km_scalar scalars[] = {
    KM_INTEGER(kmint_act_and_mul_args, activation),
    KM_FLAG(kmint_act_and_mul_args, ue8m0),
    KM_FLOAT(kmint_act_and_mul_args, limit),
    {0},
};

/* One half of the columns of a tensor. */
static kmint_tensor half_of(kmint_tensor tensor, int half) {
    const int last = tensor.rank - 1;
    tensor.shape[last] /= 2;
    if (tensor.data)
        tensor.data = (char *)tensor.data +
                      half * tensor.shape[last] * tensor.strides[last] * km_dtype_bytes(tensor.dtype);
    return tensor;
}

/* What the gate and its backward pass share. */
static kmint_status describe_gate(km_op_id op, const km_team_operands *given, kmint_activation activation,
                                  float limit, km_call *call) {
    if (km_columns_of(given->input) % 2)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: input is %s; its columns must be a gate and an equal up half", km_op_name(op),
                       km_shape_text(given->input).text);
    KM_TRY(km_check_activation(km_op_name(op), activation, &limit));
    KM_TRY(km_team_describe(op, given, call));
    call->problem.field[KM_ACT_AND_MUL_ACTIVATION] = activation ? (int32_t)activation - 1 : 0;
    const kmint_tensor up = half_of(*given->input, 1);
    km_layer_params *params = km_layer_params_of(call);
    params->limit = limit;
    params->second = km_team_view_of(&params->team, &up);
    return KMINT_OK;
}

static kmint_status describe(const void *arguments, km_call *call) {
    const kmint_act_and_mul_args *args = arguments;
    KM_TRY(km_check_operands("act_and_mul", operands, args));
    return describe_gate(KM_OP_ACT_AND_MUL, KM_TEAM_OPERANDS(args, km_columns_of(&args->input) / 2),
                         args->activation, args->limit, call);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const kmint_constant activation = {"ACTIVATION",
                                       KMINT_ACTIVATION_SILU + problem->field[KM_ACT_AND_MUL_ACTIVATION]};
    const bool backward = problem->op == KM_OP_ACT_AND_MUL_BACKWARD;
    recipe->template_name =
        backward ? "rows/teams/kernels/act_and_mul_backward.cuh" : "rows/teams/kernels/act_and_mul.cuh";
    recipe->entry = backward ? "kmint_act_and_mul_backward_kernel" : "kmint_act_and_mul_kernel";
    km_team_choose(problem, arch, false, activation, recipe);
    return KMINT_OK;
}

const km_op km_op_act_and_mul = {.name = "act_and_mul",
                                 .fields = fields,
                                 .operands = operands,
                                 .scalars = scalars,
                                 .complete = km_team_complete,
                                 .expand = km_team_expand,
                                 .entry_of = km_entry_as_is,
                                 .describe = describe,
                                 .choose = choose,
                                 .pack = km_team_pack};

/* ---- The backward pass ---- */

static const km_field backward_fields[] = {
    [KM_QUANTIZE_COLUMNS] = {"columns", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [KM_QUANTIZE_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [KM_QUANTIZE_OUT_DTYPE] = {.name = ""},
    [KM_QUANTIZE_SCALES] = {.name = ""},
    [KM_QUANTIZE_OPEN_SHAPE] = {.name = "open_shape", .kind = KM_FIELD_FLAG},
    [KM_ACT_AND_MUL_ACTIVATION] = {"activation", KM_FIELD_CHOICE, .choices = km_gemm_activations + 1},
    {0},
};

static const km_operand backward_operands[] = {
    KM_OPERAND(kmint_act_and_mul_backward_args, input, 2, 3, KM_READ | KM_FOLDS),
    KM_OPERAND(kmint_act_and_mul_backward_args, gradient, 2, 3, KM_READ | KM_FOLDS),
    KM_OPERAND(kmint_act_and_mul_backward_args, out, 2, 3, KM_WRITTEN | KM_FOLDS),
    {0},
};

static const km_scalar backward_scalars[] = {
    KM_INTEGER(kmint_act_and_mul_backward_args, activation),
    KM_FLOAT(kmint_act_and_mul_backward_args, limit),
    {0},
};

static kmint_status describe_backward(const void *arguments, km_call *call) {
    const char *op = "act_and_mul_backward";
    const kmint_act_and_mul_backward_args *args = arguments;
    KM_TRY(km_check_operands(op, backward_operands, args));
    const int64_t columns = km_columns_of(&args->input);
    if (!km_team_has_shape(&args->input, &args->out, columns))
        return km_fail(KMINT_ERROR_INVALID, "%s: input is %s but out is %s; they must match", op,
                       km_shape_text(&args->input).text, km_shape_text(&args->out).text);
    const kmint_tensor gate_out = half_of(args->out, 0), up_out = half_of(args->out, 1), absent = {0};
    const km_team_operands given = {.input = &args->input,
                                    .columns = columns / 2,
                                    .out = &gate_out,
                                    .codes = &absent,
                                    .scales = &absent,
                                    .static_scale = &absent};
    KM_TRY(describe_gate(KM_OP_ACT_AND_MUL_BACKWARD, &given, args->activation, args->limit, call));
    km_gate_backward_params *params = (km_gate_backward_params *)call->params;
    params->up_out = km_team_view_of(&params->layer.team, &up_out);
    return km_team_add_like_result(call, &args->input, "gradient", &args->gradient, &params->gradient);
}

const km_op km_op_act_and_mul_backward = {.name = "act_and_mul_backward",
                                          .fields = backward_fields,
                                          .operands = backward_operands,
                                          .scalars = backward_scalars,
                                          .complete = km_team_complete,
                                          .expand = km_team_expand,
                                          .entry_of = km_entry_as_is,
                                          .describe = describe_backward,
                                          .choose = choose,
                                          .pack = km_team_pack};
