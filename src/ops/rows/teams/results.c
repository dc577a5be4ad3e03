#include "ops/rows/teams/results.h"

#include "base/error.h"
#include "base/util.h"
#include "ops/rows/shared/entry.h"

#include <inttypes.h>
#include <string.h>

enum { RUN = 8, BLOCK_COLUMNS = KM_SLICE_TEAM * RUN, SMALL_TEAMS_THREADS = 128, MOST_THREADS = 1024 };

/* The runs that each thread takes. Two keep enough loads in flight, and still give a single row many threads.
 * This decides the size of a row's team, and so the order of RMSNorm's sum. */
enum { STEPS = 2 };

/* From this width on, two runs for each thread do not cover a row, and the quantiser holds four. */
enum { LONG_ROW = MOST_THREADS * STEPS * RUN + 1, LONG_ROW_STEPS = 2 * STEPS };

const char *const km_scale_names[] = {
    [KM_SCALE_PER_ROW] = "row", [KM_SCALE_PER_BLOCK] = "block", [KM_SCALE_STATIC] = "static", NULL};

static kmint_status check_dtypes(const char *op, kmint_dtype input, kmint_dtype codes) {
    if (!km_dtype_is_float(input))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: the input's dtype is %s; it must be bf16, f16 or f32",
                       op, km_dtype_name(input));
    if (codes && !km_dtype_is_fp8(codes))
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       "%s: the output's dtype is %s; it must be e4m3, e5m2, e4m3fnuz or e5m2fnuz", op,
                       km_dtype_name(codes));
    return KMINT_OK;
}

/* ---- Calls ---- */

kmint_status km_team_add_like_result(km_call *call, const kmint_tensor *input, const char *name,
                                     const kmint_tensor *tensor, km_team_view *view) {
    const char *op = km_op_name(call->problem.op);
    km_team_params *team = &km_layer_params_of(call)->team;
    KM_TRY(km_team_check_dtype(op, input, name, tensor));
    return km_team_add(op, team, input, name, tensor, team->columns, view);
}

static kmint_status add_static_scale(const char *op, const km_team_operands *operands, km_call *call) {
    const kmint_tensor *scale = operands->static_scale;
    if (scale->rank == 1 && scale->shape[0] != 1)
        return km_fail(KMINT_ERROR_INVALID, "%s: the static scale is %s; it must be [] or [1]", op,
                       km_shape_text(scale).text);
    if (operands->ue8m0)
        return km_fail(KMINT_ERROR_INVALID, "%s: ue8m0 is set, but a static scale is used as it is given",
                       op);
    km_layer_params_of(call)->scales.data = scale->data;
    call->problem.field[KM_QUANTIZE_SCALES] = KM_SCALE_STATIC;
    return KMINT_OK;
}

static kmint_status add_codes(const char *op, const km_team_operands *operands, km_call *call) {
    const kmint_tensor *input = operands->input, *scales = operands->scales;
    km_layer_params *params = km_layer_params_of(call);
    KM_TRY(km_team_add(op, &params->team, input, operands->codes_name, operands->codes, operands->columns,
                       &params->codes));
    if (km_tensor_given(scales) == km_tensor_given(operands->static_scale))
        return km_fail(KMINT_ERROR_INVALID, "%s: %s given; FP8 codes need exactly one of them", op,
                       km_tensor_given(scales) ? "both scales and static_scale are"
                                               : "neither scales nor static_scale is");
    if (!km_tensor_given(scales))
        return add_static_scale(op, operands, call);
    const int64_t groups = km_ceil_div(operands->columns, BLOCK_COLUMNS);
    const bool per_row = km_team_has_shape(input, scales, 1);
    if (!per_row && !km_team_has_shape(input, scales, groups))
        return km_fail(
            KMINT_ERROR_INVALID,
            "%s: input is %s but scales is %s; it must have the same shape but for a last size of 1 "
            "(a scale per row) or %" PRId64 " (per %d columns)",
            op, km_shape_text(input).text, km_shape_text(scales).text, groups, BLOCK_COLUMNS);
    params->scales = km_team_view_of(&(km_team_params){0}, scales); /* their alignment does not matter */
    call->problem.field[KM_QUANTIZE_SCALES] = per_row ? KM_SCALE_PER_ROW : KM_SCALE_PER_BLOCK;
    if (per_row) /* a row of no columns still gets its scale */
        call->empty = params->team.all_rows == 0;
    return KMINT_OK;
}

kmint_status km_team_describe(km_op_id op, const km_team_operands *operands, km_call *call) {
    const char *name = km_op_name(op);
    const kmint_tensor *input = operands->input;
    KM_TRY(check_dtypes(name, input->dtype, operands->codes->dtype));
    km_layer_params *params = km_layer_params_of(call);
    *params = (km_layer_params){km_team_start(input, operands->columns), .ue8m0 = operands->ue8m0};
    const int64_t rows = (int64_t)params->team.all_rows;
    /* Threads are counted in 32 bits, and teams are rounded up to at most twice those that have work. */
    const int64_t threads_at_work =
        km_max(km_ceil_div(operands->columns, (int64_t)STEPS * RUN), KM_SLICE_TEAM / 2);
    if (rows > KM_LARGEST_SIZE || rows * threads_at_work > KM_LARGEST_SIZE)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: input is %s; the result must have under 2^28 rows and 2^35 elements", name,
                       km_shape_text(input).text);

    call->empty = rows == 0 || operands->columns == 0;
    call->problem = (km_problem){op,
                                 {[KM_QUANTIZE_COLUMNS] = (int32_t)km_max(operands->columns, 1),
                                  [KM_QUANTIZE_DTYPE] = input->dtype,
                                  [KM_QUANTIZE_OUT_DTYPE] = operands->codes->dtype}};
    KM_TRY(km_team_add_like_result(call, input, "out", operands->out, &params->team.out));
    if (km_tensor_given(operands->codes))
        return add_codes(name, operands, call);
    if (!km_tensor_given(operands->out))
        return km_fail(KMINT_ERROR_INVALID, "%s: neither out nor codes is given; it needs one or both", name);
    if (km_tensor_given(operands->scales) || km_tensor_given(operands->static_scale) || operands->ue8m0)
        return km_fail(KMINT_ERROR_INVALID, "%s: a scale or ue8m0 is given; they go only with FP8 codes",
                       name);
    return KMINT_OK;
}

/* ---- Entries ---- */

/* A row of at most one block has the same scale either way, and so the same kernel. */
static void prefer_row_scales(int32_t *field) {
    if (field[KM_QUANTIZE_SCALES] == KM_SCALE_PER_BLOCK && field[KM_QUANTIZE_COLUMNS] <= BLOCK_COLUMNS)
        field[KM_QUANTIZE_SCALES] = KM_SCALE_PER_ROW;
}

kmint_status km_team_complete(km_problem *entry) {
    const char *op = km_op_name(entry->op);
    int32_t *field = entry->field;
    KM_TRY(km_rows_check_width(op, field[KM_QUANTIZE_COLUMNS], field[KM_QUANTIZE_OPEN_SHAPE]));
    if (!field[KM_QUANTIZE_DTYPE])
        field[KM_QUANTIZE_DTYPE] = KMINT_BF16;
    if (entry->op != KM_OP_QUANTIZE_FP8 && field[KM_QUANTIZE_OUT_DTYPE] == field[KM_QUANTIZE_DTYPE] &&
        !field[KM_QUANTIZE_SCALES])
        field[KM_QUANTIZE_OUT_DTYPE] = 0;
    if (!field[KM_QUANTIZE_OUT_DTYPE] && (entry->op == KM_OP_QUANTIZE_FP8 || field[KM_QUANTIZE_SCALES]))
        field[KM_QUANTIZE_OUT_DTYPE] = KMINT_E4M3;
    if (!field[KM_QUANTIZE_OPEN_SHAPE])
        prefer_row_scales(field);
    return check_dtypes(op, (kmint_dtype)field[KM_QUANTIZE_DTYPE], (kmint_dtype)field[KM_QUANTIZE_OUT_DTYPE]);
}

/* Every width has the kernel of one of these. */
kmint_status km_team_expand(const km_problem *entry, km_problem_visitor visit, void *user) {
    static const int32_t widths[] = {2 * BLOCK_COLUMNS, BLOCK_COLUMNS, LONG_ROW};
    if (!entry->field[KM_QUANTIZE_OPEN_SHAPE])
        return visit(entry, user);
    for (size_t i = 0; i < KM_COUNT(widths); i++) {
        km_problem problem = *entry;
        problem.field[KM_QUANTIZE_OPEN_SHAPE] = 0;
        problem.field[KM_QUANTIZE_COLUMNS] = widths[i];
        prefer_row_scales(problem.field);
        KM_TRY(visit(&problem, user));
    }
    return KMINT_OK;
}

/* ---- Recipes ---- */

static int64_t team_for_row(int64_t runs, int warp) {
    const int64_t wanted = km_ceil_div(runs, STEPS);
    return wanted <= warp ? km_ceil_pow2(wanted) : km_min(km_round_up(wanted, warp), MOST_THREADS);
}

void km_team_choose(const km_problem *problem, const km_arch *arch, bool whole_rows, kmint_constant own,
                    km_recipe *recipe) {
    const int32_t *field = problem->field;
    whole_rows |= field[KM_QUANTIZE_OUT_DTYPE] && field[KM_QUANTIZE_SCALES] == KM_SCALE_PER_ROW;
    const int64_t runs = km_ceil_div(field[KM_QUANTIZE_COLUMNS], RUN);
    const int64_t team = whole_rows ? team_for_row(runs, arch->warp) : KM_SLICE_TEAM;
    const int64_t threads = team > arch->warp ? team : SMALL_TEAMS_THREADS;
    const bool long_row =
        whole_rows && field[KM_QUANTIZE_COLUMNS] >= LONG_ROW && problem->op == KM_OP_QUANTIZE_FP8;
    const unsigned held_steps = long_row ? LONG_ROW_STEPS : STEPS;
    const unsigned steps = whole_rows ? (unsigned)km_ceil_div(runs, team) : STEPS;
    /* The recipe's state is the members of the parameters that follow from the problem. */
    const km_team_params state = {.slices = whole_rows ? 1 : (unsigned)km_ceil_div(runs, team * STEPS),
                                  .steps = steps,
                                  .team_size = (unsigned)team,
                                  .teams = (unsigned)(threads / team),
                                  .held = steps <= held_steps};
    const kmint_constant constants[] = {KM_TEAM_CONSTANTS(field[KM_QUANTIZE_DTYPE],
                                                          whole_rows ? KM_TEAM_PER_ROW : KM_TEAM_PER_SLICE,
                                                          RUN, held_steps),
                                        {"FP8_DTYPE", field[KM_QUANTIZE_OUT_DTYPE]},
                                        {"SCALE_KIND", field[KM_QUANTIZE_SCALES]},
                                        own};
    memcpy(recipe->constants, constants, sizeof constants);
    memcpy(recipe->state, &state, sizeof state);
    /* Shared memory has a word for each warp in each of two reductions. */
    recipe->block = (km_block){.threads = {(uint32_t)threads, 1, 1},
                               .shared_bytes = (uint32_t)(2 * MOST_THREADS / arch->warp) * sizeof(uint32_t),
                               .dependent_launch = arch->dependent_launch};
}

void km_team_pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)capacity;
    km_team_params state;
    memcpy(&state, recipe->state, sizeof state);
    km_team_params *params = &km_layer_params_of(call)->team;
    params->slices = state.slices;
    params->steps = state.steps;
    params->team_size = state.team_size;
    params->team_shift = (unsigned)__builtin_ctzll((uint64_t)km_ceil_pow2(state.team_size));
    params->teams = state.teams;
    params->held &= params->columns % RUN == 0 && state.held;
    call->grid[0] = (uint32_t)km_ceil_div((int64_t)params->all_rows * state.slices, state.teams);
    call->grid[1] = call->grid[2] = 1;
}
