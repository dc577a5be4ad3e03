/* The sampler. */
#include "base/error.h"
#include "base/util.h"
#include "ops/rows/tiles/tiles.h"
#include "rows/tiles/kernels/sample/params.h"

static const km_field fields[] = KM_TILES_FIELDS("", "", "");

#define PER_ROW(member, use, types)                                                                          \
    KM_OPERAND(kmint_sample_args, member, 1, 1, (use) | KM_FOLDS, .dtypes = (types))

static const km_operand operands[] = {
    KM_OPERAND(kmint_sample_args, logits, 2, 2, KM_READ | KM_FOLDS, .dtypes = KM_FLOAT_DTYPES),
    PER_ROW(seeds, KM_READ, KM_INDEX_DTYPES),
    PER_ROW(positions, KM_READ, KM_INDEX_DTYPES),
    PER_ROW(temperature, KM_READ | KM_OPTIONAL, KM_DTYPE_SET(KMINT_F32)),
    PER_ROW(top_k, KM_READ | KM_OPTIONAL, KM_INDEX_DTYPES),
    PER_ROW(top_p, KM_READ | KM_OPTIONAL, KM_DTYPE_SET(KMINT_F32)),
    PER_ROW(min_p, KM_READ | KM_OPTIONAL, KM_DTYPE_SET(KMINT_F32)),
    PER_ROW(tokens, KM_WRITTEN, KM_INDEX_DTYPES),
    PER_ROW(log_probabilities, KM_WRITTEN | KM_OPTIONAL, KM_DTYPE_SET(KMINT_F32)),
    {0},
};

static const km_scalar scalars[] = {
    KM_INTEGER(kmint_sample_args, filter_order), KM_INTEGER(kmint_sample_args, log_probability_kind), {0}};

_Static_assert((int)KM_FILTER_JOINT == KMINT_FILTER_JOINT &&
                   (int)KM_FILTER_MIN_P_FIRST == KMINT_FILTER_MIN_P_FIRST &&
                   (int)KM_LOG_RAW == KMINT_LOG_PROBABILITY_RAW &&
                   (int)KM_LOG_FILTERED == KMINT_LOG_PROBABILITY_FILTERED,
               "the kernel takes the public values");

static km_sample_setting setting_of(const kmint_tensor *tensor) {
    return (km_sample_setting){tensor->data, tensor->strides[0], tensor->data && tensor->dtype == KMINT_I64};
}

static kmint_status describe(const void *arguments, km_call *call) {
    const kmint_sample_args *args = arguments;
    KM_TRY(km_check_operands("sample", operands, args));
    KM_TRY(km_tiles_start(KM_OP_SAMPLE, "logits", &args->logits, call));
    for (const km_operand *operand = operands; operand->name; operand++) {
        const km_view view = km_operand_view(operand, args);
        if (km_tensor_given(&view) && view.shape[0] != args->logits.shape[0])
            return km_fail(KMINT_ERROR_INVALID,
                           "sample: logits is %s but %s is %s; the row counts must match",
                           km_shape_text(&args->logits).text, operand->name, km_shape_text(&view).text);
    }
    if ((unsigned)args->filter_order > KMINT_FILTER_MIN_P_FIRST)
        return km_fail(KMINT_ERROR_INVALID, "sample: filter_order is %d; it must be a kmint_filter_order",
                       (int)args->filter_order);
    if ((unsigned)args->log_probability_kind > KMINT_LOG_PROBABILITY_FILTERED)
        return km_fail(KMINT_ERROR_INVALID,
                       "sample: log_probability_kind is %d; it must be a kmint_log_probability_kind",
                       (int)args->log_probability_kind);

    km_tiles_params select = *(km_tiles_params *)call->params;
    select.values = km_tiles_output_of(&args->log_probabilities);
    select.indices = km_tiles_output_of(&args->tokens);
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

static int64_t most_single_pass_k(int64_t threads) {
    return km_min(KM_SELECT_SINGLE_PASS_K, threads);
}

/* A row takes either a running top-k or radix selects. The latter start once the raw slots have been read, so
 * their memory overlaps both. */
static void lay_out(const km_problem *problem, km_tiles_layout *layout) {
    (void)problem;
    layout->offsets.settings = km_tiles_reserve(layout, KM_SAMPLE_SETTINGS_BYTES);
    layout->offsets.raw_slots = km_tiles_reserve(layout, KM_KEY_BYTES * km_min(layout->tiles, KM_MOST_PARTS));
    layout->offsets.radix = layout->offsets.raw_slots;
    km_tiles_reserve_running_topk(layout, most_single_pass_k(layout->threads));
    layout->shared_bytes =
        (unsigned)km_max(layout->shared_bytes, layout->offsets.radix + KM_RADIX_SHARED_BYTES);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const km_tiles_kernel kernel = {
        .template_name = "rows/tiles/kernels/sample/kernel.cuh",
        .entry = "kmint_sample_kernel",
        .k = km_min(64, problem->field[KM_TILES_COLUMNS]), /* only the device knows it; 50 is usual */
        .sm_threads = KM_SAMPLE_THREADS,
        .sm_blocks = 2, /* each needs much shared memory */
        .lay_out = lay_out};
    return km_tiles_choose(&kernel, problem, arch, recipe);
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    ((km_tiles_params *)call->params)->top.k = (unsigned)most_single_pass_k(recipe->block.threads[0]);
    km_tiles_pack(recipe, capacity, call);
}

const km_op km_op_sample = {.name = "sample",
                            .fields = fields,
                            .operands = operands,
                            .scalars = scalars,
                            .complete = km_tiles_complete,
                            .expand = km_tiles_expand,
                            .entry_of = km_tiles_entry_of,
                            .describe = describe,
                            .choose = choose,
                            .pack = pack};
