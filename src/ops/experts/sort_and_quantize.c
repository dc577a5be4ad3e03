/* The table of the kernel that sorts a few choices beside the quantiser's blocks. Its problems are the
 * quantiser's, under another op. */
#include "base/error.h"
#include "base/util.h"
#include "ops/experts/experts.h"
#include "ops/rows/teams/results.h"

static kmint_status complete(km_problem *entry) {
    entry->op = KM_OP_QUANTIZE_FP8;
    const kmint_status status = km_op_quantize_fp8.complete(entry);
    entry->op = KM_OP_MOE_SORT_AND_QUANTIZE;
    return status;
}

static kmint_status describe(const void *arguments, km_call *call) {
    const km_sort_and_quantize_args *args = arguments;
    KM_TRY(km_op_quantize_fp8.describe(&args->quantize, call));
    ((km_sort_and_quantize_params *)call->params)->sort = args->sort;
    call->problem.op = KM_OP_MOE_SORT_AND_QUANTIZE;
    return KMINT_OK;
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    km_problem quantize = *problem;
    quantize.op = KM_OP_QUANTIZE_FP8;
    KM_TRY(km_op_quantize_fp8.choose(&quantize, arch, recipe));
    recipe->template_name = "experts/sort_and_quantize.cuh";
    recipe->entry = "kmint_moe_sort_and_quantize";
    recipe->block.shared_bytes = (uint32_t)km_max(recipe->block.shared_bytes, KM_SORT_SHARED_BYTES);
    return KMINT_OK;
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    km_sort_and_quantize_params *params = (km_sort_and_quantize_params *)call->params;
    km_op_quantize_fp8.pack(recipe, capacity, call);
    params->quantizing_blocks = call->grid[0];
    params->sort.threads = recipe->block.threads[0];
    call->grid[0] += (uint32_t)km_ceil_div(params->sort.expert_count, KM_SORT_EXPERTS_PER_BLOCK);
}

const km_op km_op_moe_sort_and_quantize = {.name = "moe_sort_and_quantize",
                                           .fields = km_quantize_fields,
                                           .complete = complete,
                                           .expand = km_team_expand,
                                           .entry_of = km_entry_as_is,
                                           .describe = describe,
                                           .choose = choose,
                                           .pack = pack};
