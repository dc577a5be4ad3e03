/* The gate of a gated MLP, as an op of its own. */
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

static kmint_status describe(const void *arguments, km_call *call) {
    const kmint_act_and_mul_args *args = arguments;
    KM_TRY(km_check_operands("act_and_mul", operands, args));
    const int last = args->input.rank - 1;
    if (args->input.shape[last] % 2)
        return km_fail(KMINT_ERROR_INVALID,
                       "act_and_mul: input is %s; its columns must be a gate and an equal up half",
                       km_shape_text(&args->input).text);
    float limit = args->limit;
    KM_TRY(km_check_activation("act_and_mul", args->activation, &limit));
    const int64_t columns = args->input.shape[last] / 2;
    KM_TRY(km_team_describe(KM_OP_ACT_AND_MUL, KM_TEAM_OPERANDS(args, columns), call));
    call->problem.field[KM_ACT_AND_MUL_ACTIVATION] = args->activation ? (int32_t)args->activation - 1 : 0;
    if (call->empty || columns == 0)
        return KMINT_OK;
    kmint_tensor up = args->input;
    up.data = (char *)up.data + columns * up.strides[last] * km_dtype_bytes(up.dtype);
    km_layer_params *params = km_layer_params_of(call);
    params->limit = limit;
    params->second = km_team_view_of(&params->team, &up);
    return KMINT_OK;
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const kmint_constant activation = {"ACTIVATION",
                                       KMINT_ACTIVATION_SILU + problem->field[KM_ACT_AND_MUL_ACTIVATION]};
    recipe->template_name = "rows/teams/kernels/act_and_mul.cuh";
    recipe->entry = "kmint_act_and_mul_kernel";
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
