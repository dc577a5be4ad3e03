/* The table of the kernel that sorts an expert layer's choices. One kernel serves every layer. */
#include "base/util.h"
#include "ops/experts/experts.h"

#include <string.h>

enum { FIELD_LARGE };
enum { SMALL_THREADS = 128 };

static const km_field fields[] = {[FIELD_LARGE] = {"large", KM_FIELD_FLAG, .derived = true}, {0}};

static kmint_status complete(km_problem *entry) {
    (void)entry;
    return KMINT_OK;
}

static kmint_status expand(const km_problem *entry, km_problem_visitor visit, void *user) {
    const kmint_status status = visit(entry, user);
    return status == KMINT_OK ? visit(&(km_problem){KM_OP_MOE_SORT, {[FIELD_LARGE] = true}}, user) : status;
}

static km_problem entry_of(const km_problem *problem) {
    return (km_problem){.op = problem->op};
}

static kmint_status describe(const void *args, km_call *call) {
    const km_sort_params *params = args;
    memcpy(call->params, params, sizeof *params);
    call->empty = false;
    call->problem =
        (km_problem){KM_OP_MOE_SORT, {[FIELD_LARGE] = params->tokens * params->k > KM_FEW_CHOICES}};
    return KMINT_OK;
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const uint32_t threads = problem->field[FIELD_LARGE] ? KM_SORT_MOST_THREADS : SMALL_THREADS;
    *recipe = (km_recipe){.template_name = "experts/sort_alone.cuh",
                          .entry = "kmint_moe_sort",

                          .block = {.threads = {threads, 1, 1},
                                    .shared_bytes = KM_SORT_SHARED_BYTES,
                                    .dependent_launch = arch->dependent_launch}};
    return KMINT_OK;
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)capacity;
    km_sort_params *params = (km_sort_params *)call->params;
    params->threads = recipe->block.threads[0];
    call->grid[0] = (uint32_t)km_ceil_div(params->expert_count, KM_SORT_EXPERTS_PER_BLOCK);
    call->grid[1] = call->grid[2] = 1;
}

const km_op km_op_moe_sort = {.name = "moe_sort",
                              .fields = fields,
                              .complete = complete,
                              .expand = expand,
                              .entry_of = entry_of,
                              .describe = describe,
                              .choose = choose,
                              .pack = pack};
