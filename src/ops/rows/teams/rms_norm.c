/* RMSNorm. The residual, the weight's presence and its offset need no kernel of their own. */
#include "base/error.h"
#include "base/util.h"
#include "ops/rows/teams/results.h"

#include <float.h>
#include <inttypes.h>

static const km_field fields[] = {
    KM_TEAM_FIELDS,
    [KM_RMS_NORM_WEIGHT_DTYPE] = {.name = "weight_dtype", .kind = KM_FIELD_DTYPE},
    {0},
};

enum { RESULT = KM_WRITTEN | KM_OPTIONAL | KM_FOLDS };

static const km_operand operands[] = {
    KM_OPERAND(kmint_rms_norm_args, input, 2, 3, KM_READ | KM_FOLDS),
    KM_OPERAND(kmint_rms_norm_args, weight, 1, 1, KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_rms_norm_args, residual, 2, 3, KM_READ | KM_OPTIONAL | KM_FOLDS),
    KM_OPERAND(kmint_rms_norm_args, out, 2, 3, RESULT, .may_be = {"input", "residual"}),
    KM_OPERAND(kmint_rms_norm_args, codes, 2, 3, RESULT),
    KM_SCALE_OPERANDS(kmint_rms_norm_args),
    KM_OPERAND(kmint_rms_norm_args, residual_out, 2, 3, RESULT, .may_be = {"residual", "input"}),
    KM_OPERAND(kmint_rms_norm_args, key_weight, 1, 1, KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES),
    {0},
};

static const km_scalar scalars[] = {
    KM_FLOAT(kmint_rms_norm_args, epsilon),
    KM_FLOAT(kmint_rms_norm_args, weight_offset),
    KM_FLAG(kmint_rms_norm_args, ue8m0),
    KM_INTEGER(kmint_rms_norm_args, key_heads),
    {0},
};

static kmint_status complete(km_problem *entry) {
    KM_TRY(km_team_complete(entry));
    int32_t *weight = &entry->field[KM_RMS_NORM_WEIGHT_DTYPE];
    if (*weight && !km_dtype_is_float((kmint_dtype)*weight))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "rms_norm: weight_dtype is %s; it must be bf16, f16 or f32",
                       km_dtype_name((kmint_dtype)*weight));
    if (*weight == entry->field[KM_QUANTIZE_DTYPE])
        *weight = 0;
    return KMINT_OK;
}

static kmint_status add_weight(const kmint_rms_norm_args *args, km_call *call) {
    km_layer_params *params = km_layer_params_of(call);
    const kmint_tensor *weight = &args->weight;
    if (!km_tensor_given(weight)) {
        params->weight_offset = 1; /* the kernel reads zeros */
        return args->weight_offset == 0
                   ? KMINT_OK
                   : km_fail(KMINT_ERROR_INVALID,
                             "rms_norm: weight_offset is %g, but there is no weight to add it to",
                             args->weight_offset);
    }
    KM_TRY(km_team_add_vector("rms_norm", &params->team, &args->input, "weight", weight, &params->weight));
    params->weight_offset =
        args->weight_offset == 0 ? -0.0F : args->weight_offset; /* adding -0 changes no bit */
    call->problem.field[KM_RMS_NORM_WEIGHT_DTYPE] =
        weight->dtype == args->input.dtype ? 0 : (int32_t)weight->dtype;
    return KMINT_OK;
}

static kmint_status add_key_weight(const kmint_rms_norm_args *args, km_call *call) {
    km_layer_params *params = km_layer_params_of(call);
    const kmint_tensor *weight = &args->weight, *key_weight = &args->key_weight;
    const bool given = km_tensor_given(key_weight);
    if (given ? args->key_heads < 1 || args->key_heads > params->team.rows : args->key_heads != 0)
        return km_fail(KMINT_ERROR_INVALID,
                       "rms_norm: input is %s and key_heads is %" PRId64
                       "; it must be from 1 to %u with a key_weight, and 0 without",
                       km_shape_text(&args->input).text, args->key_heads, params->team.rows);
    params->first_key_row = params->team.rows - (unsigned)args->key_heads;
    if (!given)
        return KMINT_OK;
    if (!km_tensor_given(weight) || key_weight->dtype != weight->dtype ||
        key_weight->shape[0] != params->team.columns)
        return km_fail(KMINT_ERROR_INVALID,
                       "rms_norm: key_weight is %s in %s; it needs a weight of the same shape and dtype",
                       km_shape_text(key_weight).text, km_dtype_name(key_weight->dtype));
    params->key_weight = km_team_view_of(&params->team, key_weight);
    return KMINT_OK;
}

static kmint_status describe(const void *arguments, km_call *call) {
    const kmint_rms_norm_args *args = arguments;
    KM_TRY(km_check_operands("rms_norm", operands, args));
    if (!(args->epsilon >= 0 && args->epsilon <= FLT_MAX))
        return km_fail(KMINT_ERROR_INVALID, "rms_norm: epsilon is %g; it must be finite and not negative",
                       args->epsilon);
    if (km_tensor_given(&args->residual_out) && !km_tensor_given(&args->residual))
        return km_fail(KMINT_ERROR_INVALID,
                       "rms_norm: residual_out is given, but there is no residual to add");
    KM_TRY(km_team_describe(KM_OP_RMS_NORM, KM_TEAM_OPERANDS(args, km_columns_of(&args->input)), call));
    km_layer_params *params = km_layer_params_of(call);
    KM_TRY(km_team_add_like_result(call, &args->input, "residual", &args->residual, &params->second));
    KM_TRY(
        km_team_add_like_result(call, &args->input, "residual_out", &args->residual_out, &params->sum_out));
    params->epsilon = args->epsilon;
    params->inverse_columns = 1.0F / (float)call->problem.field[KM_QUANTIZE_COLUMNS];
    KM_TRY(add_weight(args, call));
    return add_key_weight(args, call);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const int32_t weight = problem->field[KM_RMS_NORM_WEIGHT_DTYPE];
    recipe->template_name = "rows/teams/kernels/rms_norm.cuh";
    recipe->entry = "kmint_rms_norm_kernel";
    km_team_choose(problem, arch, true,
                   (kmint_constant){"WEIGHT_DTYPE", weight ? weight : problem->field[KM_QUANTIZE_DTYPE]},
                   recipe);
    return KMINT_OK;
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    /* Measured on an H100, where four times as much is slower than none. */
    enum { PREFETCHED_BYTES_PER_SM = 32 * 1024 };
    km_team_pack(recipe, capacity, call);
    km_layer_params *params = km_layer_params_of(call);
    const int64_t row_bytes = (int64_t)call->problem.field[KM_QUANTIZE_COLUMNS] *
                              (params->second.data ? 2 : 1) *
                              km_dtype_bytes((kmint_dtype)call->problem.field[KM_QUANTIZE_DTYPE]);
    const int64_t ahead = (int64_t)capacity.sms * PREFETCHED_BYTES_PER_SM / km_max(row_bytes, 1);
    /* With fewer rows most blocks start at once, and prefetching gains nothing. */
    if (params->team.teams == 1 && params->team.rows == params->team.all_rows &&
        params->team.rows >= 4 * ahead)
        params->rows_ahead = (unsigned)ahead;
}

const km_op km_op_rms_norm = {.name = "rms_norm",
                              .fields = fields,
                              .operands = operands,
                              .scalars = scalars,
                              .complete = complete,
                              .expand = km_team_expand,
                              .entry_of = km_entry_as_is,
                              .describe = describe,
                              .choose = choose,
                              .pack = pack};
