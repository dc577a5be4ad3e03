/* The tables of row_sum, cumsum and layer_norm. Every size and stride is a run-time argument, so one kernel
 * serves an op at a pair of dtypes. */
#include "base/error.h"
#include "base/util.h"
#include "ops/op.h"
#include "rows/sums/params.h"

#include <inttypes.h>
#include <string.h>

/* HIP counts a grid's threads along each dimension in 32 bits. */
enum { MOST_GRID_X = 1 << 20 };

/* Adjacent threads take this many adjacent rows where columns are not adjacent. */
enum { COALESCED_ROWS = 32 };

/* A problem's fields. OUT_DTYPE is zero for the same as the input's. */
enum { DTYPE, OUT_DTYPE };

static const km_field fields[] = {
    [DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [OUT_DTYPE] = {.name = "out_dtype", .kind = KM_FIELD_DTYPE},
    {0},
};

#define ROWS_OPERAND(type, member, use, set) KM_OPERAND(type, member, 2, 3, use, .dtypes = (set))

static const km_operand sum_operands[] = {
    ROWS_OPERAND(kmint_sum_args, input, KM_READ, KM_FLOAT_DTYPES),
    ROWS_OPERAND(kmint_sum_args, out, KM_WRITTEN, KM_FLOAT_DTYPES),
    {0},
};

static const km_scalar sum_scalars[] = {KM_FLAG(kmint_sum_args, squares), {0}};

static const km_operand layer_norm_operands[] = {
    ROWS_OPERAND(kmint_layer_norm_args, input, KM_READ | KM_FOLDS, KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_layer_norm_args, weight, 1, 1, KM_READ | KM_OPTIONAL),
    KM_OPERAND(kmint_layer_norm_args, bias, 1, 1, KM_READ | KM_OPTIONAL),
    ROWS_OPERAND(kmint_layer_norm_args, out, KM_WRITTEN | KM_FOLDS, KM_FLOAT_DTYPES),
    ROWS_OPERAND(kmint_layer_norm_args, mean, KM_WRITTEN | KM_OPTIONAL | KM_FOLDS, KM_DTYPE_SET(KMINT_F32)),
    ROWS_OPERAND(kmint_layer_norm_args, rstd, KM_WRITTEN | KM_OPTIONAL | KM_FOLDS, KM_DTYPE_SET(KMINT_F32)),
    {0},
};

static const km_scalar layer_norm_scalars[] = {KM_FLOAT(kmint_layer_norm_args, eps), {0}};

static kmint_status complete(km_problem *entry) {
    const char *op = km_op_at((km_op_id)entry->op)->name;
    int32_t *field = entry->field;
    if (!field[DTYPE])
        field[DTYPE] = KMINT_F32;
    const kmint_dtype dtype = (kmint_dtype)field[DTYPE], out = (kmint_dtype)field[OUT_DTYPE];
    if (!km_dtype_is_float(dtype))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: dtype is %s; it must be f32, bf16 or f16", op,
                       km_dtype_name(dtype));
    if (out == dtype)
        field[OUT_DTYPE] = 0;
    else if (out && out != KMINT_F32)
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       "%s: the output's dtype is %s; it must be f32 or the input's, %s", op,
                       km_dtype_name(out), km_dtype_name(dtype));
    return KMINT_OK;
}

static int64_t columns_of(const kmint_tensor *tensor) {
    return tensor->shape[tensor->rank - 1];
}

static km_sums_view view_of(const kmint_tensor *tensor) {
    const int last = tensor->rank - 1;
    return (km_sums_view){tensor->data, last == 2 ? tensor->strides[0] : 0,
                          last >= 1 ? tensor->strides[last - 1] : 0, tensor->strides[last]};
}

/* Describes an output that must have the input's rows, each of `columns` elements. It may be absent. */
static kmint_status describe_output(const char *op, const char *name, const kmint_tensor *output,
                                    const kmint_tensor *input, int64_t columns, km_sums_view *view) {
    if (!km_tensor_given(output))
        return KMINT_OK;
    kmint_tensor wanted = *input;
    wanted.shape[input->rank - 1] = columns;
    if (output->rank != input->rank ||
        memcmp(output->shape, wanted.shape, (size_t)input->rank * sizeof wanted.shape[0]) != 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: input is %s but %s is %s; it must be %s", op,
                       km_shape_text(input).text, name, km_shape_text(output).text,
                       km_shape_text(&wanted).text);
    *view = view_of(output);
    return KMINT_OK;
}

/* Describes what the three ops share. */
static kmint_status start_call(km_op_id id, const kmint_tensor *input, const kmint_tensor *out,
                               km_call *call) {
    const char *op = km_op_at(id)->name;
    if (columns_of(input) == 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: input is %s; it must have a column", op,
                       km_shape_text(input).text);
    km_sums_params *params = (km_sums_params *)call->params;
    *params = (km_sums_params){.input = view_of(input),
                               .batch = input->rank == 3 ? (unsigned)input->shape[0] : 1,
                               .rows = (unsigned)input->shape[input->rank - 2],
                               .columns = (unsigned)columns_of(input)};
    KM_TRY(describe_output(op, "out", out, input, id == KM_OP_ROW_SUM ? 1 : params->columns, &params->out));
    call->empty = params->batch == 0 || params->rows == 0;
    call->problem = (km_problem){id, {[DTYPE] = input->dtype, [OUT_DTYPE] = out->dtype}};
    return complete(&call->problem);
}

static kmint_status describe_row_sum(const void *arguments, km_call *call) {
    const kmint_sum_args *args = arguments;
    KM_TRY(km_check_operands("row_sum", sum_operands, args));
    KM_TRY(start_call(KM_OP_ROW_SUM, &args->input, &args->out, call));
    ((km_sums_params *)call->params)->squares = args->squares != 0;
    return KMINT_OK;
}

static kmint_status describe_cumsum(const void *arguments, km_call *call) {
    const kmint_sum_args *args = arguments;
    KM_TRY(km_check_operands("cumsum", sum_operands, args));
    if (args->squares)
        return km_fail(KMINT_ERROR_INVALID, "cumsum: squares is set; only row_sum takes it");
    return start_call(KM_OP_CUMSUM, &args->input, &args->out, call);
}

/* Describes layer_norm's weight or bias, which may be absent. */
static kmint_status describe_affine(const char *name, const kmint_tensor *vector, const kmint_tensor *input,
                                    km_sums_view *view) {
    if (!km_tensor_given(vector))
        return KMINT_OK;
    if (vector->dtype != input->dtype)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "layer_norm: %s is %s; it must have the input's dtype, %s",
                       name, km_dtype_name(vector->dtype), km_dtype_name(input->dtype));
    if (vector->shape[0] != columns_of(input))
        return km_fail(KMINT_ERROR_INVALID, "layer_norm: input is %s but %s is %s; it must be [%" PRId64 "]",
                       km_shape_text(input).text, name, km_shape_text(vector).text, columns_of(input));
    *view = view_of(vector);
    return KMINT_OK;
}

static kmint_status describe_layer_norm(const void *arguments, km_call *call) {
    const kmint_layer_norm_args *args = arguments;
    km_sums_params *params = (km_sums_params *)call->params;
    KM_TRY(km_check_operands("layer_norm", layer_norm_operands, args));
    KM_TRY(start_call(KM_OP_LAYER_NORM, &args->input, &args->out, call));
    params->eps = args->eps;
    KM_TRY(describe_affine("weight", &args->weight, &args->input, &params->weight));
    KM_TRY(describe_affine("bias", &args->bias, &args->input, &params->bias));
    KM_TRY(describe_output("layer_norm", "mean", &args->mean, &args->input, 1, &params->mean));
    return describe_output("layer_norm", "rstd", &args->rstd, &args->input, 1, &params->rstd);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    static const char *const kernels[KM_OP_COUNT][2] = {
        [KM_OP_ROW_SUM] = {"rows/sums/sum.cuh", "kmint_row_sum_kernel"},
        [KM_OP_CUMSUM] = {"rows/sums/cumsum.cuh", "kmint_cumsum_kernel"},
        [KM_OP_LAYER_NORM] = {"rows/sums/layer_norm.cuh", "kmint_layer_norm_kernel"},
    };
    const int32_t *field = problem->field;
    *recipe = (km_recipe){
        .template_name = kernels[problem->op][0],
        .entry = kernels[problem->op][1],
        .constants = {{"IN_DTYPE", field[DTYPE]}, {"OUT_DTYPE", field[OUT_DTYPE] ? KMINT_F32 : field[DTYPE]}},
        .block = {.threads = {KM_SUMS_THREADS, 1, 1},
                  .shared_bytes = 2 * sizeof(float) * KM_SUMS_THREADS,
                  .dependent_launch = arch->dependent_launch}};
    return KMINT_OK;
}

/* Sizes the teams of threads that share each row. No result depends on this. */
static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)recipe;
    km_sums_params *params = (km_sums_params *)call->params;
    const int64_t all_rows = (int64_t)params->batch * params->rows;
    const int64_t runs = km_ceil_pow2(km_ceil_div(params->columns, KM_SUMS_RUN));
    int64_t team = km_min(runs, KM_SUMS_THREADS), spacing = 1;
    if (params->input.column_stride != 1 && params->input.row_stride == 1) {
        /* A spaced team sums through shared memory, so it is no larger than it takes to fill the GPU. */
        const int64_t filling =
            km_ceil_pow2(km_ceil_div(2 * (int64_t)capacity.sms * KM_SUMS_THREADS, all_rows));
        spacing = km_min(km_ceil_pow2(params->rows), COALESCED_ROWS);
        team = km_min(km_min(team, filling), KM_SUMS_THREADS / spacing);
        for (; runs > team << KM_SUMS_STEP_BITS; team *= 2) /* too many steps */
            spacing = km_min(spacing, KM_SUMS_THREADS / (2 * team));
    }
    params->team_shift = (unsigned)__builtin_ctzll((uint64_t)team);
    params->spacing_shift = (unsigned)__builtin_ctzll((uint64_t)spacing);
    params->steps = (unsigned)km_ceil_div(params->columns, team * KM_SUMS_RUN);

    const int64_t blocks = km_ceil_div(all_rows, km_max(KM_SUMS_THREADS / team, 1));
    call->grid[1] = (uint32_t)km_ceil_div(blocks, MOST_GRID_X);
    call->grid[0] = (uint32_t)km_ceil_div(blocks, call->grid[1]);
    call->grid[2] = 1;
}

#define SUMS_OP(op, its_operands, its_scalars)                                                               \
    {                                                                                                        \
        .name = #op, .fields = fields, .operands = (its_operands), .scalars = (its_scalars),                 \
        .complete = complete, .expand = km_expand_as_is, .entry_of = km_entry_as_is,                         \
        .describe = describe_##op, .choose = choose, .pack = pack                                            \
    }

const km_op km_op_row_sum = SUMS_OP(row_sum, sum_operands, sum_scalars);
const km_op km_op_cumsum = SUMS_OP(cumsum, sum_operands, NULL);
const km_op km_op_layer_norm = SUMS_OP(layer_norm, layer_norm_operands, layer_norm_scalars);
