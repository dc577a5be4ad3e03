/* The table of attention's kernels: which recipe serves each, and the recipe of the merge. */
#include "ops/attention/attention.h"

#include "attention/params.h"
#include "base/util.h"

#include <string.h>

enum { MERGE_THREADS = 128, MERGE_LANE_COLUMNS = 4, MERGE_SEGMENTS_IN_FLIGHT = 16 };

typedef struct merging {
    int64_t row_warps, block_warps;
} merging;

static void choose_merge(const int32_t *field, const km_arch *arch, km_recipe *recipe) {
    const int32_t value_size = field[KM_ATTENTION_VALUE_SIZE];
    *recipe = (km_recipe){
        .template_name = "attention/merge.cuh",
        .entry = "attention_merge",
        .constants = {{"IN_DTYPE", field[KM_ATTENTION_DTYPE]},
                      {"HEAD_SIZE", value_size}, /* unused, so that more entries share the kernel */
                      {"VALUE_SIZE", value_size},
                      {"THREADS", MERGE_THREADS},
                      {"LANE_COLUMNS", MERGE_LANE_COLUMNS},
                      {"SEGMENTS_IN_FLIGHT", MERGE_SEGMENTS_IN_FLIGHT}},
        .block = {.threads = {MERGE_THREADS, 1, 1}, .dependent_launch = arch->dependent_launch}};
    const merging merge = {km_ceil_div(value_size, MERGE_LANE_COLUMNS * (int64_t)arch->warp),
                           MERGE_THREADS / arch->warp};
    memcpy(recipe->state, &merge, sizeof merge);
}

/* One SM reads the partial results too slowly, so a few rows get a block for each warp. */
static void pack_merge(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    const km_attention_params *p = (const km_attention_params *)call->params;
    merging merge;
    memcpy(&merge, recipe->state, sizeof merge);
    const int64_t warps = merge.row_warps * p->split_queries * p->heads;
    const int64_t blocks =
        km_max(km_ceil_div(warps, merge.block_warps), km_min(warps, capacity.sms / p->batch));
    call->grid[0] = (uint32_t)(p->batch * blocks);
    call->grid[1] = call->grid[2] = 1;
}

static bool suits_hopper(const int32_t *field) {
    return field[KM_ATTENTION_KERNEL] <= KM_ATTENTION_SHORT_TILES && !field[KM_ATTENTION_MASK_DTYPE] &&
           field[KM_ATTENTION_DTYPE] != KMINT_F32 && km_attention_has_whole_packets(field);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const int32_t *field = problem->field;
    if (field[KM_ATTENTION_KERNEL] == KM_ATTENTION_MERGE)
        choose_merge(field, arch, recipe);
    else if (field[KM_ATTENTION_KERNEL] >= KM_ATTENTION_SPANS)
        km_attention_choose_mask(field, arch, recipe);
    else if (arch->matrix_unit == KM_WGMMA && suits_hopper(field))
        km_attention_choose_hopper(field, arch, recipe);
    else
        km_attention_choose_portable(field, arch, recipe);
    return KMINT_OK;
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    static const char hopper[] = "attention/hopper/";
    if (call->problem.field[KM_ATTENTION_KERNEL] == KM_ATTENTION_MERGE)
        pack_merge(recipe, capacity, call);
    else if (call->problem.field[KM_ATTENTION_KERNEL] >= KM_ATTENTION_SPANS)
        km_attention_pack_mask(call);
    else if (strncmp(recipe->template_name, hopper, sizeof hopper - 1) == 0)
        km_attention_pack_hopper(recipe, capacity, call);
    else
        km_attention_pack_portable(recipe, capacity, call);
}

/* Several ops share a kernel. This names the dense one wherever that covers it. */
static km_problem entry_of(const km_problem *problem) {
    km_problem entry = *problem;
    int32_t *field = entry.field;
    const bool is_dense =
        !field[KM_ATTENTION_CACHE_DTYPE] && !field[KM_ATTENTION_SOFTCAP] &&
        km_max(field[KM_ATTENTION_HEAD_SIZE], field[KM_ATTENTION_VALUE_SIZE]) <= KM_LARGEST_HEAD_SIZE;
    entry.op = is_dense ? KM_OP_ATTENTION : KM_OP_PAGED_ATTENTION;
    field[KM_ATTENTION_MASK_DTYPE] = field[KM_ATTENTION_KERNEL] = 0;
    return entry;
}

static kmint_status complete(km_problem *entry) {
    *entry = entry_of(entry);
    return km_attention_complete(entry);
}

const km_op km_op_attention_part = {.name = "attention_part",
                                    .fields = km_paged_attention_fields,
                                    .complete = complete,
                                    .expand = km_expand_as_is,
                                    .entry_of = entry_of,
                                    .choose = choose,
                                    .pack = pack};
