/* The FP8 quantiser's table. One kernel serves an entry, at every batch, row count and layout. */
#include "ops/rows/quantize.h"

#include "base/dtype.h"
#include "base/error.h"
#include "base/util.h"
#include "gemm/params.h"
#include "ops/tensor.h"
#include "rows/quantize_params.h"

#include <inttypes.h>
#include <string.h>

#define OP "quantize_fp8"

enum { SMALL_TEAMS_THREADS = 128, MOST_THREADS = 1024, MOST_RUNS = 4, MOST_GRID_X = 1 << 20 };

static const char *const scales[] = {"row", "block", NULL};

static const km_field fields[] = {
    [KM_QUANTIZE_COLUMNS] = {"columns", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [KM_QUANTIZE_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [KM_QUANTIZE_OUT_DTYPE] = {.name = "out_dtype", .kind = KM_FIELD_DTYPE},
    [KM_QUANTIZE_SCALES] = {"scales", KM_FIELD_CHOICE, .choices = scales},
    {0},
};

static const km_operand operands[] = {
    KM_OPERAND(kmint_quantize_args, input, 2, 3, KM_READ | KM_FOLDS),
    KM_OPERAND(kmint_quantize_args, out, 2, 3, KM_WRITTEN | KM_FOLDS),
    KM_OPERAND(kmint_quantize_args, scales, 2, 3, KM_WRITTEN | KM_FOLDS, .dtypes = KM_DTYPE_SET(KMINT_F32)),
    {0},
};

/* A recipe's state. */
typedef struct dealing {
    int64_t segments; /* in a row */
    int64_t teams;    /* in a block */
} dealing;

static kmint_status check_dtypes(kmint_dtype input, kmint_dtype out) {
    if (input != KMINT_BF16 && input != KMINT_F16)
        return km_fail(KMINT_ERROR_UNSUPPORTED, OP ": the input's dtype is %s; it must be bf16 or f16",
                       km_dtype_name(input));
    if (!km_dtype_is_fp8(out))
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       OP ": the output's dtype is %s; it must be e4m3, e5m2, e4m3fnuz or e5m2fnuz",
                       km_dtype_name(out));
    return KMINT_OK;
}

static kmint_status complete(km_problem *entry) {
    int32_t *field = entry->field;
    if (!field[KM_QUANTIZE_COLUMNS])
        return km_fail(KMINT_ERROR_INVALID, OP ": columns is missing; it must be at least 1");
    if (!field[KM_QUANTIZE_DTYPE])
        field[KM_QUANTIZE_DTYPE] = KMINT_BF16;
    if (!field[KM_QUANTIZE_OUT_DTYPE])
        field[KM_QUANTIZE_OUT_DTYPE] = KMINT_E4M3;
    if (field[KM_QUANTIZE_COLUMNS] <= KM_FP8_BLOCK) /* one group is the whole row */
        field[KM_QUANTIZE_SCALES] = 0;
    return check_dtypes((kmint_dtype)field[KM_QUANTIZE_DTYPE], (kmint_dtype)field[KM_QUANTIZE_OUT_DTYPE]);
}

static bool same_rows(const kmint_tensor *x, const kmint_tensor *y) {
    return x->rank == y->rank && memcmp(x->shape, y->shape, (size_t)(x->rank - 1) * sizeof x->shape[0]) == 0;
}

static kmint_status check(const kmint_quantize_args *args) {
    KM_TRY(km_check_operands(OP, operands, args));
    KM_TRY(check_dtypes(args->input.dtype, args->out.dtype));
    const int last = args->input.rank - 1;
    const int64_t groups = km_ceil_div(args->input.shape[last], KM_FP8_BLOCK);
    if (!same_rows(&args->input, &args->out) || args->out.shape[last] != args->input.shape[last])
        return km_fail(KMINT_ERROR_INVALID, OP ": input is %s but out is %s; the shapes must match",
                       km_shape_text(&args->input).text, km_shape_text(&args->out).text);
    if (!same_rows(&args->input, &args->scales) ||
        (args->scales.shape[last] != 1 && args->scales.shape[last] != groups))
        return km_fail(
            KMINT_ERROR_INVALID,
            OP ": input is %s but scales is %s; it must have the same shape but for a last size of 1 "
               "(a scale per row) or %" PRId64 " (per %d columns)",
            km_shape_text(&args->input).text, km_shape_text(&args->scales).text, groups, KM_FP8_BLOCK);
    return KMINT_OK;
}

static km_quantize_view view_of(const kmint_tensor *tensor) {
    const int last = tensor->rank - 1;
    return (km_quantize_view){tensor->data, last == 2 && tensor->shape[0] > 1 ? tensor->strides[0] : 0,
                              tensor->shape[last - 1] > 1 ? tensor->strides[last - 1] : 0,
                              tensor->strides[last]};
}

static bool runs_are_aligned(const km_quantize_view *view, unsigned element_bytes) {
    const uint64_t starts =
        (uintptr_t)view->data / element_bytes | (uint64_t)(view->batch_stride | view->row_stride);
    return view->column_stride == 1 && starts % KM_QUANTIZE_RUN == 0;
}

static kmint_status describe(const void *arguments, km_call *call) {
    const kmint_quantize_args *args = arguments;
    KM_TRY(check(args));
    const int last = args->input.rank - 1;
    km_quantize_params *params = (km_quantize_params *)call->params;
    *params = (km_quantize_params){.input = view_of(&args->input),
                                   .out = view_of(&args->out),
                                   .scales = view_of(&args->scales),
                                   .batch = last == 2 ? (unsigned)args->input.shape[0] : 1,
                                   .rows = (unsigned)args->input.shape[last - 1],
                                   .columns = (unsigned)args->input.shape[last]};
    params->aligned = runs_are_aligned(&params->input, 2) && runs_are_aligned(&params->out, 1);
    /* A row of no columns still gets its scale. */
    call->empty = params->batch == 0 || params->rows == 0 || args->scales.shape[last] == 0;
    call->problem = (km_problem){KM_OP_QUANTIZE_FP8,
                                 {[KM_QUANTIZE_COLUMNS] = (int32_t)km_max(params->columns, 1),
                                  [KM_QUANTIZE_DTYPE] = args->input.dtype,
                                  [KM_QUANTIZE_OUT_DTYPE] = args->out.dtype,
                                  [KM_QUANTIZE_SCALES] = args->scales.shape[last] > 1}};
    return KMINT_OK;
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const int32_t *field = problem->field;
    const int64_t segment = field[KM_QUANTIZE_SCALES] ? KM_FP8_BLOCK : field[KM_QUANTIZE_COLUMNS];
    /* Two runs a thread keep enough bytes in flight, and leave a single row many threads. */
    const int64_t all_runs = km_ceil_div(segment, KM_QUANTIZE_RUN);
    const int64_t wanted = km_ceil_div(all_runs, 2);
    const int64_t team =
        wanted <= arch->warp ? km_ceil_pow2(wanted) : km_min(km_round_up(wanted, arch->warp), MOST_THREADS);
    const int64_t threads = team > arch->warp ? team : SMALL_TEAMS_THREADS;
    const dealing deal = {km_ceil_div(field[KM_QUANTIZE_COLUMNS], segment), threads / team};
    *recipe = (km_recipe){.template_name = "rows/quantize.cuh",
                          .entry = "kmint_quantize_fp8_kernel",
                          .constants = {{"IN_DTYPE", field[KM_QUANTIZE_DTYPE]},
                                        {"OUT_DTYPE", field[KM_QUANTIZE_OUT_DTYPE]},
                                        {"SEGMENT", segment},
                                        {"SEGMENTS", deal.segments},
                                        {"THREADS", threads},
                                        {"TEAM", team},
                                        {"RUNS", km_min(km_ceil_div(all_runs, team), MOST_RUNS)}},
                          .block = {.threads = {(uint32_t)threads, 1, 1},
                                    .shared_bytes = (uint32_t)(threads / arch->warp) * sizeof(uint32_t),
                                    .dependent_launch = arch->dependent_launch}};
    memcpy(recipe->state, &deal, sizeof deal);
    return KMINT_OK;
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)capacity;
    dealing deal;
    memcpy(&deal, recipe->state, sizeof deal);
    const km_quantize_params *params = (const km_quantize_params *)call->params;
    call->grid[0] = (uint32_t)km_min(km_ceil_div(params->rows * deal.segments, deal.teams), MOST_GRID_X);
    call->grid[1] = (uint32_t)km_min(params->batch, UINT16_MAX);
    call->grid[2] = 1;
}

const km_op km_op_quantize_fp8 = {.name = OP,
                                  .fields = fields,
                                  .operands = operands,
                                  .complete = complete,
                                  .expand = km_expand_as_is,
                                  .entry_of = km_entry_as_is,
                                  .describe = describe,
                                  .choose = choose,
                                  .pack = pack};
