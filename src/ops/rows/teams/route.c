/* The router of a mixture of experts. */
#include "ops/rows/teams/route.h"

#include "base/error.h"
#include "base/util.h"
#include "ops/rows/shared/entry.h"
#include "ops/rows/teams/team.h"

#include <inttypes.h>
#include <math.h>

static const km_field fields[] = {
    [KM_ROUTE_EXPERTS] = {"experts", KM_FIELD_SIZE, .largest = KM_ROUTE_MOST_EXPERTS},
    [KM_ROUTE_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [KM_ROUTE_GROUPS] = {"groups", KM_FIELD_SIZE, .largest = KM_ROUTE_MOST_GROUPS},
    {0},
};

static const km_operand operands[] = {
    KM_OPERAND(kmint_route_args, logits, 2, 2, KM_READ | KM_FOLDS, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_route_args, bias, 1, 1, KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_route_args, weights, 2, 2, KM_WRITTEN | KM_FOLDS, .dtypes = KM_DTYPE_SET(KMINT_F32)),
    KM_OPERAND(kmint_route_args, experts, 2, 2, KM_WRITTEN | KM_FOLDS, .dtypes = KM_DTYPE_SET(KMINT_I32)),
    {0},
};

static const km_scalar scalars[] = {
    KM_INTEGER(kmint_route_args, scoring),     KM_INTEGER(kmint_route_args, groups),
    KM_INTEGER(kmint_route_args, top_groups),  KM_FLAG(kmint_route_args, renormalize),
    KM_FLOAT(kmint_route_args, scale),         KM_INTEGER(kmint_route_args, shared_experts),
    KM_FLOAT(kmint_route_args, shared_weight), {0},
};

static kmint_status complete(km_problem *entry) {
    int32_t *field = entry->field;
    const int32_t groups = field[KM_ROUTE_GROUPS];
    if (!field[KM_ROUTE_EXPERTS])
        return km_fail(KMINT_ERROR_INVALID, "route: experts is missing; it must be from 1 to %d",
                       KM_ROUTE_MOST_EXPERTS);
    if (groups < 0 || groups > KM_ROUTE_MOST_GROUPS || (groups && field[KM_ROUTE_EXPERTS] % groups))
        return km_fail(KMINT_ERROR_INVALID,
                       "route: groups is %d; it must be from 1 to %d, and divide the %d experts", groups,
                       KM_ROUTE_MOST_GROUPS, field[KM_ROUTE_EXPERTS]);
    if (groups == 1)
        field[KM_ROUTE_GROUPS] = 0;
    return km_rows_complete_dtypes("route", &field[KM_ROUTE_DTYPE], &(int32_t){0});
}

/* `groups` has been checked, and is at least 1. */
static kmint_status check_choice(const kmint_route_args *args, int32_t groups, int32_t top_groups) {
    if (top_groups < 1 || top_groups > groups)
        return km_fail(KMINT_ERROR_INVALID,
                       "route: top_groups is %d; it must be from 1 to groups, which is %d", top_groups,
                       groups);
    if (args->shared_experts < 0 || args->shared_experts >= KM_ROUTE_MOST_K)
        return km_fail(KMINT_ERROR_INVALID, "route: shared_experts is %d; it must be from 0 to %d",
                       args->shared_experts, KM_ROUTE_MOST_K - 1);
    const int64_t k = args->experts.shape[1] - args->shared_experts,
                  eligible = args->logits.shape[1] / groups * top_groups;
    const int most = KM_ROUTE_MOST_K - args->shared_experts;
    if (k < 1 || k > km_min(eligible, most))
        return km_fail(KMINT_ERROR_INVALID,
                       "route: k is %" PRId64 "; it must be from 1 to %d, and at most the %" PRId64
                       " experts to choose from",
                       k, most, eligible);
    if ((unsigned)args->scoring > KMINT_SCORING_SIGMOID)
        return km_fail(KMINT_ERROR_INVALID, "route: scoring is %d; it must be a kmint_scoring",
                       (int)args->scoring);
    if (!isfinite(args->scale) || !isfinite(args->shared_weight))
        return km_fail(KMINT_ERROR_INVALID, "route: scale is %g and shared_weight is %g; both must be finite",
                       (double)args->scale, (double)args->shared_weight);
    return KMINT_OK;
}

static kmint_status describe(const void *arguments, km_call *call) {
    const kmint_route_args *args = arguments;
    KM_TRY(km_check_operands("route", operands, args));
    if (args->logits.shape[1] < 1 || args->logits.shape[1] > KM_ROUTE_MOST_EXPERTS)
        return km_fail(KMINT_ERROR_INVALID, "route: logits is %s; it must have from 1 to %d experts",
                       km_shape_text(&args->logits).text, KM_ROUTE_MOST_EXPERTS);
    call->problem = (km_problem){KM_OP_ROUTE,
                                 {[KM_ROUTE_EXPERTS] = (int32_t)args->logits.shape[1],
                                  [KM_ROUTE_DTYPE] = args->logits.dtype,
                                  [KM_ROUTE_GROUPS] = args->groups}};
    KM_TRY(complete(&call->problem));
    const int32_t groups = args->groups ? args->groups : 1;
    const int32_t top_groups = groups == 1 && !args->top_groups ? 1 : args->top_groups;
    KM_TRY(check_choice(args, groups, top_groups));

    km_route_params *params = (km_route_params *)call->params;
    *params = (km_route_params){
        .team = km_team_start(&args->logits, args->logits.shape[1]),
        .bias_dtype = args->bias.dtype,
        .k = (unsigned)(args->experts.shape[1] - args->shared_experts),
        .top_groups = (unsigned)top_groups,
        .sigmoid = args->scoring == KMINT_SCORING_SIGMOID,
        .renormalize = args->renormalize != 0,
        .scale = args->scale == 0 ? 1 : args->scale,
        .shared_experts = (unsigned)args->shared_experts,
        .shared_weight = args->shared_weight == 0 ? 1 : args->shared_weight,
    };
    const int64_t chosen = args->experts.shape[1];
    KM_TRY(km_team_add("route", &params->team, &args->logits, "experts", &args->experts, chosen,
                       &params->experts));
    KM_TRY(km_team_add("route", &params->team, &args->logits, "weights", &args->weights, chosen,
                       &params->team.out));
    call->empty = args->logits.shape[0] == 0;
    return km_team_add_vector("route", &params->team, &args->logits, "bias", &args->bias, &params->bias);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const int32_t *field = problem->field;
    *recipe = (km_recipe){.template_name = "rows/teams/kernels/route.cuh",
                          .entry = "kmint_route_kernel",
                          .constants = {KM_TEAM_CONSTANTS(field[KM_ROUTE_DTYPE], KM_TEAM_PER_ROW, 4, 1),
                                        {"EXPERTS", field[KM_ROUTE_EXPERTS]},
                                        {"GROUPS", km_max(field[KM_ROUTE_GROUPS], 1)}},
                          .block = {.threads = {(uint32_t)(KM_ROUTE_WARPS * arch->warp), 1, 1},
                                    .dependent_launch = arch->dependent_launch}};
    return KMINT_OK;
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)capacity;
    km_team_params *team = (km_team_params *)call->params;
    team->teams = KM_ROUTE_WARPS;
    team->team_size = recipe->block.threads[0] / KM_ROUTE_WARPS;
    team->team_shift = (unsigned)__builtin_ctz(team->team_size);
    call->grid[0] = (uint32_t)km_ceil_div(team->rows, KM_ROUTE_WARPS);
    call->grid[1] = call->grid[2] = 1;
}

const km_op km_op_route = {.name = "route",
                           .fields = fields,
                           .operands = operands,
                           .scalars = scalars,
                           .complete = complete,
                           .expand = km_expand_as_is,
                           .entry_of = km_entry_as_is,
                           .describe = describe,
                           .choose = choose,
                           .pack = pack};
