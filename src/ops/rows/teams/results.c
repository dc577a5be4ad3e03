#include "ops/rows/teams/results.h"

#include "base/error.h"
#include "base/util.h"

#include <inttypes.h>
#include <string.h>

enum { BLOCK_COLUMNS = KM_SLICE_TEAM * KM_RUN, SMALL_TEAMS_THREADS = 128, MOST_THREADS = 1024 };

/* Two runs a thread keep enough bytes in flight, and leave a single row many threads. This decides the size
 * of a row's team, and so the order of RMSNorm's sum. */
enum { STEPS = 2 };

/* A row that is too long for that has a kernel that holds twice as many. */
enum { LONG_ROW = MOST_THREADS * STEPS * KM_RUN + 1, LONG_ROW_STEPS = 2 * STEPS };

const char *const km_scale_names[] = {
    [KM_SCALE_PER_ROW] = "row", [KM_SCALE_PER_BLOCK] = "block", [KM_SCALE_STATIC] = "static", NULL};

static const char *name_of(int32_t op) {
    return km_op_at((km_op_id)op)->name;
}

static kmint_status check_dtypes(const char *op, kmint_dtype input, kmint_dtype codes) {
    if (codes && input != KMINT_BF16 && input != KMINT_F16)
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       "%s: the input's dtype is %s; to be quantised it must be bf16 or f16", op,
                       km_dtype_name(input));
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

static bool has_rows_of(const kmint_tensor *input, const kmint_tensor *tensor, int64_t columns) {
    return tensor->rank == input->rank && tensor->shape[0] == input->shape[0] &&
           (input->rank == 2 || tensor->shape[1] == input->shape[1]) &&
           tensor->shape[input->rank - 1] == columns;
}

static km_team_view view_of(const kmint_tensor *tensor) {
    const int last = tensor->rank - 1;
    const int64_t bytes = km_dtype_bytes(tensor->dtype);
    return (km_team_view){tensor->data, last == 2 && tensor->shape[0] > 1 ? tensor->strides[0] * bytes : 0,
                          last > 0 && tensor->shape[last - 1] > 1 ? tensor->strides[last - 1] * bytes : 0,
                          tensor->shape[last] > 1 ? tensor->strides[last] * bytes : 0};
}

km_team_view km_team_view_of(km_team_params *params, const kmint_tensor *tensor) {
    const km_team_view view = view_of(tensor);
    const uint64_t strides = (uint64_t)(view.batch_stride | view.row_stride);
    const uint64_t access_mask = km_dtype_bytes(tensor->dtype) == 1 ? 7 : 15;
    params->aligned &= tensor->strides[tensor->rank - 1] == 1 && strides <= UINT32_MAX &&
                       !(((uintptr_t)view.data | strides) & access_mask);
    return view;
}

static kmint_status add_result(km_call *call, const kmint_tensor *input, const char *name,
                               const kmint_tensor *tensor, km_team_view *view) {
    km_team_params *params = km_team_params_of(call);
    if (!has_rows_of(input, tensor, params->columns))
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: input is %s but %s is %s; it must have the same rows, and %u columns",
                       name_of(call->problem.op), km_shape_text(input).text, name, km_shape_text(tensor).text,
                       params->columns);
    *view = km_team_view_of(params, tensor);
    return KMINT_OK;
}

kmint_status km_team_add_like_result(km_call *call, const kmint_tensor *input, const char *name,
                                     const kmint_tensor *tensor, km_team_view *view) {
    if (!km_tensor_given(tensor))
        return KMINT_OK;
    if (tensor->dtype != input->dtype)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: %s is %s; it must be %s, as the input is",
                       name_of(call->problem.op), name, km_dtype_name(tensor->dtype),
                       km_dtype_name(input->dtype));
    return add_result(call, input, name, tensor, view);
}

static kmint_status add_static_scale(const char *op, const km_team_operands *operands, km_call *call) {
    const kmint_tensor *scale = operands->static_scale;
    if (scale->rank == 1 && scale->shape[0] != 1)
        return km_fail(KMINT_ERROR_INVALID, "%s: the static scale is %s; it must be [] or [1]", op,
                       km_shape_text(scale).text);
    if (operands->ue8m0)
        return km_fail(KMINT_ERROR_INVALID, "%s: ue8m0 is set, but a static scale is used as it is given",
                       op);
    km_team_params_of(call)->scales.data = scale->data;
    call->problem.field[KM_QUANTIZE_SCALES] = KM_SCALE_STATIC;
    return KMINT_OK;
}

static kmint_status add_codes(const char *op, const km_team_operands *operands, km_call *call) {
    const kmint_tensor *input = operands->input, *scales = operands->scales;
    km_team_params *params = km_team_params_of(call);
    KM_TRY(add_result(call, input, operands->codes_name, operands->codes, &params->codes));
    if (km_tensor_given(scales) == km_tensor_given(operands->static_scale))
        return km_fail(KMINT_ERROR_INVALID, "%s: %s given; FP8 codes need exactly one of them", op,
                       km_tensor_given(scales) ? "both scales and static_scale are"
                                               : "neither scales nor static_scale is");
    if (!km_tensor_given(scales))
        return add_static_scale(op, operands, call);
    const int64_t groups = km_ceil_div(operands->columns, BLOCK_COLUMNS);
    const bool per_row = has_rows_of(input, scales, 1);
    if (!per_row && !has_rows_of(input, scales, groups))
        return km_fail(
            KMINT_ERROR_INVALID,
            "%s: input is %s but scales is %s; it must have the same shape but for a last size of 1 "
            "(a scale per row) or %" PRId64 " (per %d columns)",
            op, km_shape_text(input).text, km_shape_text(scales).text, groups, BLOCK_COLUMNS);
    params->scales = view_of(scales);
    call->problem.field[KM_QUANTIZE_SCALES] = per_row ? KM_SCALE_PER_ROW : KM_SCALE_PER_BLOCK;
    if (per_row) /* a row of no columns still gets its scale */
        call->empty = params->lines == 0;
    return KMINT_OK;
}

kmint_status km_team_describe(km_op_id op, const km_team_operands *operands, km_call *call) {
    const char *name = name_of(op);
    const kmint_tensor *input = operands->input;
    KM_TRY(check_dtypes(name, input->dtype, operands->codes->dtype));
    const int64_t rows = input->shape[input->rank - 2],
                  lines = input->rank == 3 ? input->shape[0] * rows : rows;
    /* Threads are counted in 32 bits, and teams are rounded up to at most twice those that have work. */
    const int64_t threads_at_work =
        km_max(km_ceil_div(operands->columns, (int64_t)STEPS * KM_RUN), KM_SLICE_TEAM / 2);
    if (lines > KM_LARGEST_SIZE || lines * threads_at_work > KM_LARGEST_SIZE)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: input is %s; the result must have under 2^28 rows and 2^35 elements", name,
                       km_shape_text(input).text);

    km_team_params *params = km_team_params_of(call);
    *params = (km_team_params){.lines = (unsigned)lines,
                               .rows = (unsigned)rows,
                               .columns = (unsigned)operands->columns,
                               .aligned = true,
                               .ue8m0 = operands->ue8m0};
    params->input = km_team_view_of(params, input);
    call->empty = lines == 0 || operands->columns == 0;
    call->problem = (km_problem){op,
                                 {[KM_QUANTIZE_COLUMNS] = (int32_t)km_max(operands->columns, 1),
                                  [KM_QUANTIZE_DTYPE] = input->dtype,
                                  [KM_QUANTIZE_OUT_DTYPE] = operands->codes->dtype}};
    KM_TRY(km_team_add_like_result(call, input, "out", operands->out, &params->out));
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

/* One group is the whole row. */
static void drop_lone_block(int32_t *field) {
    if (field[KM_QUANTIZE_SCALES] == KM_SCALE_PER_BLOCK && field[KM_QUANTIZE_COLUMNS] <= BLOCK_COLUMNS)
        field[KM_QUANTIZE_SCALES] = KM_SCALE_PER_ROW;
}

kmint_status km_team_complete(km_problem *entry) {
    const char *op = name_of(entry->op);
    int32_t *field = entry->field;
    if (field[KM_QUANTIZE_OPEN_SHAPE] && field[KM_QUANTIZE_COLUMNS])
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: open_shape covers every column count; columns must be left out", op);
    if (!field[KM_QUANTIZE_OPEN_SHAPE] && !field[KM_QUANTIZE_COLUMNS])
        return km_fail(KMINT_ERROR_INVALID, "%s: columns is missing; it must be at least 1", op);
    if (!field[KM_QUANTIZE_DTYPE])
        field[KM_QUANTIZE_DTYPE] = KMINT_BF16;
    if (entry->op != KM_OP_QUANTIZE_FP8 && field[KM_QUANTIZE_OUT_DTYPE] == field[KM_QUANTIZE_DTYPE] &&
        !field[KM_QUANTIZE_SCALES])
        field[KM_QUANTIZE_OUT_DTYPE] = 0;
    if (!field[KM_QUANTIZE_OUT_DTYPE] && (entry->op == KM_OP_QUANTIZE_FP8 || field[KM_QUANTIZE_SCALES]))
        field[KM_QUANTIZE_OUT_DTYPE] = KMINT_E4M3;
    if (!field[KM_QUANTIZE_OPEN_SHAPE])
        drop_lone_block(field);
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
        drop_lone_block(problem.field);
        KM_TRY(visit(&problem, user));
    }
    return KMINT_OK;
}

/* ---- Recipes ---- */

/* A recipe's state: the members of km_team_params that follow from the problem. */
typedef struct dealing {
    unsigned segments, steps, held_steps, team_size, teams;
} dealing;

static int64_t team_for_row(int64_t runs, int warp) {
    const int64_t wanted = km_ceil_div(runs, STEPS);
    return wanted <= warp ? km_ceil_pow2(wanted) : km_min(km_round_up(wanted, warp), MOST_THREADS);
}

void km_team_choose(const km_problem *problem, const km_arch *arch, bool whole_rows, kmint_constant own,
                    km_recipe *recipe) {
    const int32_t *field = problem->field;
    whole_rows |= field[KM_QUANTIZE_OUT_DTYPE] && field[KM_QUANTIZE_SCALES] == KM_SCALE_PER_ROW;
    const int64_t runs = km_ceil_div(field[KM_QUANTIZE_COLUMNS], KM_RUN);
    const int64_t team = whole_rows ? team_for_row(runs, arch->warp) : KM_SLICE_TEAM;
    const int64_t threads = team > arch->warp ? team : SMALL_TEAMS_THREADS;
    const bool long_row =
        whole_rows && field[KM_QUANTIZE_COLUMNS] >= LONG_ROW && problem->op == KM_OP_QUANTIZE_FP8;
    const dealing deal = {.segments = whole_rows ? 1 : (unsigned)km_ceil_div(runs, team * STEPS),
                          .steps = whole_rows ? (unsigned)km_ceil_div(runs, team) : STEPS,
                          .held_steps = long_row ? LONG_ROW_STEPS : STEPS,
                          .team_size = (unsigned)team,
                          .teams = (unsigned)(threads / team)};
    const kmint_constant constants[] = {
        {"IN_DTYPE", field[KM_QUANTIZE_DTYPE]},    {"FP8_DTYPE", field[KM_QUANTIZE_OUT_DTYPE]},
        {"SCALE_KIND", field[KM_QUANTIZE_SCALES]}, {"WHOLE_ROWS", whole_rows},
        {"HELD_STEPS", deal.held_steps},           own};
    memcpy(recipe->constants, constants, sizeof constants);
    memcpy(recipe->state, &deal, sizeof deal);
    /* Shared memory has a word for each warp in each of two reductions. */
    recipe->block = (km_block){.threads = {(uint32_t)threads, 1, 1},
                               .shared_bytes = (uint32_t)(2 * MOST_THREADS / arch->warp) * sizeof(uint32_t),
                               .dependent_launch = arch->dependent_launch};
}

void km_team_pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)capacity;
    dealing deal;
    memcpy(&deal, recipe->state, sizeof deal);
    km_team_params *params = km_team_params_of(call);
    params->segments = deal.segments;
    params->steps = deal.steps;
    params->team_size = deal.team_size;
    params->team_shift = (unsigned)__builtin_ctzll((uint64_t)km_ceil_pow2(deal.team_size));
    params->teams = deal.teams;
    params->held = params->aligned && params->columns % KM_RUN == 0 && deal.steps <= deal.held_steps;
    call->grid[0] = (uint32_t)km_ceil_div((int64_t)params->lines * deal.segments, deal.teams);
    call->grid[1] = call->grid[2] = 1;
}
