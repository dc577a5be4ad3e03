/* row_sum, row_mean, cumsum and layer_norm, which add in the tree of templates/rows/teams/tree.cuh. One
 * kernel serves an op at a pair of dtypes. */
#include "base/error.h"
#include "base/util.h"
#include "ops/rows/shared/entry.h"
#include "ops/rows/teams/team.h"

#include <inttypes.h>
#include <string.h>

enum { RUN = 16 };

/* A problem's fields. OUT_DTYPE is zero for the same as the input's. Only row_mean has COLUMNS, and only
 * row_sum FACTOR. */
enum { COLUMNS, DTYPE, OUT_DTYPE, FACTOR };

static const km_field fields[] = {
    [COLUMNS] = {.name = ""},
    [DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [OUT_DTYPE] = {.name = "out_dtype", .kind = KM_FIELD_DTYPE},
    {0},
};

static kmint_status complete_dtypes(const char *op, km_problem *problem) {
    /* The sum of a row's slices, which are FP32, is rounded to the row's dtype. */
    int32_t *dtype = &problem->field[DTYPE], *out = &problem->field[OUT_DTYPE];
    if (!*dtype)
        *dtype = KMINT_F32;
    const bool narrows = *dtype == KMINT_F32 && (*out == KMINT_BF16 || *out == KMINT_F16);
    return narrows && strcmp(op, "row_sum") == 0 ? KMINT_OK : km_rows_complete_dtypes(op, dtype, out);
}

static kmint_status complete(km_problem *entry) {
    return complete_dtypes(km_op_name(entry->op), entry);
}

/* Sets the problem, and the km_team_params with which the call's parameters start. */
static kmint_status start_call(const char *op, km_op_id kernel, const kmint_tensor *input,
                               const kmint_tensor *out, int64_t out_columns, km_call *call) {
    if (km_columns_of(input) == 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: input is %s; it must have a column", op,
                       km_shape_text(input).text);
    km_team_params *team = (km_team_params *)call->params;
    *team = km_team_start(input, km_columns_of(input));
    KM_TRY(km_team_add(op, team, input, "out", out, out_columns, &team->out));
    call->empty = team->all_rows == 0;
    call->problem = (km_problem){kernel, {[DTYPE] = input->dtype, [OUT_DTYPE] = out->dtype}};
    return complete_dtypes(op, &call->problem);
}

static kmint_status name_kernel(const char *template_name, const char *entry, const km_problem *problem,
                                const km_arch *arch, km_recipe *recipe) {
    const km_spaced_kernel kernel = {template_name, entry, RUN, 1, {"HAS_FACTOR", problem->field[FACTOR]}};
    km_spaced_choose(&kernel, problem->field[DTYPE], problem->field[OUT_DTYPE], arch, recipe);
    recipe->block.shared_bytes +=
        (KM_SUM_STEP_BITS + 1) * sizeof(float[KM_SPACED_THREADS]); /* for StepSums */
    return KMINT_OK;
}

/* Sizes the teams that walk `span` columns each. No result depends on this. A team that spans warps sums
 * through shared memory, so beyond `cheap` threads it is no larger than it takes to fill the GPU. */
static void pack_teams(int64_t span, int64_t cheap, int few_columns, km_capacity capacity, km_call *call) {
    enum { COALESCED_ROWS = 32 };
    const km_team_params *team = (const km_team_params *)call->params;
    const int64_t teams = (int64_t)team->all_rows * km_ceil_div(team->columns, span);
    const int64_t blocks_per_sm = span < team->columns ? 8 : 2;
    int64_t size = km_ceil_pow2(km_ceil_div(blocks_per_sm * capacity.sms * KM_SPACED_THREADS, teams));
    if (km_rows_are_adjacent(team))
        size = km_min(size, KM_SPACED_THREADS / km_min(km_ceil_pow2(team->rows), COALESCED_ROWS));
    else
        size = km_max(size, cheap);
    /* A block's teams take different rows, and a running sum counts the steps of the whole row. */
    size = km_max(size, KM_SPACED_THREADS / km_ceil_pow2((int64_t)team->all_rows));
    size = km_max(size, km_ceil_pow2(km_ceil_div(team->columns, RUN)) >> KM_SUM_STEP_BITS);
    size = km_min(size, km_min(km_ceil_pow2(km_ceil_div(span, RUN)), KM_SPACED_THREADS));
    km_spaced_pack(size, RUN, span, few_columns, call);
}

#define SUMS_OP(op, its_fields, its_scalars, its_pack)                                                       \
    {                                                                                                        \
        .name = #op, .fields = (its_fields), .operands = op##_operands, .scalars = (its_scalars),            \
        .complete = complete, .expand = km_expand_as_is, .entry_of = km_entry_as_is,                         \
        .describe = describe_##op, .choose = choose_##op, .pack = (its_pack)                                 \
    }

#define ROWS_OPERAND(type, member, use, set) KM_OPERAND(type, member, 2, 3, use, .dtypes = (set))

/* ---- row_sum and cumsum ---- */

static const km_field row_sum_fields[] = {
    [COLUMNS] = {.name = ""},
    [DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [OUT_DTYPE] = {.name = "out_dtype", .kind = KM_FIELD_DTYPE},
    [FACTOR] = {.name = "factor", .kind = KM_FIELD_FLAG},
    {0},
};

static const km_operand row_sum_operands[] = {
    ROWS_OPERAND(kmint_sum_args, input, KM_READ, KM_FLOAT_DTYPES),
    ROWS_OPERAND(kmint_sum_args, origin, KM_READ | KM_OPTIONAL, KM_FLOAT_DTYPES),
    ROWS_OPERAND(kmint_sum_args, center, KM_READ | KM_OPTIONAL, KM_DTYPE_SET(KMINT_F32)),
    ROWS_OPERAND(kmint_sum_args, factor, KM_READ | KM_OPTIONAL, KM_FLOAT_DTYPES),
    ROWS_OPERAND(kmint_sum_args, out, KM_WRITTEN, KM_FLOAT_DTYPES),
    {0},
};

static const km_scalar row_sum_scalars[] = {
    KM_FLAG(kmint_sum_args, squares),
    KM_FLAG(kmint_sum_args, magnitudes),
    KM_FLOAT(kmint_sum_args, divisor),
    KM_FLAG(kmint_sum_args, root),
    KM_INTEGER(kmint_sum_args, slice_columns),
    KM_FLAG(kmint_sum_args, about_mean),
    {0},
};

static const km_operand cumsum_operands[] = {
    ROWS_OPERAND(kmint_sum_args, input, KM_READ, KM_FLOAT_DTYPES),
    ROWS_OPERAND(kmint_sum_args, slice_sums, KM_READ | KM_OPTIONAL, KM_DTYPE_SET(KMINT_F32)),
    ROWS_OPERAND(kmint_sum_args, out, KM_WRITTEN, KM_FLOAT_DTYPES),
    {0},
};

static const km_scalar cumsum_scalars[] = {KM_INTEGER(kmint_sum_args, slice_columns), {0}};

static kmint_status count_slices(const char *op, const kmint_sum_args *args, int64_t *slices) {
    const int64_t width = args->slice_columns;
    const bool in_range = width >= RUN && width <= KM_LARGEST_SIZE;
    *slices = in_range ? km_ceil_div(km_columns_of(&args->input), width) : 1;
    if (width != 0 && (!in_range || km_ceil_pow2(width) != width || *slices > UINT16_MAX))
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: input is %s and slice_columns is %" PRId64
                       "; it must be a power of two from %d up that "
                       "makes at most %d slices",
                       op, km_shape_text(&args->input).text, width, RUN, UINT16_MAX);
    return KMINT_OK;
}

static kmint_status describe_row_sum(const void *arguments, km_call *call) {
    const kmint_sum_args *args = arguments;
    const kmint_tensor *input = &args->input;
    km_sum_params *params = (km_sum_params *)call->params;
    *params = (km_sum_params){.slice_columns = (unsigned)args->slice_columns,
                              .about_mean = args->about_mean != 0,
                              .squares = args->squares != 0,
                              .magnitudes = args->magnitudes != 0,
                              .root = args->root != 0,
                              .divisor = args->divisor == 0 ? 1 : args->divisor};
    int64_t slices;
    KM_TRY(km_check_operands("row_sum", row_sum_operands, args));
    if (km_tensor_given(&args->slice_sums))
        return km_fail(KMINT_ERROR_INVALID, "row_sum: slice_sums is given; only cumsum takes it");
    if (args->about_mean && (args->slice_columns || km_tensor_given(&args->center)))
        return km_fail(KMINT_ERROR_INVALID,
                       "row_sum: about_mean is set; center and slice_columns must not be");
    KM_TRY(count_slices("row_sum", args, &slices));
    KM_TRY(start_call("row_sum", KM_OP_ROW_SUM, input, &args->out, slices, call));
    call->problem.field[FACTOR] = km_tensor_given(&args->factor);
    KM_TRY(km_team_check_dtype("row_sum", input, "origin", &args->origin));
    KM_TRY(km_team_check_dtype("row_sum", input, "factor", &args->factor));
    KM_TRY(km_team_add("row_sum", &params->team, input, "origin", &args->origin, 1, &params->origin));
    KM_TRY(km_team_add("row_sum", &params->team, input, "center", &args->center, 1, &params->center));
    return km_team_add("row_sum", &params->team, input, "factor", &args->factor, params->team.columns,
                       &params->factor);
}

static kmint_status choose_row_sum(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    return name_kernel("rows/teams/kernels/row_sum.cuh", "kmint_row_sum_kernel", problem, arch, recipe);
}

/* The first member that is set and that only row_sum takes, or NULL. */
static const char *option_of_row_sum(const kmint_sum_args *args) {
    return args->squares                    ? "squares"
           : args->magnitudes               ? "magnitudes"
           : args->divisor != 0             ? "divisor"
           : args->about_mean               ? "about_mean"
           : args->root                     ? "root"
           : km_tensor_given(&args->origin) ? "origin"
           : km_tensor_given(&args->center) ? "center"
           : km_tensor_given(&args->factor) ? "factor"
                                            : NULL;
}

static kmint_status describe_cumsum(const void *arguments, km_call *call) {
    const kmint_sum_args *args = arguments;
    km_sum_params *params = (km_sum_params *)call->params;
    *params = (km_sum_params){.slice_columns = (unsigned)args->slice_columns};
    int64_t slices;
    KM_TRY(km_check_operands("cumsum", cumsum_operands, args));
    if (option_of_row_sum(args))
        return km_fail(KMINT_ERROR_INVALID, "cumsum: %s is set; only row_sum takes it",
                       option_of_row_sum(args));
    if (km_tensor_given(&args->slice_sums) != (args->slice_columns != 0))
        return km_fail(KMINT_ERROR_INVALID,
                       "cumsum: only one of slice_columns and slice_sums is given; they go together");
    KM_TRY(count_slices("cumsum", args, &slices));
    KM_TRY(start_call("cumsum", KM_OP_CUMSUM, &args->input, &args->out, km_columns_of(&args->input), call));
    return km_team_add("cumsum", &params->team, &args->input, "slice_sums", &args->slice_sums, slices,
                       &params->slice_sums);
}

static kmint_status choose_cumsum(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    return name_kernel("rows/teams/kernels/cumsum.cuh", "kmint_cumsum_kernel", problem, arch, recipe);
}

static void pack_sums(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)recipe;
    const km_sum_params *params = (const km_sum_params *)call->params;
    const int64_t columns = params->team.columns;
    const int64_t span = params->slice_columns ? km_min(params->slice_columns, columns) : columns;
    pack_teams(span, 32, KM_FEW_SUMMED_COLUMNS, capacity, call);
}

const km_op km_op_row_sum = SUMS_OP(row_sum, row_sum_fields, row_sum_scalars, pack_sums);
const km_op km_op_cumsum = SUMS_OP(cumsum, fields, cumsum_scalars, pack_sums);

/* ---- row_mean: its calls and entries are row_sum's problems ---- */

/* An entry may name sizes, but every size has the same kernel. */
static const km_field mean_fields[] = {
    [COLUMNS] = {"columns", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [OUT_DTYPE] = {.name = "out_dtype", .kind = KM_FIELD_DTYPE},
    {.name = "open_shape", .kind = KM_FIELD_FLAG},
    {"max_rows", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    {0},
};

static const km_operand mean_operands[] = {
    KM_OPERAND(kmint_row_args, input, 2, 2, KM_READ | KM_FOLDS, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_row_args, out, 1, 1, KM_WRITTEN | KM_FOLDS),
    {0},
};

static kmint_status expand_mean(const km_problem *entry, km_problem_visitor visit, void *user) {
    return visit(&(km_problem){KM_OP_ROW_SUM, {0, entry->field[DTYPE], entry->field[OUT_DTYPE]}}, user);
}

static kmint_status describe_mean(const void *arguments, km_call *call) {
    const kmint_row_args *args = arguments;
    KM_TRY(km_check_operands("row_mean", mean_operands, args));
    const kmint_tensor out = {
        args->out.data, args->out.dtype, 2, {args->out.shape[0], 1}, {args->out.strides[0]}};
    *(km_sum_params *)call->params = (km_sum_params){.divisor = (float)args->input.shape[1]};
    return start_call("row_mean", KM_OP_ROW_SUM, &args->input, &out, 1, call);
}

const km_op km_op_row_mean = {.name = "row_mean",
                              .fields = mean_fields,
                              .operands = mean_operands,
                              .complete = complete,
                              .expand = expand_mean,
                              .entry_of = km_entry_as_is,
                              .describe = describe_mean};

/* ---- layer_norm ---- */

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

static kmint_status add_weight_or_bias(km_team_params *team, const kmint_tensor *input, const char *name,
                                       const kmint_tensor *vector, km_team_view *view) {
    KM_TRY(km_team_check_dtype("layer_norm", input, name, vector));
    return km_team_add_vector("layer_norm", team, input, name, vector, view);
}

static kmint_status describe_layer_norm(const void *arguments, km_call *call) {
    const kmint_layer_norm_args *args = arguments;
    km_layer_norm_params *params = (km_layer_norm_params *)call->params;
    *params = (km_layer_norm_params){.eps = args->eps};
    KM_TRY(km_check_operands("layer_norm", layer_norm_operands, args));
    KM_TRY(start_call("layer_norm", KM_OP_LAYER_NORM, &args->input, &args->out, km_columns_of(&args->input),
                      call));
    KM_TRY(add_weight_or_bias(&params->team, &args->input, "weight", &args->weight, &params->weight));
    KM_TRY(add_weight_or_bias(&params->team, &args->input, "bias", &args->bias, &params->bias));
    KM_TRY(km_team_add("layer_norm", &params->team, &args->input, "mean", &args->mean, 1, &params->mean));
    return km_team_add("layer_norm", &params->team, &args->input, "rstd", &args->rstd, 1, &params->rstd);
}

static kmint_status choose_layer_norm(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    return name_kernel("rows/teams/kernels/layer_norm.cuh", "kmint_layer_norm_kernel", problem, arch, recipe);
}

static void pack_layer_norm(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)recipe;
    /* A team that takes its row in one step reads it only once. */
    pack_teams(((const km_team_params *)call->params)->columns, KM_SPACED_THREADS, 0, capacity, call);
}

const km_op km_op_layer_norm = SUMS_OP(layer_norm, fields, layer_norm_scalars, pack_layer_norm);
