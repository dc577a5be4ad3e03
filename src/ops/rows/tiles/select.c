/* argmax, topk and softmax_topk. */
#include "base/error.h"
#include "base/util.h"
#include "ops/rows/tiles/tiles.h"

#include <inttypes.h>

static const km_field argmax_fields[] = KM_TILES_FIELDS("", "", "");
static const km_field topk_fields[] = KM_TILES_FIELDS("k", "", "");

#define INPUT KM_OPERAND(kmint_select_args, input, 2, 2, KM_READ | KM_FOLDS, .dtypes = KM_FLOAT_DTYPES)
#define INDICES(rank)                                                                                        \
    KM_OPERAND(kmint_select_args, indices, rank, rank, KM_WRITTEN | KM_FOLDS, .dtypes = KM_INDEX_DTYPES)

static const km_operand argmax_operands[] = {INPUT, INDICES(1), {0}};

static const km_operand topk_operands[] = {
    INPUT,
    KM_OPERAND(kmint_select_args, values, 2, 2, KM_WRITTEN | KM_FOLDS),
    INDICES(2),
    {0},
};

static const km_operand softmax_topk_operands[] = {
    INPUT,
    KM_OPERAND(kmint_select_args, temperature, 1, 1, KM_READ | KM_OPTIONAL | KM_FOLDS,
               .dtypes = KM_DTYPE_SET(KMINT_F32)),
    KM_OPERAND(kmint_select_args, values, 2, 2, KM_WRITTEN | KM_FOLDS, .dtypes = KM_DTYPE_SET(KMINT_F32)),
    INDICES(2),
    {0},
};

static const km_scalar softmax_topk_scalars[] = {KM_FLAG(kmint_select_args, log_probabilities), {0}};

static kmint_status complete_topk(km_problem *entry) {
    const int32_t k = entry->field[KM_TILES_K], columns = entry->field[KM_TILES_COLUMNS];
    KM_TRY(km_tiles_complete(entry));
    if (!k)
        return km_fail(KMINT_ERROR_INVALID, "%s: k is missing; it must be from 1 to %d",
                       km_op_name(entry->op), KM_SELECT_MOST_K);
    if (k > columns)
        return km_fail(KMINT_ERROR_INVALID, "%s: k is %d; it must not exceed columns, which is %d",
                       km_op_name(entry->op), k, columns);
    return KMINT_OK;
}

/* Checks a tensor that has one element, or one row, for each row of the input, or that is absent. */
static kmint_status check_per_row(const char *op, const char *name, const kmint_tensor *tensor,
                                  const kmint_tensor *input) {
    if (km_tensor_given(tensor) && tensor->shape[0] != input->shape[0])
        return km_fail(KMINT_ERROR_INVALID, "%s: input is %s but %s is %s; the row counts must match", op,
                       km_shape_text(input).text, name, km_shape_text(tensor).text);
    return KMINT_OK;
}

/* Checks k, which is the width of `indices`, and the shape of `values`. */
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

static kmint_status describe(km_op_id op, const km_operand *operands, const kmint_select_args *args,
                             km_call *call) {
    const char *name = km_op_name(op);
    const bool has_temperature = km_tensor_given(&args->temperature);
    KM_TRY(km_check_operands(name, operands, args));
    KM_TRY(km_tiles_start(op, "input", &args->input, call));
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

    km_tiles_params *params = (km_tiles_params *)call->params;
    params->values = km_tiles_output_of(&args->values);
    params->indices = km_tiles_output_of(&args->indices);
    params->temperature = args->temperature.data;
    params->temperature_stride = args->temperature.strides[0];
    params->log_probabilities = args->log_probabilities != 0;
    params->int32_indices = args->indices.dtype == KMINT_I32;
    params->top.k = op == KM_OP_ARGMAX ? 0 : (unsigned)args->indices.shape[1];
    call->problem.field[KM_TILES_K] = (int32_t)params->top.k;
    km_tiles_bucket(&call->problem);
    return KMINT_OK;
}

static kmint_status describe_argmax(const void *args, km_call *call) {
    return describe(KM_OP_ARGMAX, argmax_operands, args, call);
}

static kmint_status describe_topk(const void *args, km_call *call) {
    return describe(KM_OP_TOPK, topk_operands, args, call);
}

static kmint_status describe_softmax_topk(const void *args, km_call *call) {
    return describe(KM_OP_SOFTMAX_TOPK, softmax_topk_operands, args, call);
}

static void lay_out_top1(const km_problem *problem, km_tiles_layout *layout) {
    (void)problem;
    layout->offsets.gathered = km_tiles_reserve(layout, KM_KEY_BYTES * layout->blocks * layout->warps);
}

static void lay_out_running_topk(const km_problem *problem, km_tiles_layout *layout) {
    km_tiles_reserve_running_topk(layout, problem->field[KM_TILES_K]);
}

static void lay_out_radix(const km_problem *problem, km_tiles_layout *layout) {
    _Static_assert(2 * KM_SELECT_MOST_K <= KM_RADIX_LIST_KEYS, "the list is both buffers of the merge sort");
    (void)problem;
    layout->offsets.radix = km_tiles_reserve(layout, KM_RADIX_SHARED_BYTES);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    static const km_tiles_kernel top1 = {"rows/tiles/kernels/top1.cuh", "kmint_top1_kernel",
                                         .lay_out = lay_out_top1};
    static const km_tiles_kernel running = {"rows/tiles/kernels/topk.cuh", "kmint_topk_kernel",
                                            .lay_out = lay_out_running_topk};
    static const km_tiles_kernel radix = {"rows/tiles/kernels/topk_radix.cuh", "kmint_topk_radix_kernel",
                                          .lay_out = lay_out_radix};
    const int32_t k = problem->field[KM_TILES_K];
    km_tiles_kernel kernel = k <= 1 ? top1 : k <= KM_SELECT_SINGLE_PASS_K ? running : radix;
    kernel.k = k;
    kernel.constant = (kmint_constant){"SOFTMAX", problem->op == KM_OP_SOFTMAX_TOPK};
    /* Draft trees take the top-k of short rows of many lengths, and sparse attention a large one of rows that
     * grow with the context. Neither gains from a kernel for each length. */
    kernel.any_columns =
        k > KM_SELECT_SINGLE_PASS_K || (problem->op == KM_OP_TOPK && problem->field[KM_TILES_COLUMNS] <= 256);
    return km_tiles_choose(&kernel, problem, arch, recipe);
}

#define SELECT_OP(op, its_fields, its_complete, its_scalars)                                                 \
    {                                                                                                        \
        .name = #op, .fields = (its_fields), .operands = op##_operands, .scalars = (its_scalars),            \
        .complete = (its_complete), .expand = km_tiles_expand, .entry_of = km_tiles_entry_of,                \
        .describe = describe_##op, .choose = choose, .pack = km_tiles_pack                                   \
    }

const km_op km_op_argmax = SELECT_OP(argmax, argmax_fields, km_tiles_complete, NULL);
const km_op km_op_topk = SELECT_OP(topk, topk_fields, complete_topk, NULL);
const km_op km_op_softmax_topk = SELECT_OP(softmax_topk, topk_fields, complete_topk, softmax_topk_scalars);
