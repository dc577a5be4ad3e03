/* softmax and log_softmax. Short rows go to a kernel of teams, which gives the same bits. */
#include "base/error.h"
#include "base/util.h"
#include "ops/rows/shared/entry.h"
#include "ops/rows/teams/team.h"
#include "ops/rows/tiles/tiles.h"

enum { SHORT_ROW = 512 }; /* the longest: one tile, at a warp of 32 */

static const km_field fields[] = KM_TILES_FIELDS("", "out_dtype", "open_shape");

static const km_operand operands[] = {
    KM_OPERAND(kmint_row_args, input, 2, 3, KM_READ | KM_FOLDS, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_row_args, out, 2, 3, KM_WRITTEN | KM_FOLDS),
    {0},
};

static const km_scalar scalars[] = {KM_FLAG(kmint_row_args, open_shape), {0}};

static bool is_short(int64_t columns) {
    return columns >= 1 && columns <= SHORT_ROW;
}

static kmint_status describe_short_rows(km_op_id op, const kmint_row_args *args, km_call *call) {
    km_short_softmax_params *params = (km_short_softmax_params *)call->params;
    km_team_params *team = &params->team;
    *team = km_team_start(&args->input, km_columns_of(&args->input));
    params->log_probabilities = op == KM_OP_LOG_SOFTMAX;
    call->empty = team->all_rows == 0;
    return km_team_add(km_op_name(op), team, &args->input, "out", &args->out, team->columns, &team->out);
}

static kmint_status describe_long_rows(km_op_id op, const kmint_row_args *args, km_call *call) {
    const kmint_tensor *input = &args->input, *out = &args->out;
    if (input->rank != 2)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: input is %s; with three dimensions it must have from 1 to %d columns",
                       km_op_name(op), km_shape_text(input).text, SHORT_ROW);
    KM_TRY(km_tiles_start(op, "input", input, call));
    if (!km_team_has_shape(input, out, input->shape[1]))
        return km_fail(KMINT_ERROR_INVALID, "%s: input is %s but out is %s; the shapes must match",
                       km_op_name(op), km_shape_text(input).text, km_shape_text(out).text);
    km_tiles_params *params = (km_tiles_params *)call->params;
    params->values = km_tiles_output_of(out);
    params->log_probabilities = op == KM_OP_LOG_SOFTMAX;
    return KMINT_OK;
}

static kmint_status describe(km_op_id op, const kmint_row_args *args, km_call *call) {
    const char *name = km_op_name(op);
    KM_TRY(km_check_operands(name, operands, args));
    const int64_t columns = km_columns_of(&args->input);
    KM_TRY(is_short(columns) ? describe_short_rows(op, args, call) : describe_long_rows(op, args, call));
    call->problem = (km_problem){op,
                                 {[KM_TILES_COLUMNS] = (int32_t)columns,
                                  [KM_TILES_DTYPE] = args->input.dtype,
                                  [KM_TILES_OUT_DTYPE] = args->out.dtype,
                                  [KM_TILES_OPEN_SHAPE] = args->open_shape != 0,
                                  [KM_TILES_ROWS] = (int32_t)args->input.shape[0]}};
    km_tiles_bucket(&call->problem);
    return km_rows_complete_dtypes(name, &call->problem.field[KM_TILES_DTYPE],
                                   &call->problem.field[KM_TILES_OUT_DTYPE]);
}

static kmint_status describe_softmax(const void *args, km_call *call) {
    return describe(KM_OP_SOFTMAX, args, call);
}

static kmint_status describe_log_softmax(const void *args, km_call *call) {
    return describe(KM_OP_LOG_SOFTMAX, args, call);
}

static kmint_status choose_for_short_rows(const int32_t *field, const km_arch *arch, km_recipe *recipe) {
    const int64_t steps = km_ceil_div(field[KM_TILES_COLUMNS], (int64_t)arch->warp * KM_LANE_VECTOR);
    const km_spaced_kernel kernel = {"rows/teams/kernels/short_softmax.cuh", "kmint_short_softmax_kernel",
                                     KM_LANE_VECTOR, .held_steps = (int)km_ceil_pow2(steps)};
    km_spaced_choose(&kernel, field[KM_TILES_DTYPE], field[KM_TILES_OUT_DTYPE], arch, recipe);
    recipe->state[0] = (unsigned char)arch->warp; /* the largest team */
    return KMINT_OK;
}

/* Three FP32 tiles for each warp fill an SM's shared memory. The last step's tile is still in registers. */
static void lay_out(const km_problem *problem, km_tiles_layout *layout) {
    (void)problem;
    layout->saved_steps = km_min(3, layout->steps - 1);
    layout->offsets.fragments =
        km_tiles_reserve(layout, layout->saved_steps * layout->threads * layout->fragment_bytes);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const int32_t *field = problem->field;
    if (is_short(field[KM_TILES_COLUMNS]))
        return choose_for_short_rows(field, arch, recipe);
    const km_tiles_kernel kernel = {
        .template_name = "rows/tiles/kernels/softmax.cuh",
        .entry = "kmint_softmax_kernel",
        .constant = {"OUT_DTYPE", field[KM_TILES_OUT_DTYPE] ? KMINT_F32 : field[KM_TILES_DTYPE]},
        .any_columns = field[KM_TILES_OPEN_SHAPE],
        /* With a block for every 32 tiles, the whole row stays on the chip between the passes. */
        .least_blocks =
            field[KM_TILES_ROWS] > 8 ? km_ceil_pow2(km_ceil_div(km_tiles_count(problem, arch), 32)) : 1,
        .lay_out = lay_out};
    return km_tiles_choose(&kernel, problem, arch, recipe);
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    if (is_short(call->problem.field[KM_TILES_COLUMNS])) {
        km_short_softmax_params *params = (km_short_softmax_params *)call->params;
        const int64_t columns = params->team.columns, warp = recipe->state[0];
        /* Spaced threads meet at barriers, so each takes more columns. A single step holds the row. */
        params->in_stretches = km_rows_are_adjacent(&params->team) && columns <= warp * KM_LANE_VECTOR;
        const int run = params->in_stretches ? KM_SOFTMAX_STRETCH : KM_LANE_VECTOR;
        km_spaced_pack(km_min(km_ceil_pow2(km_ceil_div(columns, run)), warp), run, columns, KM_LANE_VECTOR,
                       call);
    } else {
        km_tiles_pack(recipe, capacity, call);
    }
}

static bool generalize(km_problem *problem) {
    if (problem->field[KM_TILES_OPEN_SHAPE])
        return false;
    problem->field[KM_TILES_OPEN_SHAPE] = true;
    km_tiles_bucket(problem);
    return true;
}

#define SOFTMAX_OP(op)                                                                                       \
    {                                                                                                        \
        .name = #op, .fields = fields, .operands = operands, .scalars = scalars,                             \
        .complete = km_tiles_complete, .expand = km_tiles_expand, .entry_of = km_tiles_entry_of,             \
        .describe = describe_##op, .choose = choose, .pack = pack, .generalize = generalize                  \
    }

const km_op km_op_softmax = SOFTMAX_OP(softmax);
const km_op km_op_log_softmax = SOFTMAX_OP(log_softmax);
