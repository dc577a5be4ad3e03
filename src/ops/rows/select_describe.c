/* Validates the arguments of the ops on whole rows. */
#include "base/dtype.h"
#include "base/error.h"
#include "ops/rows/select.h"
#include "ops/tensor.h"

#include <inttypes.h>

static kmint_status check_input(const char *op, const kmint_tensor *input) {
    KM_TRY(km_tensor_check(op, "input", input, 2, 2));
    if (!km_dtype_is_float(input->dtype))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: input is %s; it must be f32, bf16 or f16", op,
                       km_dtype_name(input->dtype));
    if (input->shape[1] < 1 || input->shape[1] > KM_SELECT_MOST_COLUMNS)
        return km_fail(KMINT_ERROR_INVALID, "%s: input is %s; it must have from 1 to %d columns", op,
                       km_shape_text(input).text, KM_SELECT_MOST_COLUMNS);
    if (input->strides[1] != 1 && input->shape[1] > 1 && input->shape[0] > 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: input has strides %s; its column stride must be 1", op,
                       km_strides_text(input).text);
    return KMINT_OK;
}

/* Checks a tensor that has one element, or one row, for each row of the input. */
static kmint_status check_per_row(const char *op, const char *name, const kmint_tensor *tensor, int rank,
                                  kmint_dtype dtype, const kmint_tensor *input) {
    KM_TRY(km_tensor_check(op, name, tensor, rank, rank));
    if (tensor->dtype != dtype)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: %s is %s; it must be %s", op, name,
                       km_dtype_name(tensor->dtype), km_dtype_name(dtype));
    if (tensor->shape[0] != input->shape[0])
        return km_fail(KMINT_ERROR_INVALID, "%s: input is %s but %s is %s; the row counts must match", op,
                       km_shape_text(input).text, name, km_shape_text(tensor).text);
    return KMINT_OK;
}

static kmint_status check_output(const char *op, const char *name, const kmint_tensor *output, int rank,
                                 kmint_dtype dtype, const kmint_tensor *input) {
    KM_TRY(check_per_row(op, name, output, rank, dtype, input));
    KM_TRY(km_tensor_check_distinct(op, name, output));
    return km_tensor_check_apart(op, name, output, "input", input);
}

/* The values that go with checked indices. */
static kmint_status check_values(const char *op, const kmint_select_args *args, kmint_dtype dtype) {
    const int64_t k = args->indices.shape[1];
    if (k < 1 || k > KM_SELECT_MOST_K)
        return km_fail(KMINT_ERROR_INVALID, "%s: k is %" PRId64 "; it must be from 1 to %d", op, k,
                       KM_SELECT_MOST_K);
    if (k > args->input.shape[1])
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: k is %" PRId64 " but input is %s; k must not exceed its columns", op, k,
                       km_shape_text(&args->input).text);
    KM_TRY(check_output(op, "values", &args->values, 2, dtype, &args->input));
    if (args->values.shape[1] != k)
        return km_fail(KMINT_ERROR_INVALID, "%s: values is %s but indices is %s; the shapes must match", op,
                       km_shape_text(&args->values).text, km_shape_text(&args->indices).text);
    return km_tensor_check_apart(op, "values", &args->values, "indices", &args->indices);
}

static kmint_status check_temperature(const char *op, const kmint_select_args *args) {
    KM_TRY(check_per_row(op, "temperature", &args->temperature, 1, KMINT_F32, &args->input));
    KM_TRY(km_tensor_check_apart(op, "values", &args->values, "temperature", &args->temperature));
    return km_tensor_check_apart(op, "indices", &args->indices, "temperature", &args->temperature);
}

static km_select_output output_of(const kmint_tensor *tensor) {
    return (km_select_output){tensor->data, tensor->strides[0], tensor->rank == 2 ? tensor->strides[1] : 0};
}

/* Fills in what the input decides, and leaves the sizes exact. */
static km_select_params *start_call(km_op_id op, const kmint_tensor *input, km_call *call) {
    km_select_params *params = (km_select_params *)call->params;
    *params = (km_select_params){.input = input->data,
                                 .input_stride = input->strides[0],
                                 .rows = (unsigned)input->shape[0],
                                 .columns = (unsigned)input->shape[1]};
    call->empty = input->shape[0] == 0;
    call->problem = (km_problem){op,
                                 {[KM_SELECT_COLUMNS] = (int32_t)input->shape[1],
                                  [KM_SELECT_DTYPE] = input->dtype,
                                  [KM_SELECT_ROWS] = (int32_t)input->shape[0]}};
    return params;
}

kmint_status km_select_describe(km_op_id op, const kmint_select_args *args, km_call *call) {
    const char *name = km_op_at(op)->name;
    const bool has_temperature = km_tensor_given(&args->temperature);
    KM_TRY(check_input(name, &args->input));
    KM_TRY(
        check_output(name, "indices", &args->indices, op == KM_OP_ARGMAX ? 1 : 2, KMINT_I64, &args->input));
    if (op != KM_OP_ARGMAX)
        KM_TRY(check_values(name, args, op == KM_OP_TOPK ? args->input.dtype : KMINT_F32));
    else if (km_tensor_given(&args->values))
        return km_fail(KMINT_ERROR_INVALID, "argmax: values is given; only topk and softmax_topk write them");
    if (op != KM_OP_SOFTMAX_TOPK && (has_temperature || args->log_probabilities))
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is given; only softmax_topk takes it", name,
                       has_temperature ? "temperature" : "log_probabilities");
    if (has_temperature)
        KM_TRY(check_temperature(name, args));

    km_select_params *params = start_call(op, &args->input, call);
    params->values = output_of(&args->values);
    params->indices = output_of(&args->indices);
    params->temperature = args->temperature.data;
    params->temperature_stride = args->temperature.strides[0];
    params->log_probabilities = args->log_probabilities != 0;
    params->k = op == KM_OP_ARGMAX ? 0 : (unsigned)args->indices.shape[1];
    call->problem.field[KM_SELECT_K] = (int32_t)params->k;
    km_select_bucket(&call->problem);
    return KMINT_OK;
}

kmint_status km_select_describe_rows(km_op_id op, const kmint_row_args *args, km_call *call) {
    const char *name = km_op_at(op)->name;
    const kmint_tensor *input = &args->input;
    const kmint_tensor *out = &args->out;
    KM_TRY(check_input(name, input));
    if (km_tensor_given(out) && out->dtype != input->dtype && out->dtype != KMINT_F32)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: out is %s; it must be f32 or the input's dtype, %s",
                       name, km_dtype_name(out->dtype), km_dtype_name(input->dtype));
    KM_TRY(check_output(name, "out", out, op == KM_OP_ROW_MEAN ? 1 : 2, out->dtype, input));
    if (op == KM_OP_LOG_SOFTMAX && out->shape[1] != input->shape[1])
        return km_fail(KMINT_ERROR_INVALID, "%s: input is %s but out is %s; the shapes must match", name,
                       km_shape_text(input).text, km_shape_text(out).text);

    start_call(op, input, call)->values = output_of(out);
    call->problem.field[KM_SELECT_OUT_DTYPE] = out->dtype == input->dtype ? 0 : (int32_t)out->dtype;
    call->problem.field[KM_SELECT_OPEN_SHAPE] = args->open_shape != 0;
    km_select_bucket(&call->problem);
    return KMINT_OK;
}
