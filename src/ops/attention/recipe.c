/* The recipes and grids of attention's kernels. templates/attention/ explains the constants. */
#include "ops/attention/attention.h"

#include "attention/portable/params.h"
#include "base/util.h"

#include <string.h>

enum { MASK_THREADS = 256 };

/* With no more shared memory than this, two blocks fit on an SM of Hopper or Blackwell. */
enum { HALF_AN_SM = 113 << 10 };

typedef struct tiling {
    int rows, keys, stages, warps;
    bool shared_rows;
} tiling;

static int row_sharers(const tiling *tile) {
    return tile->shared_rows ? tile->warps : 1;
}

/* The size of `Shared` in attention/portable/layout.cuh, which asserts that the two agree. */
static int64_t shared_bytes(const int32_t *field, const tiling *tile) {
    const int64_t bytes = km_dtype_bytes((kmint_dtype)field[KM_ATTENTION_DTYPE]);
    const int64_t key_pitch =
        km_round_up(field[KM_ATTENTION_HEAD_SIZE], KM_KEY_GROUP) * bytes + KM_ATTENTION_ROW_PADDING;
    const int64_t value_pitch =
        km_round_up(field[KM_ATTENTION_VALUE_SIZE], (int64_t)KM_KEY_GROUP * row_sharers(tile)) * bytes +
        KM_ATTENTION_ROW_PADDING;
    const int64_t logit_bytes = tile->shared_rows ? tile->rows * (int64_t)sizeof(float[2]) : 0;
    return tile->rows * ((int64_t)sizeof(km_attention_row) + key_pitch) +
           tile->keys * (tile->stages * (key_pitch + value_pitch) + logit_bytes);
}

/* The best tiling that the registers allow. */
static tiling ideal_tiling(const int32_t *field, const km_arch *arch) {
    const bool is_f32 = field[KM_ATTENTION_DTYPE] == KMINT_F32;
    const bool is_wide = field[KM_ATTENTION_VALUE_SIZE] > 128;
    if (field[KM_ATTENTION_KERNEL] == KM_ATTENTION_SHORT_TILES || (is_f32 && is_wide))
        return (tiling){.rows = KM_SHORT_TILE_ROWS,
                        .keys = is_f32 ? 64 : 128,
                        .stages = 3,
                        .warps = 4,
                        .shared_rows = true};
    if (is_f32 || is_wide)
        return (tiling){.rows = 64, .keys = 32, .stages = 2, .warps = 4};
    /* An SM that holds only one block needs all its warps from that one. */
    return (tiling){
        .rows = 128, .keys = 32, .stages = 3, .warps = arch->shared_bytes < 2 * HALF_AN_SM ? 8 : 4};
}

static void shrink(tiling *tile) {
    if (tile->keys > KM_KEY_GROUP * row_sharers(tile)) {
        tile->keys /= 2;
    } else if (tile->stages > 1) {
        tile->stages--;
    } else {
        tile->warps /= 2;
        tile->rows /= tile->shared_rows ? 1 : 2;
    }
}

static tiling choose_tiling(const int32_t *field, const km_arch *arch) {
    tiling tile = ideal_tiling(field, arch);
    if (arch->vendor == KM_AMD) /* its copies pass through registers, so none can run ahead */
        tile.stages = 1;
    const int64_t room = tile.shared_rows ? arch->shared_bytes : km_min(arch->shared_bytes, HALF_AN_SM);
    while (shared_bytes(field, &tile) > room)
        shrink(&tile);
    return tile;
}

static int64_t mask_constant(const int32_t *field) {
    return field[KM_ATTENTION_MASK_DTYPE] == KMINT_BOOL ? KM_MASK_BOOL : field[KM_ATTENTION_MASK_DTYPE];
}

static void choose_tiles(const int32_t *field, const km_arch *arch, km_recipe *recipe) {
    const tiling tile = choose_tiling(field, arch);
    const int64_t bytes = shared_bytes(field, &tile);
    const int teams = tile.shared_rows ? 3 : 1;
    *recipe = (km_recipe){.template_name = "attention/portable/math/mma_sync.cuh",
                          .entry = "attention_mma_sync",
                          .constants = {{"IN_DTYPE", field[KM_ATTENTION_DTYPE]},
                                        {"MASK_DTYPE", mask_constant(field)},
                                        {"HEAD_SIZE", field[KM_ATTENTION_HEAD_SIZE]},
                                        {"VALUE_SIZE", field[KM_ATTENTION_VALUE_SIZE]},
                                        {"TILE_ROWS", tile.rows},
                                        {"TILE_KEYS", tile.keys},
                                        {"STAGES", tile.stages},
                                        {"WARPS", tile.warps},
                                        {"SHARED_ROWS", tile.shared_rows},
                                        {"ASYNC_COPY", arch->vendor == KM_NVIDIA},
                                        {"SHARED_BYTES", bytes}},
                          .block = {.threads = {(uint32_t)(teams * tile.warps * arch->warp), 1, 1},
                                    .shared_bytes = (uint32_t)bytes}};
    if (field[KM_ATTENTION_DTYPE] == KMINT_F32) {
        recipe->template_name = "attention/portable/math/fma.cuh";
        recipe->entry = "attention_fma";
    } else if (arch->matrix_unit == KM_MFMA) {
        recipe->template_name = "attention/portable/math/mfma.cuh";
        recipe->entry = "attention_mfma";
    }
    memcpy(recipe->state, &tile, sizeof tile);
}

kmint_status km_attention_choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    switch (problem->field[KM_ATTENTION_KERNEL]) {
    case KM_ATTENTION_SPANS:
        *recipe = (km_recipe){
            .template_name = "attention/mask/spans.cuh",
            .entry = "attention_spans",
            .constants = {{"MASK_DTYPE", mask_constant(problem->field)}, {"THREADS", MASK_THREADS}},
            .block = {.threads = {MASK_THREADS, 1, 1},
                      .shared_bytes = (uint32_t)(MASK_THREADS / arch->warp) * sizeof(uint32_t)}};
        break;
    case KM_ATTENTION_ORDER:
        *recipe = (km_recipe){.template_name = "attention/mask/order.cuh",
                              .entry = "attention_order",
                              .constants = {{"THREADS", MASK_THREADS}},
                              .block = {.threads = {MASK_THREADS, 1, 1},
                                        .shared_bytes = sizeof(uint32_t[KM_KEY_GROUP][MASK_THREADS + 1])}};
        break;
    default: choose_tiles(problem->field, arch, recipe);
    }
    recipe->block.dependent_launch = arch->dependent_launch;
    return KMINT_OK;
}

void km_attention_pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)capacity;
    km_attention_params *p = (km_attention_params *)call->params;
    int blocks = p->span_batch * p->span_heads;
    if (call->problem.field[KM_ATTENTION_KERNEL] == KM_ATTENTION_SPANS) {
        blocks *= p->span_queries;
    } else if (call->problem.field[KM_ATTENTION_KERNEL] != KM_ATTENTION_ORDER) {
        tiling tile;
        memcpy(&tile, recipe->state, sizeof tile);
        p->tiles = (int)km_ceil_div((int64_t)p->queries * p->packed_heads, tile.rows);
        blocks = p->batch * p->tiles * (p->heads / p->packed_heads);
    }
    call->grid[0] = (uint32_t)blocks;
    call->grid[1] = call->grid[2] = 1;
}
