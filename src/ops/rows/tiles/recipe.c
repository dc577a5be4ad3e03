/* Recipes and launches of the ops on whole rows. A kernel is compiled for a column count and dtypes. The row
 * count and k only decide how a row is dealt out and how much shared memory that takes. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/rows/tiles/tiles.h"
#include "rows/tiles/kernels/sample/params.h"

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
    km_tiles_geometry geometry;
    unsigned gathered_at, maxima_at, candidates_at, staged_columns_at, fragments_at, radix_at;
    /* For the sampler alone, and otherwise zero: */
    unsigned single_pass_k, settings_at, raw_slots_at;
} layout;

_Static_assert(2 * KM_SELECT_MOST_K <= KM_RADIX_LIST_KEYS, "the list is both buffers of the merge sort");
_Static_assert(sizeof(layout) <= KM_RECIPE_STATE_BYTES, "a layout is a recipe's state");

/* How many tiles make a part, as a power of two. This decides the order of sums. */
static unsigned part_shift(int64_t tiles) {
    return (unsigned)__builtin_ctzll((uint64_t)km_ceil_pow2(km_ceil_div(tiles, KM_MOST_PARTS)));
}

static unsigned count_steps(int64_t tiles, int64_t warps) {
    const unsigned shift = part_shift(tiles);
    return (unsigned)km_ceil_div(tiles, warps << shift) << shift;
}

static unsigned staging_slack(int64_t threads) {
    return (unsigned)threads / 8;
}

static bool is_softmax(const km_problem *problem) {
    return problem->op == KM_OP_SOFTMAX || problem->op == KM_OP_LOG_SOFTMAX;
}

/* The k that the geometry is chosen for. Only the device knows the sampler's, which is usually about 50. */
static int64_t expected_k(const km_problem *problem) {
    return problem->op == KM_OP_SAMPLE ? km_min(64, problem->field[KM_TILES_COLUMNS])
                                       : problem->field[KM_TILES_K];
}

static int64_t count_tiles(const km_problem *problem, const km_arch *arch) {
    return km_ceil_div(problem->field[KM_TILES_COLUMNS], (int64_t)arch->warp * KM_LANE_VALUES);
}

/* Returns the offset of `bytes` more of shared memory. */
static unsigned take(unsigned *used, int64_t bytes) {
    const unsigned offset = *used;
    *used += (unsigned)km_round_up(bytes, 16);
    return offset;
}

static int64_t fragment_bytes(const km_problem *problem) {
    return KM_LANE_VALUES * (int64_t)km_dtype_bytes((kmint_dtype)problem->field[KM_TILES_DTYPE]);
}

static void lay_out_running_topk(const km_problem *problem, int64_t k, int64_t threads, layout *plan,
                                 unsigned *used) {
    const int64_t blocks = plan->geometry.blocks;
    const km_topk_limits limits = km_topk_limits_for((unsigned)k, (unsigned)threads);
    const int64_t staged = staging_slack(threads) + threads;
    plan->gathered_at = take(used, blocks > 1 ? KEY_BYTES * blocks * k : 0);
    plan->maxima_at = take(used, (int64_t)KEY_BYTES * limits.groups);
    plan->candidates_at = take(used, KEY_BYTES * (limits.most_ranked + threads * KM_LANE_VECTOR));
    plan->staged_columns_at = take(used, staged * (int64_t)sizeof(uint32_t));
    plan->fragments_at = take(used, staged * fragment_bytes(problem));
}

/* Lays out shared memory, and returns its size. */
static unsigned lay_out(const km_problem *problem, const km_arch *arch, layout *plan) {
    const int64_t k = problem->field[KM_TILES_K];
    const int64_t tiles = count_tiles(problem, arch);
    km_tiles_geometry *geometry = &plan->geometry;
    const int64_t warps = (int64_t)geometry->blocks * geometry->warps;
    const int64_t threads = (int64_t)geometry->warps * arch->warp;
    const int64_t slot_bytes = KEY_BYTES * km_min(tiles, KM_MOST_PARTS);
    unsigned used = KM_TILES_HEADER_BYTES;
    take(&used, slot_bytes);
    if (is_softmax(problem)) {
        /* The last step's tiles are still in registers. */
        geometry->kept_steps = (int)km_min(geometry->kept_steps, count_steps(tiles, warps) - 1);
        plan->fragments_at = take(&used, geometry->kept_steps * threads * fragment_bytes(problem));
    } else if (problem->op == KM_OP_SAMPLE) {
        plan->single_pass_k = (unsigned)km_min(KM_SELECT_SINGLE_PASS_K, threads);
        plan->settings_at = take(&used, KM_SAMPLE_SETTINGS_BYTES);
        plan->raw_slots_at = take(&used, slot_bytes);
        /* A row takes either a running top-k or radix selects, which start once the raw slots have been read.
         */
        plan->radix_at = plan->raw_slots_at;
        lay_out_running_topk(problem, plan->single_pass_k, threads, plan, &used);
        used = (unsigned)km_max(used, plan->radix_at + KM_RADIX_SHARED_BYTES);
    } else if (k > KM_SELECT_SINGLE_PASS_K) {
        plan->radix_at = take(&used, KM_RADIX_SHARED_BYTES);
    } else if (k > 1) {
        lay_out_running_topk(problem, k, threads, plan, &used);
    } else if (problem->op != KM_OP_ROW_MEAN) {
        plan->gathered_at = take(&used, KEY_BYTES * warps);
    }
    return used;
}

static void name_kernel(const km_problem *problem, km_recipe *recipe) {
    const int32_t *field = problem->field;
    const bool radix = field[KM_TILES_K] > KM_SELECT_SINGLE_PASS_K;
    /* Draft trees take the top-k of short rows of many lengths, and sparse attention a large one of rows that
     * grow with the context. Neither gains from a kernel for each length. */
    const bool open = field[KM_TILES_OPEN_SHAPE] || radix ||
                      (problem->op == KM_OP_TOPK && field[KM_TILES_COLUMNS] <= SHORT_ROW);
    recipe->constants[0] = (kmint_constant){"IN_DTYPE", field[KM_TILES_DTYPE]};
    recipe->constants[1] = (kmint_constant){"COLUMNS", open ? 0 : field[KM_TILES_COLUMNS]};
    if (problem->op == KM_OP_SAMPLE) {
        recipe->template_name = "rows/tiles/kernels/sample/kernel.cuh";
        recipe->entry = "kmint_sample_kernel";
    } else if (is_softmax(problem) || problem->op == KM_OP_ROW_MEAN) {
        const bool mean = problem->op == KM_OP_ROW_MEAN;
        recipe->template_name = mean ? "rows/tiles/kernels/mean.cuh" : "rows/tiles/kernels/softmax.cuh";
        recipe->entry = mean ? "kmint_row_mean_kernel" : "kmint_softmax_kernel";
        recipe->constants[2] =
            (kmint_constant){"OUT_DTYPE", field[KM_TILES_OUT_DTYPE] ? KMINT_F32 : field[KM_TILES_DTYPE]};
    } else {
        const bool one = field[KM_TILES_K] <= 1;
        recipe->template_name = one     ? "rows/tiles/kernels/top1.cuh"
                                : radix ? "rows/tiles/kernels/topk_radix.cuh"
                                        : "rows/tiles/kernels/topk.cuh";
        recipe->entry = one ? "kmint_top1_kernel" : radix ? "kmint_topk_radix_kernel" : "kmint_topk_kernel";
        recipe->constants[2] = (kmint_constant){"SOFTMAX", problem->op == KM_OP_SOFTMAX_TOPK};
    }
}

void km_select_recipe(const km_problem *problem, const km_arch *arch, km_tiles_geometry geometry,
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
    const int64_t rows = problem->field[KM_TILES_ROWS];
    const int64_t k = expected_k(problem);
    const int64_t tiles = count_tiles(problem, arch);
    if (!arch->clusters)
        return 1;
    /* SMs come in pairs, but GPCs are uneven, so larger clusters cannot count on all of them. */
    const int64_t room = km_max(km_ceil_pow2(arch->sms / 2 / rows + 1) / 2, 2 * rows <= arch->sms ? 2 : 1);
    /* Each block adds k keys to the last merge. */
    const int64_t least_tiles = k <= 16 ? 8 : k <= 64 ? 16 : 32;
    int64_t blocks = km_min(room, km_ceil_pow2(km_ceil_div(tiles, least_tiles)));
    if (is_softmax(problem) && rows > 8) /* the whole row then stays on the chip */
        blocks = km_max(blocks, km_ceil_pow2(km_ceil_div(tiles, 32)));
    return km_min(blocks, LARGEST_CLUSTER);
}

static int64_t choose_warps(const km_problem *problem, const km_arch *arch, int64_t blocks) {
    const int64_t rows = problem->field[KM_TILES_ROWS];
    const int64_t k = expected_k(problem);
    /* An SM has registers for MOST_THREADS, which up to four blocks share. Large clusters leave half of them
     * free, so that two fit in one GPC, unless a large k keeps every thread busy. */
    const int64_t sharing =
        km_max(km_ceil_pow2(km_ceil_div(rows * blocks, arch->sms)), blocks > 2 && k <= 16 ? 2 : 1);
    /* The sampler's threads have more registers, and each of its blocks needs much shared memory. */
    const int64_t threads = problem->op == KM_OP_SAMPLE ? KM_SAMPLE_THREADS / km_min(sharing, 2)
                                                        : MOST_THREADS / km_min(sharing, 4);
    const int64_t to_read = km_ceil_div(count_tiles(problem, arch), blocks);
    /* Top-k has its candidates to rank, however short the row. */
    const int64_t to_rank = k > 1 && rows < KM_TILES_MANY_ROWS ? 8 * k : 2 * k;
    return km_min(km_max(to_read, km_ceil_div(to_rank, arch->warp)), threads / arch->warp);
}

static km_tiles_geometry choose_geometry(const km_problem *problem, const km_arch *arch) {
    if (problem->op == KM_OP_ROW_MEAN && count_tiles(problem, arch) == 1)
        return (km_tiles_geometry){.blocks = 1, .warps = MOST_THREADS / 4 / arch->warp, .row_per_warp = true};
    const int64_t blocks = choose_blocks(problem, arch);
    /* A second early step pays only while the previous kernel leaves memory bandwidth unused. */
    const bool light = 2 * blocks * problem->field[KM_TILES_ROWS] <= arch->sms;
    return (km_tiles_geometry){.blocks = (int)blocks,
                               .warps = (int)choose_warps(problem, arch, blocks),
                               .kept_steps = KEPT_STEPS,
                               .early_steps = light ? 2 : 1};
}

kmint_status km_select_choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    km_tiles_geometry geometry = choose_geometry(problem, arch);
    do {
        km_select_recipe(problem, arch, geometry, recipe);
        geometry.warps /= 2;
    } while (recipe->block.shared_bytes + COMPILER_SHARED_BYTES > (uint32_t)arch->shared_bytes);
    return KMINT_OK;
}

void km_tiles_pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    layout plan;
    memcpy(&plan, recipe->state, sizeof plan);
    km_tiles_params *params = (km_tiles_params *)call->params;
    const int64_t tiles = km_ceil_div(params->columns, plan.tile_columns);
    const km_tiles_geometry *geometry = &plan.geometry;
    /* Blocks share a row in powers of two. */
    const int64_t blocks =
        km_max(km_min(geometry->blocks, km_ceil_pow2(capacity.largest_cluster + 1) / 2), 1);
    params->warps = (unsigned)geometry->warps;
    params->part_shift = part_shift(tiles);
    params->steps = count_steps(tiles, blocks * geometry->warps);
    params->early_steps = (unsigned)km_min(geometry->early_steps, params->steps);
    params->row_per_warp = geometry->row_per_warp;
    params->kept_steps = (unsigned)geometry->kept_steps;
    params->top =
        km_topk_limits_for(plan.single_pass_k ? plan.single_pass_k : params->top.k, recipe->block.threads[0]);
    params->staging_slack = staging_slack(recipe->block.threads[0]);
    params->gathered_at = plan.gathered_at;
    params->maxima_at = plan.maxima_at;
    params->candidates_at = plan.candidates_at;
    params->staged_columns_at = plan.staged_columns_at;
    params->fragments_at = plan.fragments_at;
    params->radix_at = plan.radix_at;
    if (plan.single_pass_k) {
        km_sample_params *sampler = (km_sample_params *)call->params;
        sampler->settings_at = plan.settings_at;
        sampler->raw_slots_at = plan.raw_slots_at;
    }

    /* A cluster lies along x. Rows fill y, which ends at 65535, and then z. */
    const int64_t height = km_ceil_div(params->rows, geometry->row_per_warp ? geometry->warps : 1);
    call->grid[0] = (uint32_t)blocks;
    call->grid[2] = (uint32_t)km_ceil_div(height, UINT16_MAX);
    call->grid[1] = (uint32_t)km_ceil_div(height, call->grid[2]);
}
