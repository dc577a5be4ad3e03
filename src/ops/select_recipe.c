/* Recipes and launches of the ops on whole rows. A kernel is compiled for a column count and dtypes. The row
 * count and k only decide how a row is dealt out and how much shared memory that takes. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/select.h"

#include <string.h>

enum { KEY_BYTES = 8, SHORT_ROW = 256 };

/* A recipe's state: the params that are the same for every launch. */
typedef struct layout {
    unsigned tile_columns;
    unsigned blocks, waves;
    unsigned kept_steps, pool_slack;
    unsigned inbox_at, maxima_at, store_at;
    unsigned early, ahead, release, groups;
} layout;

_Static_assert(sizeof(layout) <= KM_RECIPE_STATE_BYTES, "a layout is a recipe's state");

/* How many tiles make a part, as a power of two. This decides the order of sums. */
static unsigned part_shift(int64_t tiles) {
    return (unsigned)__builtin_ctzll((uint64_t)km_ceil_pow2(km_ceil_div(tiles, KM_MOST_PARTS)));
}

static unsigned count_steps(int64_t tiles, int64_t waves) {
    const unsigned shift = part_shift(tiles);
    return (unsigned)km_ceil_div(tiles, waves << shift) << shift;
}

static unsigned count_groups(int64_t k) {
    return (unsigned)km_max(km_ceil_pow2(2 * k), 32);
}

static int64_t count_tiles(const km_problem *problem, const km_arch *arch) {
    return km_ceil_div(problem->field[KM_SELECT_COLUMNS], (int64_t)arch->wave * KM_LANE_VALUES);
}

/* Lays out shared memory, and returns its size. */
static unsigned lay_out(const km_problem *problem, const km_arch *arch, km_select_geometry geometry,
                        layout *plan) {
    const unsigned k = (unsigned)problem->field[KM_SELECT_K];
    const int64_t tiles = count_tiles(problem, arch);
    const unsigned step_values = plan->waves * plan->tile_columns;
    plan->inbox_at =
        KM_SELECT_HEADER_BYTES + KEY_BYTES * (unsigned)km_round_up(km_min(tiles, KM_MOST_PARTS), 2);
    if (problem->op == KM_OP_ROW_MEAN)
        return plan->inbox_at;
    if (problem->op == KM_OP_LOG_SOFTMAX) {
        const unsigned step_bytes = step_values * (unsigned)km_dtype_bytes(problem->field[KM_SELECT_DTYPE]);
        const unsigned steps = count_steps(tiles, (int64_t)plan->blocks * plan->waves);
        plan->store_at = plan->inbox_at;
        plan->kept_steps = (unsigned)km_min(steps - 1, (unsigned)geometry.kept_bytes / step_bytes);
        return plan->store_at + plan->kept_steps * step_bytes;
    }
    if (k <= 1)
        return plan->inbox_at + KEY_BYTES * plan->blocks * plan->waves;
    const unsigned groups = count_groups(k) * (unsigned)geometry.groups;
    plan->pool_slack = 2 * groups;
    plan->maxima_at = plan->inbox_at + (plan->blocks > 1 ? KEY_BYTES * plan->blocks * k : 0);
    plan->store_at = plan->maxima_at + KEY_BYTES * groups;
    return plan->store_at + KEY_BYTES * (plan->pool_slack + step_values);
}

static void name_kernel(const km_problem *problem, km_recipe *recipe) {
    const int32_t *field = problem->field;
    recipe->constants[0] = (kmint_constant){"IN_DTYPE", field[KM_SELECT_DTYPE]};
    /* Draft trees take the top-k of many different short rows, which gain nothing from kernels of their own.
     */
    const bool open =
        field[KM_SELECT_OPEN_SHAPE] || (problem->op == KM_OP_TOPK && field[KM_SELECT_COLUMNS] <= SHORT_ROW);
    recipe->constants[1] = (kmint_constant){"COLUMNS", open ? 0 : field[KM_SELECT_COLUMNS]};
    if (problem->op == KM_OP_LOG_SOFTMAX || problem->op == KM_OP_ROW_MEAN) {
        const bool mean = problem->op == KM_OP_ROW_MEAN;
        recipe->template_name = mean ? "select/mean.cuh" : "select/log_softmax.cuh";
        recipe->entry = mean ? "kmint_row_mean" : "kmint_log_softmax";
        recipe->constants[2] =
            (kmint_constant){"OUT_DTYPE", field[KM_SELECT_OUT_DTYPE] ? KMINT_F32 : field[KM_SELECT_DTYPE]};
    } else {
        const bool one = field[KM_SELECT_K] <= 1;
        recipe->template_name = one ? "select/top1.cuh" : "select/topk.cuh";
        recipe->entry = one ? "kmint_top1" : "kmint_topk";
        recipe->constants[2] = (kmint_constant){"SOFTMAX", problem->op == KM_OP_SOFTMAX_TOPK};
    }
}

void km_select_recipe(const km_problem *problem, const km_arch *arch, km_select_geometry geometry,
                      km_recipe *recipe) {
    layout plan = {.tile_columns = (unsigned)arch->wave * KM_LANE_VALUES,
                   .blocks = (unsigned)geometry.blocks,
                   .waves = (unsigned)geometry.waves,
                   .early = (unsigned)geometry.early,
                   .ahead = (unsigned)geometry.ahead,
                   .groups = (unsigned)geometry.groups,
                   .release = (unsigned)geometry.release};
    name_kernel(problem, recipe);
    recipe->block = (km_block){.threads = {plan.waves * (unsigned)arch->wave, 1, 1},
                               .shared_bytes = lay_out(problem, arch, geometry, &plan),
                               .cluster = plan.blocks,
                               .dependent_launch = arch->dependent_launch};
    memcpy(recipe->state, &plan, sizeof plan);
}

static km_select_geometry choose_geometry(const km_problem *problem, const km_arch *arch) {
    const int64_t rows = problem->field[KM_SELECT_ROWS];
    const int64_t k = problem->field[KM_SELECT_K];
    const int64_t tiles = count_tiles(problem, arch);
    const int most_waves = arch->vendor == KM_AMD ? 4 : 16;
    km_select_geometry geometry = {.blocks = 1, .kept_bytes = 32768, .early = 2, .groups = 1};
    while (arch->clusters && geometry.blocks < 16 && geometry.blocks * rows <= arch->sms &&
           geometry.blocks * 8 < tiles)
        geometry.blocks *= 2;
    geometry.waves =
        (int)km_min(km_max(km_ceil_div(tiles, geometry.blocks), km_ceil_div(k, arch->wave)), most_waves);
    return geometry;
}

kmint_status km_select_choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    km_select_recipe(problem, arch, choose_geometry(problem, arch), recipe);
    return KMINT_OK;
}

void km_select_pack(const km_recipe *recipe, int sms, km_call *call) {
    (void)sms;
    layout plan;
    memcpy(&plan, recipe->state, sizeof plan);
    km_select_params *params = (km_select_params *)call->params;
    const int64_t tiles = km_ceil_div(params->columns, plan.tile_columns);
    params->waves = plan.waves;
    params->part_shift = part_shift(tiles);
    params->steps = count_steps(tiles, (int64_t)plan.blocks * plan.waves);
    params->early = plan.early;
    params->ahead = plan.ahead;
    params->release = plan.release;
    params->kept_steps = plan.kept_steps;
    params->groups = count_groups(params->k) * plan.groups;
    params->crowd = (unsigned)km_max(km_min(2 * params->k + 8, recipe->block.threads[0] * 3 / 4), params->k);
    params->pool_slack = 2 * params->groups;
    params->inbox_at = plan.inbox_at;
    params->maxima_at = plan.maxima_at;
    params->store_at = plan.store_at;

    /* A cluster lies along x. Rows fill y, which ends at 65535, and then z. */
    call->grid[0] = plan.blocks;
    call->grid[2] = (uint32_t)km_ceil_div(params->rows, UINT16_MAX);
    call->grid[1] = (uint32_t)km_ceil_div(params->rows, call->grid[2]);
    call->tile_map_count = 0;
}
