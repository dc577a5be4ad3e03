/* Validates the arguments of the ops on whole rows. */
#include "base/dtype.h"
#include "base/error.h"
#include "ops/rows/tiles/tiles.h"
#include "ops/tensor.h"
#include "rows/tiles/kernels/sample/params.h"

#include <inttypes.h>

static const char *input_name(const char *op) {
    return op == km_op_sample.name ? "logits" : "input";
}

static kmint_status check_input(const char *op, const kmint_tensor *input) {
    if (input->shape[1] < 1 || input->shape[1] > KM_TILES_MOST_COLUMNS)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is %s; it must have from 1 to %d columns", op,
                       input_name(op), km_shape_text(input).text, KM_TILES_MOST_COLUMNS);
    if (input->strides[1] != 1 && input->shape[1] > 1 && input->shape[0] > 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s has strides %s; its column stride must be 1", op,
                       input_name(op), km_strides_text(input).text);
    return KMINT_OK;
}

/* Checks a tensor that has one element, or one row, for each row of the input, or that is absent. */
static kmint_status check_per_row(const char *op, const char *name, const kmint_tensor *tensor,
                                  const kmint_tensor *input) {
    if (km_tensor_given(tensor) && tensor->shape[0] != input->shape[0])
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is %s but %s is %s; the row counts must match", op,
                       input_name(op), km_shape_text(input).text, name, km_shape_text(tensor).text);
    return KMINT_OK;
}

/* The values that go with checked indices. */
static kmint_status check_values(const char *op, const kmint_select_args *args) {
    const int64_t k = args->indices.shape[1];
    if (k < 1 || k > KM_SELECT_MOST_K)
        return km_fail(KMINT_ERROR_INVALID, "%s: k is %" PRId64 "; it must be from 1 to %d", op, k,
                       KM_SELECT_MOST_K);
    if (k > args->input.shape[1])
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: k is %" PRId64 " but input is %s; k must not exceed its columns", op, k,
                       km_shape_text(&args->input).text);
    KM_TRY(check_per_row(op, "values", &args->values, &args->input));
    if (args->values.shape[1] != k)
        return km_fail(KMINT_ERROR_INVALID, "%s: values is %s but indices is %s; the shapes must match", op,
                       km_shape_text(&args->values).text, km_shape_text(&args->indices).text);
    return KMINT_OK;
}

static km_tiles_output output_of(const kmint_tensor *tensor) {
    return (km_tiles_output){tensor->data, tensor->strides[0], tensor->rank == 2 ? tensor->strides[1] : 0};
}

/* Fills in what the input decides, and leaves the sizes exact. */
static km_tiles_params *start_call(km_op_id op, const kmint_tensor *input, km_call *call) {
    km_tiles_params *params = (km_tiles_params *)call->params;
    *params = (km_tiles_params){.input = input->data,
                                .input_stride = input->strides[0],
                                .rows = (unsigned)input->shape[0],
                                .columns = (unsigned)input->shape[1]};
    call->empty = input->shape[0] == 0;
    call->problem = (km_problem){op,
                                 {[KM_TILES_COLUMNS] = (int32_t)input->shape[1],
                                  [KM_TILES_DTYPE] = input->dtype,
                                  [KM_TILES_ROWS] = (int32_t)input->shape[0]}};
    return params;
}

kmint_status km_select_describe(km_op_id op, const kmint_select_args *args, km_call *call) {
    const char *name = km_op_at(op)->name;
    const bool has_temperature = km_tensor_given(&args->temperature);
    KM_TRY(km_check_operands(name, km_op_at(op)->operands, args));
    KM_TRY(check_input(name, &args->input));
    KM_TRY(check_per_row(name, "indices", &args->indices, &args->input));
    if (op == KM_OP_TOPK && args->values.dtype != args->input.dtype)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "topk: values is %s; it must be %s, as the input is",
                       km_dtype_name(args->values.dtype), km_dtype_name(args->input.dtype));
    if (op != KM_OP_ARGMAX)
        KM_TRY(check_values(name, args));
    else if (km_tensor_given(&args->values))
        return km_fail(KMINT_ERROR_INVALID, "argmax: values is given; only topk and softmax_topk write them");
    if (op != KM_OP_SOFTMAX_TOPK && (has_temperature || args->log_probabilities))
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is given; only softmax_topk takes it", name,
                       has_temperature ? "temperature" : "log_probabilities");
    KM_TRY(check_per_row(name, "temperature", &args->temperature, &args->input));

    km_tiles_params *params = start_call(op, &args->input, call);
    params->values = output_of(&args->values);
    params->indices = output_of(&args->indices);
    params->temperature = args->temperature.data;
    params->temperature_stride = args->temperature.strides[0];
    params->log_probabilities = args->log_probabilities != 0;
    params->int32_indices = args->indices.dtype == KMINT_I32;
    params->top.k = op == KM_OP_ARGMAX ? 0 : (unsigned)args->indices.shape[1];
    call->problem.field[KM_TILES_K] = (int32_t)params->top.k;
    km_tiles_bucket(&call->problem);
    return KMINT_OK;
}

kmint_status km_select_describe_rows(km_op_id op, const kmint_row_args *args, km_call *call) {
    const char *name = km_op_at(op)->name;
    const kmint_tensor *input = &args->input;
    const kmint_tensor *out = &args->out;
    KM_TRY(km_check_operands(name, km_op_at(op)->operands, args));
    KM_TRY(check_input(name, input));
    if (out->dtype != input->dtype && out->dtype != KMINT_F32)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: out is %s; it must be f32 or the input's dtype, %s",
                       name, km_dtype_name(out->dtype), km_dtype_name(input->dtype));
    KM_TRY(check_per_row(name, "out", out, input));
    if (op != KM_OP_ROW_MEAN && out->shape[1] != input->shape[1])
        return km_fail(KMINT_ERROR_INVALID, "%s: input is %s but out is %s; the shapes must match", name,
                       km_shape_text(input).text, km_shape_text(out).text);

    km_tiles_params *params = start_call(op, input, call);
    params->values = output_of(out);
    params->log_probabilities = op == KM_OP_LOG_SOFTMAX;
    call->problem.field[KM_TILES_OUT_DTYPE] = out->dtype == input->dtype ? 0 : (int32_t)out->dtype;
    call->problem.field[KM_TILES_OPEN_SHAPE] = args->open_shape != 0;
    km_tiles_bucket(&call->problem);
    return KMINT_OK;
}

_Static_assert((int)KM_FILTER_JOINT == KMINT_FILTER_JOINT &&
                   (int)KM_FILTER_MIN_P_FIRST == KMINT_FILTER_MIN_P_FIRST &&
                   (int)KM_LOG_RAW == KMINT_LOG_PROBABILITY_RAW &&
                   (int)KM_LOG_FILTERED == KMINT_LOG_PROBABILITY_FILTERED,
               "the kernel takes the public values");

static km_sample_setting setting_of(const kmint_tensor *tensor) {
    return (km_sample_setting){tensor->data, tensor->strides[0], tensor->dtype == KMINT_I64};
}

kmint_status km_select_describe_sample(const kmint_sample_args *args, km_call *call) {
    const char *name = km_op_sample.name;
    KM_TRY(km_check_operands(name, km_op_sample.operands, args));
    KM_TRY(check_input(name, &args->logits));
    for (const km_operand *operand = km_op_sample.operands; operand->name; operand++)
        KM_TRY(check_per_row(name, operand->name, (const void *)((const char *)args + operand->offset),
                             &args->logits));
    if ((unsigned)args->filter_order > KMINT_FILTER_MIN_P_FIRST)
        return km_fail(KMINT_ERROR_INVALID, "sample: filter_order is %d; it must be a kmint_filter_order",
                       (int)args->filter_order);
    if ((unsigned)args->log_probability_kind > KMINT_LOG_PROBABILITY_FILTERED)
        return km_fail(KMINT_ERROR_INVALID,
                       "sample: log_probability_kind is %d; it must be a kmint_log_probability_kind",
                       (int)args->log_probability_kind);

    km_tiles_params select = *start_call(KM_OP_SAMPLE, &args->logits, call);
    select.values = output_of(&args->log_probabilities);
    select.indices = output_of(&args->tokens);
    select.int32_indices = args->tokens.dtype == KMINT_I32;
    select.temperature = args->temperature.data;
    select.temperature_stride = args->temperature.strides[0];
    *(km_sample_params *)call->params = (km_sample_params){
        .select = select,
        .seeds = setting_of(&args->seeds),
        .positions = setting_of(&args->positions),
        .top_k = setting_of(&args->top_k),
        .top_p = setting_of(&args->top_p),
        .min_p = setting_of(&args->min_p),
        .filter_order = args->filter_order,
        .log_probability_kind = select.values.data ? args->log_probability_kind : KM_LOG_TEMPERED};
    km_tiles_bucket(&call->problem);
    return KMINT_OK;
}
