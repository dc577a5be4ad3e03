/* Recipes and launches of the ops on whole rows. A kernel is compiled for a column count and dtypes. The row
 * count and k only decide how a row is dealt out and how much shared memory that takes. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/rows/select.h"

#include <string.h>

enum { KEY_BYTES = 8, SHORT_ROW = 256, MOST_THREADS = 1024 };

/* An SM whose threads all keep this many FP32 tiles has filled its shared memory. */
enum { KEPT_STEPS = 3 };

/* HIP counts a block's votes in shared memory of its own. */
enum { COMPILER_SHARED_BYTES = 256 };

enum { LARGEST_CLUSTER = 16 };

/* A recipe's state. Shared memory is laid out for the largest column count and k of the problem's buckets. */
typedef struct layout {
    unsigned tile_columns;
    km_select_geometry geometry;
    unsigned inbox_at, maxima_at, pool_at, columns_at, runs_at;
} layout;

_Static_assert(sizeof(layout) <= KM_RECIPE_STATE_BYTES, "a layout is a recipe's state");

/* How many tiles make a part, as a power of two. This decides the order of sums. */
static unsigned part_shift(int64_t tiles) {
    return (unsigned)__builtin_ctzll((uint64_t)km_ceil_pow2(km_ceil_div(tiles, KM_MOST_PARTS)));
}

static unsigned count_steps(int64_t tiles, int64_t warps) {
    const unsigned shift = part_shift(tiles);
    return (unsigned)km_ceil_div(tiles, warps << shift) << shift;
}

/* Sets the sizes at which top-k thins out its candidates. None falls as k rises. */
static void size_pool(km_select_params *params, int64_t k, int64_t threads) {
    params->groups = (unsigned)km_max(km_ceil_pow2(2 * k), km_max(threads / 16, 32));
    params->most_ranked = params->groups + (unsigned)km_min(threads / 2, 64);
    params->crowd = (unsigned)km_max(km_min(2 * k + 8, threads * 3 / 4), k);
    params->shelf_slack = (unsigned)threads / 8;
}

static int64_t count_tiles(const km_problem *problem, const km_arch *arch) {
    return km_ceil_div(problem->field[KM_SELECT_COLUMNS], (int64_t)arch->warp * KM_LANE_VALUES);
}

/* Returns the offset of `bytes` more of shared memory. */
static unsigned take(unsigned *used, int64_t bytes) {
    const unsigned offset = *used;
    *used += (unsigned)km_round_up(bytes, 16);
    return offset;
}

/* Lays out shared memory, and returns its size. */
static unsigned lay_out(const km_problem *problem, const km_arch *arch, layout *plan) {
    const int64_t k = problem->field[KM_SELECT_K];
    const int64_t tiles = count_tiles(problem, arch);
    km_select_geometry *geometry = &plan->geometry;
    const int64_t blocks = geometry->blocks;
    const int64_t threads = (int64_t)geometry->warps * arch->warp;
    const int64_t lane_bytes =
        KM_LANE_VALUES * (int64_t)km_dtype_bytes((kmint_dtype)problem->field[KM_SELECT_DTYPE]);
    unsigned used = KM_SELECT_HEADER_BYTES;
    take(&used, KEY_BYTES * km_min(tiles, KM_MOST_PARTS));
    if (problem->op == KM_OP_LOG_SOFTMAX) {
        /* The last step's tiles are still in registers. */
        geometry->kept_steps =
            (int)km_min(geometry->kept_steps, count_steps(tiles, blocks * geometry->warps) - 1);
        plan->runs_at = take(&used, geometry->kept_steps * threads * lane_bytes);
    } else if (k > 1) {
        km_select_params sizes;
        size_pool(&sizes, k, threads);
        plan->inbox_at = take(&used, blocks > 1 ? KEY_BYTES * blocks * k : 0);
        plan->maxima_at = take(&used, (int64_t)KEY_BYTES * sizes.groups);
        plan->pool_at = take(&used, KEY_BYTES * (sizes.most_ranked + threads * KM_LANE_RUN));
        plan->columns_at = take(&used, (sizes.shelf_slack + threads) * (int64_t)sizeof(uint32_t));
        plan->runs_at = take(&used, (sizes.shelf_slack + threads) * lane_bytes);
    } else if (problem->op != KM_OP_ROW_MEAN) {
        plan->inbox_at = take(&used, KEY_BYTES * blocks * geometry->warps);
    }
    return used;
}

static void name_kernel(const km_problem *problem, km_recipe *recipe) {
    const int32_t *field = problem->field;
    recipe->constants[0] = (kmint_constant){"IN_DTYPE", field[KM_SELECT_DTYPE]};
    /* Draft trees take the top-k of short rows of many lengths, which gain nothing from a kernel each. */
    const bool open =
        field[KM_SELECT_OPEN_SHAPE] || (problem->op == KM_OP_TOPK && field[KM_SELECT_COLUMNS] <= SHORT_ROW);
    recipe->constants[1] = (kmint_constant){"COLUMNS", open ? 0 : field[KM_SELECT_COLUMNS]};
    if (problem->op == KM_OP_LOG_SOFTMAX || problem->op == KM_OP_ROW_MEAN) {
        const bool mean = problem->op == KM_OP_ROW_MEAN;
        recipe->template_name = mean ? "rows/mean.cuh" : "rows/log_softmax.cuh";
        recipe->entry = mean ? "kmint_row_mean_kernel" : "kmint_log_softmax_kernel";
        recipe->constants[2] =
            (kmint_constant){"OUT_DTYPE", field[KM_SELECT_OUT_DTYPE] ? KMINT_F32 : field[KM_SELECT_DTYPE]};
    } else {
        const bool one = field[KM_SELECT_K] <= 1;
        recipe->template_name = one ? "rows/top1.cuh" : "rows/topk.cuh";
        recipe->entry = one ? "kmint_top1_kernel" : "kmint_topk_kernel";
        recipe->constants[2] = (kmint_constant){"SOFTMAX", problem->op == KM_OP_SOFTMAX_TOPK};
    }
}

void km_select_recipe(const km_problem *problem, const km_arch *arch, km_select_geometry geometry,
                      km_recipe *recipe) {
    layout plan = {.tile_columns = (unsigned)arch->warp * KM_LANE_VALUES, .geometry = geometry};
    name_kernel(problem, recipe);
    recipe->block = (km_block){.threads = {(uint32_t)(geometry.warps * arch->warp), 1, 1},
                               .shared_bytes = lay_out(problem, arch, &plan),
                               .cluster = (uint32_t)geometry.blocks,
                               .dependent_launch = arch->dependent_launch};
    memcpy(recipe->state, &plan, sizeof plan);
}

/* The blocks for each row: as many as give every block an SM of its own, and enough to read. */
static int64_t choose_blocks(const km_problem *problem, const km_arch *arch) {
    const int64_t rows = problem->field[KM_SELECT_ROWS];
    const int64_t k = problem->field[KM_SELECT_K];
    const int64_t tiles = count_tiles(problem, arch);
    if (!arch->clusters)
        return 1;
    /* SMs come in pairs, but GPCs are uneven, so larger clusters cannot count on all of them. */
    const int64_t room = km_max(km_ceil_pow2(arch->sms / 2 / rows + 1) / 2, 2 * rows <= arch->sms ? 2 : 1);
    /* Each block adds k keys to the last merge. */
    const int64_t least_tiles = k <= 16 ? 8 : k <= 64 ? 16 : 32;
    int64_t blocks = km_min(room, km_ceil_pow2(km_ceil_div(tiles, least_tiles)));
    if (problem->op == KM_OP_LOG_SOFTMAX && rows > 8) /* the whole row then stays on the chip */
        blocks = km_max(blocks, km_ceil_pow2(km_ceil_div(tiles, 32)));
    return km_min(blocks, LARGEST_CLUSTER);
}

static int64_t choose_warps(const km_problem *problem, const km_arch *arch, int64_t blocks) {
    const int64_t rows = problem->field[KM_SELECT_ROWS];
    const int64_t k = problem->field[KM_SELECT_K];
    /* An SM has registers for MOST_THREADS, which up to four blocks share. Large clusters leave half of them
     * free, so that two fit in one GPC, unless a large k keeps every thread busy. */
    const int64_t sharing =
        km_max(km_ceil_pow2(km_ceil_div(rows * blocks, arch->sms)), blocks > 2 && k <= 16 ? 2 : 1);
    const int64_t to_read = km_ceil_div(count_tiles(problem, arch), blocks);
    /* Top-k has its candidates to rank, however short the row. */
    const int64_t to_rank = k > 1 && rows < KM_SELECT_MANY_ROWS ? 8 * k : 2 * k;
    return km_min(km_max(to_read, km_ceil_div(to_rank, arch->warp)),
                  MOST_THREADS / km_min(sharing, 4) / arch->warp);
}

static km_select_geometry choose_geometry(const km_problem *problem, const km_arch *arch) {
    if (problem->op == KM_OP_ROW_MEAN && count_tiles(problem, arch) == 1)
        return (km_select_geometry){
            .blocks = 1, .warps = MOST_THREADS / 4 / arch->warp, .row_per_warp = true};
    const int64_t blocks = choose_blocks(problem, arch);
    /* A second early step pays only while the previous kernel leaves memory bandwidth unused. */
    const bool light = 2 * blocks * problem->field[KM_SELECT_ROWS] <= arch->sms;
    return (km_select_geometry){.blocks = (int)blocks,
                                .warps = (int)choose_warps(problem, arch, blocks),
                                .kept_steps = KEPT_STEPS,
                                .early_steps = light ? 2 : 1};
}

kmint_status km_select_choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    km_select_geometry geometry = choose_geometry(problem, arch);
    do {
        km_select_recipe(problem, arch, geometry, recipe);
        geometry.warps /= 2;
    } while (recipe->block.shared_bytes + COMPILER_SHARED_BYTES > (uint32_t)arch->shared_bytes);
    return KMINT_OK;
}

void km_select_pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    layout plan;
    memcpy(&plan, recipe->state, sizeof plan);
    km_select_params *params = (km_select_params *)call->params;
    const int64_t tiles = km_ceil_div(params->columns, plan.tile_columns);
    const km_select_geometry *geometry = &plan.geometry;
    /* Blocks share a row in powers of two. */
    const int64_t blocks = km_min(geometry->blocks, km_ceil_pow2(capacity.largest_cluster + 1) / 2);
    params->warps = (unsigned)geometry->warps;
    params->part_shift = part_shift(tiles);
    params->steps = count_steps(tiles, blocks * geometry->warps);
    params->early_steps = (unsigned)km_min(geometry->early_steps, params->steps);
    params->row_per_warp = geometry->row_per_warp;
    params->kept_steps = (unsigned)geometry->kept_steps;
    size_pool(params, params->k, recipe->block.threads[0]);
    params->inbox_at = plan.inbox_at;
    params->maxima_at = plan.maxima_at;
    params->pool_at = plan.pool_at;
    params->columns_at = plan.columns_at;
    params->runs_at = plan.runs_at;

    /* A cluster lies along x. Rows fill y, which ends at 65535, and then z. */
    const int64_t height = km_ceil_div(params->rows, geometry->row_per_warp ? geometry->warps : 1);
    call->grid[0] = (uint32_t)blocks;
    call->grid[2] = (uint32_t)km_ceil_div(height, UINT16_MAX);
    call->grid[1] = (uint32_t)km_ceil_div(height, call->grid[2]);
}
