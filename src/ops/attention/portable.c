/* The recipes and grids of the portable kernel. templates/attention/portable/layout.cuh explains the
 * constants. It takes any alignment, so its general tiles are no different, and its medium tiles are short
 * ones. */
#include "ops/attention/attention.h"

#include "attention/portable/row.h"
#include "base/util.h"

#include <string.h>

/* With no more shared memory than this, two blocks fit on an SM of Hopper or Blackwell. */
enum { HALF_AN_SM = 113 << 10 };

/* More blocks than fit at once even out the work, but each has to walk the list of requests. */
enum { MOST_BLOCKS_PER_SM = 16 };

typedef struct tiling {
    int rows, warp_rows, row_sharers, spilled_fragments, stage_keys, stages;
} tiling;

/* The size of `Shared` in attention/portable/layout.cuh, which asserts that the two agree. */
static int64_t shared_bytes(const int32_t *field, const tiling *tile) {
    const int64_t bytes = km_dtype_bytes((kmint_dtype)field[KM_ATTENTION_DTYPE]);
    const int64_t key_pitch =
        km_round_up(field[KM_ATTENTION_HEAD_SIZE], KM_KEY_GROUP) * bytes + KM_ATTENTION_ROW_PADDING;
    const int64_t value_pitch =
        km_round_up(field[KM_ATTENTION_VALUE_SIZE], (int64_t)KM_KEY_GROUP * tile->row_sharers) * bytes +
        KM_ATTENTION_ROW_PADDING;
    const int64_t score_bytes = tile->row_sharers > 1 ? tile->rows * (int64_t)sizeof(float[2]) : 0;
    const int64_t spilled_bytes =
        tile->spilled_fragments * (int64_t)sizeof(float[KM_KEY_GROUP]) * tile->row_sharers;
    return KM_ATTENTION_ITEM_BYTES +
           tile->rows * ((int64_t)sizeof(km_attention_row) + key_pitch + spilled_bytes) +
           tile->stage_keys * (tile->stages * (key_pitch + value_pitch) + score_bytes);
}

/* The best tiling that the registers allow. */
static tiling ideal_tiling(const int32_t *field, const km_arch *arch) {
    const int32_t kernel = field[KM_ATTENTION_KERNEL];
    if (kernel != KM_ATTENTION_TALL_TILES && kernel != KM_ATTENTION_GENERAL_TILES)
        return (tiling){KM_SHORT_TILE_ROWS, KM_SHORT_TILE_ROWS, .row_sharers = 4, .stage_keys = 64,
                        .stages = 3};
    const bool is_f32 = field[KM_ATTENTION_DTYPE] == KMINT_F32,
               is_roomy = arch->shared_bytes >= 2 * HALF_AN_SM;
    const int fragments = (int)km_ceil_div(field[KM_ATTENTION_VALUE_SIZE], KM_KEY_GROUP);
    /* FP32's products need more registers, so a warp has fewer columns unless all its folded sums can spill.
     */
    const int warp_fragments = is_f32 && (!is_roomy || fragments > 8) ? 4 : 8;
    tiling tile = {.warp_rows = arch->warp / 2, .row_sharers = 1, .stage_keys = KM_MASK_PHASES, .stages = 3};
    while (tile.row_sharers * warp_fragments < fragments)
        tile.row_sharers *= 2;
    if (tile.row_sharers == 1 && arch->vendor == KM_NVIDIA)
        tile.spilled_fragments = (int)km_max(fragments - (is_f32 ? 4 : 6), 0) * 2;
    if (!field[KM_ATTENTION_MASK_DTYPE] && (!is_f32 || tile.row_sharers > 1)) {
        tile.stage_keys *= 2;
        tile.stages = 2;
    }
    /* An SM has the registers for 256 such threads, which are two blocks if its shared memory allows. */
    tile.rows = 128 / arch->warp * tile.warp_rows / tile.row_sharers;
    if (!is_roomy || tile.row_sharers > 1 || shared_bytes(field, &tile) > HALF_AN_SM)
        tile.rows = 256 / arch->warp * tile.warp_rows / tile.row_sharers;
    return tile;
}

static void shrink(tiling *tile) {
    if (tile->stages > 2 || (tile->stages > 1 && tile->stage_keys <= KM_KEY_GROUP * tile->row_sharers))
        tile->stages--;
    else if (tile->stage_keys > KM_KEY_GROUP)
        tile->stage_keys /= 2;
    else if (tile->rows > tile->warp_rows)
        tile->rows /= 2;
    else /* a warp of 64 lanes can have fewer rows still */
        tile->rows = tile->warp_rows /= 2;
}

static tiling choose_tiling(const int32_t *field, const km_arch *arch) {
    tiling tile = ideal_tiling(field, arch);
    if (arch->vendor == KM_AMD) /* its copies pass through registers, so none can run ahead */
        tile.stages = 1;
    while (shared_bytes(field, &tile) > arch->shared_bytes)
        shrink(&tile);
    return tile;
}

void km_attention_choose_portable(const int32_t *field, const km_arch *arch, km_recipe *recipe) {
    const tiling tile = choose_tiling(field, arch);
    const int64_t bytes = shared_bytes(field, &tile);
    const int warps = tile.rows / tile.warp_rows * tile.row_sharers;
    *recipe = (km_recipe){.template_name = "attention/portable/math/mma_sync.cuh",
                          .entry = "attention_mma_sync",
                          .constants = {{"IN_DTYPE", field[KM_ATTENTION_DTYPE]},
                                        {"CACHE_DTYPE", km_attention_cache_dtype(field)},
                                        {"MASK_DTYPE", km_attention_mask_constant(field)},
                                        {"HEAD_SIZE", field[KM_ATTENTION_HEAD_SIZE]},
                                        {"VALUE_SIZE", field[KM_ATTENTION_VALUE_SIZE]},
                                        {"SOFTCAP", field[KM_ATTENTION_SOFTCAP]},
                                        {"TILE_ROWS", tile.rows},
                                        {"WARP_ROWS", tile.warp_rows},
                                        {"ROW_SHARERS", tile.row_sharers},
                                        {"SPILLED_FRAGMENTS", tile.spilled_fragments},
                                        {"STAGE_KEYS", tile.stage_keys},
                                        {"STAGES", tile.stages},
                                        {"ASYNC_COPY", arch->vendor == KM_NVIDIA},
                                        {"SHARED_BYTES", bytes}},
                          .block = {.threads = {(uint32_t)(warps * arch->warp), 1, 1},
                                    .shared_bytes = (uint32_t)bytes,
                                    .dependent_launch = arch->dependent_launch}};
    if (field[KM_ATTENTION_DTYPE] == KMINT_F32) {
        recipe->template_name = "attention/portable/math/fma.cuh";
        recipe->entry = "attention_fma";
    } else if (arch->matrix_unit == KM_MFMA) {
        recipe->template_name = "attention/portable/math/mfma.cuh";
        recipe->entry = "attention_mfma";
    }
    memcpy(recipe->state, &tile, sizeof tile);
}

void km_attention_pack_portable(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    const km_attention_params *p = (const km_attention_params *)call->params;
    tiling tile;
    memcpy(&tile, recipe->state, sizeof tile);
    const int64_t most_blocks = (int64_t)capacity.sms * MOST_BLOCKS_PER_SM;
    const int64_t row_tiles = km_ceil_div((int64_t)p->bounds.queries * p->group.value, tile.rows);
    const int64_t tiles =
        (p->starts.data ? row_tiles + p->batch - 1 : row_tiles * p->batch) * p->key_heads.value;
    const int64_t segments = p->split_queries ? km_ceil_div(p->bounds.keys, KM_SEGMENT_KEYS) : 1;
    call->grid[0] = (uint32_t)km_min(km_min(tiles, most_blocks) * segments, most_blocks);
    call->grid[1] = call->grid[2] = 1;
}
