/* How many blocks and warps share each row of an op on tiles, and their shared memory. */
#include "base/util.h"
#include "ops/rows/tiles/tiles.h"

#include <string.h>

enum { MOST_THREADS = 1024, LARGEST_CLUSTER = 16 };

/* HIP counts a block's votes in shared memory of its own. */
enum { COMPILER_SHARED_BYTES = 256 };

_Static_assert(sizeof(km_tiles_layout) <= KM_RECIPE_STATE_BYTES, "a layout is a recipe's state");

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

int64_t km_tiles_count(const km_problem *problem, const km_arch *arch) {
    return km_ceil_div(problem->field[KM_TILES_COLUMNS], (int64_t)arch->warp * KM_LANE_VALUES);
}

unsigned km_tiles_reserve(km_tiles_layout *layout, int64_t bytes) {
    const unsigned offset = layout->shared_bytes;
    layout->shared_bytes += (unsigned)km_round_up(bytes, 16);
    return offset;
}

void km_tiles_reserve_running_topk(km_tiles_layout *layout, int64_t k) {
    const km_topk_limits limits = km_topk_limits_for((unsigned)k, (unsigned)layout->threads);
    const int64_t staged = staging_slack(layout->threads) + layout->threads;
    km_tiles_offsets *at = &layout->offsets;
    at->gathered = km_tiles_reserve(layout, layout->blocks > 1 ? KM_KEY_BYTES * layout->blocks * k : 0);
    at->maxima = km_tiles_reserve(layout, (int64_t)KM_KEY_BYTES * limits.groups);
    at->candidates =
        km_tiles_reserve(layout, KM_KEY_BYTES * (limits.most_ranked + layout->threads * KM_LANE_VECTOR));
    at->staged_columns = km_tiles_reserve(layout, staged * (int64_t)sizeof(uint32_t));
    at->fragments = km_tiles_reserve(layout, staged * layout->fragment_bytes);
}

/* The blocks for each row: as many as give every block an SM of its own, and enough to read. */
static int64_t choose_blocks(const km_tiles_kernel *kernel, int64_t rows, int64_t tiles,
                             const km_arch *arch) {
    if (!arch->clusters)
        return 1;
    /* SMs come in pairs, but GPCs are uneven, so larger clusters cannot count on all of them. */
    const int64_t room = km_max(km_ceil_pow2(arch->sms / 2 / rows + 1) / 2, 2 * rows <= arch->sms ? 2 : 1);
    /* Each block adds k keys to the last merge. */
    const int64_t least_tiles = kernel->k <= 16 ? 8 : kernel->k <= 64 ? 16 : 32;
    const int64_t blocks = km_min(room, km_ceil_pow2(km_ceil_div(tiles, least_tiles)));
    return km_min(km_max(blocks, kernel->least_blocks), LARGEST_CLUSTER);
}

static int64_t choose_warps(const km_tiles_kernel *kernel, int64_t rows, int64_t tiles, int64_t blocks,
                            const km_arch *arch) {
    /* The blocks on an SM share its registers. Large clusters leave half of those free, so that two fit in
     * one GPC, unless a large k keeps every thread busy. */
    const int64_t sharing =
        km_max(km_ceil_pow2(km_ceil_div(rows * blocks, arch->sms)), blocks > 2 && kernel->k <= 16 ? 2 : 1);
    const int64_t threads = (kernel->sm_threads ? kernel->sm_threads : MOST_THREADS) /
                            km_min(sharing, kernel->sm_blocks ? kernel->sm_blocks : 4);
    /* Top-k has its candidates to rank, however short the row. */
    const int64_t to_rank = kernel->k > 1 && rows < KM_TILES_MANY_ROWS ? 8 * kernel->k : 2 * kernel->k;
    return km_min(km_max(km_ceil_div(tiles, blocks), km_ceil_div(to_rank, arch->warp)), threads / arch->warp);
}

kmint_status km_tiles_choose(const km_tiles_kernel *kernel, const km_problem *problem, const km_arch *arch,
                             km_recipe *recipe) {
    const int32_t *field = problem->field;
    const int64_t rows = field[KM_TILES_ROWS], tiles = km_tiles_count(problem, arch);
    const int64_t blocks =
        field[KM_TILES_BLOCKS] ? field[KM_TILES_BLOCKS] : choose_blocks(kernel, rows, tiles, arch);
    int64_t warps =
        field[KM_TILES_WARPS] ? field[KM_TILES_WARPS] : choose_warps(kernel, rows, tiles, blocks, arch);
    km_tiles_layout layout;
    do {
        layout = (km_tiles_layout){
            .tiles = tiles,
            .tile_columns = (int64_t)arch->warp * KM_LANE_VALUES,
            .blocks = blocks,
            .warps = warps,
            .threads = warps * arch->warp,
            .steps = count_steps(tiles, blocks * warps),
            /* A second early step pays only while the previous kernel leaves memory bandwidth unused. */
            .early_steps = 2 * blocks * rows <= arch->sms ? 2 : 1,
            .fragment_bytes = KM_LANE_VALUES * (int64_t)km_dtype_bytes((kmint_dtype)field[KM_TILES_DTYPE]),
            .shared_bytes = KM_TILES_HEADER_BYTES};
        km_tiles_reserve(&layout, KM_KEY_BYTES * km_min(tiles, KM_MOST_PARTS));
        kernel->lay_out(problem, &layout);
        warps /= 2;
    } while (layout.shared_bytes + COMPILER_SHARED_BYTES > (uint32_t)arch->shared_bytes);

    *recipe = (km_recipe){.template_name = kernel->template_name,
                          .entry = kernel->entry,
                          .constants = {{"IN_DTYPE", field[KM_TILES_DTYPE]},
                                        {"COLUMNS", kernel->any_columns ? 0 : field[KM_TILES_COLUMNS]},
                                        kernel->constant},
                          .block = {.threads = {(uint32_t)layout.threads, 1, 1},
                                    .shared_bytes = layout.shared_bytes,
                                    .cluster = (uint32_t)blocks,
                                    .dependent_launch = arch->dependent_launch}};
    memcpy(recipe->state, &layout, sizeof layout);
    return KMINT_OK;
}

void km_tiles_pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    km_tiles_layout layout;
    memcpy(&layout, recipe->state, sizeof layout);
    km_tiles_params *params = (km_tiles_params *)call->params;
    const int64_t tiles = km_ceil_div(params->columns, layout.tile_columns);
    /* Blocks share a row in powers of two. */
    const int64_t blocks = km_max(km_min(layout.blocks, km_ceil_pow2(capacity.largest_cluster + 1) / 2), 1);
    params->warps = (unsigned)layout.warps;
    params->part_shift = part_shift(tiles);
    params->steps = count_steps(tiles, blocks * layout.warps);
    params->early_steps = (unsigned)km_min(layout.early_steps, params->steps);
    params->saved_steps = (unsigned)layout.saved_steps;
    params->top = km_topk_limits_for(params->top.k, (unsigned)layout.threads);
    params->staging_slack = staging_slack(layout.threads);
    params->offsets = layout.offsets;

    /* A cluster lies along x. Rows fill y, which ends at 65535, and then z. */
    call->grid[0] = (uint32_t)blocks;
    call->grid[2] = (uint32_t)km_ceil_div(params->rows, UINT16_MAX);
    call->grid[1] = (uint32_t)km_ceil_div(params->rows, call->grid[2]);
}
