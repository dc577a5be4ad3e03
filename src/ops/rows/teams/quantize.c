/* The FP8 quantiser. */
#include "base/error.h"
#include "ops/rows/teams/results.h"

const km_field km_quantize_fields[] = {KM_TEAM_FIELDS, {0}};

static const km_operand operands[] = {
    KM_OPERAND(kmint_quantize_args, input, 2, 3, KM_READ | KM_FOLDS),
    KM_OPERAND(kmint_quantize_args, out, 2, 3, KM_WRITTEN | KM_FOLDS),
    KM_SCALE_OPERANDS(kmint_quantize_args),
    {0},
};

static const km_scalar scalars[] = {KM_FLAG(kmint_quantize_args, ue8m0), {0}};

static kmint_status describe(const void *arguments, km_call *call) {
    static const kmint_tensor none;
    const kmint_quantize_args *args = arguments;
    KM_TRY(km_check_operands("quantize_fp8", operands, args));
    const km_team_operands checked = {.input = &args->input,
                                      .columns = km_columns_of(&args->input),
                                      .out = &none,
                                      .codes = &args->out,
                                      .codes_name = "out",
                                      .scales = &args->scales,
                                      .static_scale = &args->static_scale,
                                      .ue8m0 = args->ue8m0 != 0};
    return km_team_describe(KM_OP_QUANTIZE_FP8, &checked, call);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    recipe->template_name = "rows/teams/kernels/quantize.cuh";
    recipe->entry = "kmint_quantize_fp8_kernel";
    km_team_choose(problem, arch, false, (kmint_constant){0}, recipe);
    return KMINT_OK;
}

const km_op km_op_quantize_fp8 = {.name = "quantize_fp8",
                                  .fields = km_quantize_fields,
                                  .operands = operands,
                                  .scalars = scalars,
                                  .complete = km_team_complete,
                                  .expand = km_team_expand,
                                  .entry_of = km_entry_as_is,
                                  .describe = describe,
                                  .choose = choose,
                                  .pack = km_team_pack};
