/* The recipe and launch of attention's kernel on Hopper. templates/attention/hopper/layout.cuh explains the
 * constants, and asserts that its layout fits into the shared memory that is counted here. */
#include "ops/attention/attention.h"

#include "attention/hopper/params.h"
#include "base/util.h"
#include "ops/wgmma.h"

#include <string.h>

_Static_assert(sizeof(km_hopper_attention_params) <= KM_MAX_PARAMS_BYTES, "a call has room for the argument");

/* Stages for more of the cache than this hide no more of the memory's latency. */
enum { MOST_STAGES = 8, MOST_BYTES_IN_FLIGHT = 128 << 10 };

/* With fewer, the next block's keys and values cannot load while the current ones are in use. */
enum { FEWEST_OVERLAPPED_STAGES = 4 };

typedef struct tiling {
    kmint_dtype dtype;
    int cache_bytes;                          /* of an element */
    int block_keys, key_chunks, value_chunks; /* a chunk is 64 columns */
    int rows, loaders, consumers, planners, stages;
    int loader_registers, consumer_registers; /* for each thread */
    bool values_in_keys, folds_in_shared;
} tiling;

_Static_assert(sizeof(tiling) <= KM_RECIPE_STATE_BYTES, "a recipe holds the tiling");

static bool is_short(const tiling *tile) {
    return tile->rows == KM_SHORT_TILE_ROWS;
}

static int64_t stage_chunks(const tiling *tile) {
    return km_max(tile->key_chunks, tile->value_chunks);
}

static int64_t shared_bytes(const tiling *tile) {
    const int items_and_barriers = 640 + 112 * tile->stages;
    if (is_short(tile)) {
        const int64_t stage = km_ceil_div(stage_chunks(tile) * tile->cache_bytes, 2) * tile->block_keys * 128;
        const int handovers = 2 * tile->rows * (tile->block_keys + 4) * 4;
        return tile->stages * stage + handovers + items_and_barriers;
    }
    const int64_t stage = stage_chunks(tile) * tile->block_keys * 128;
    const int queries = tile->key_chunks * tile->rows * 128;
    const int folded = tile->folds_in_shared ? tile->rows * tile->value_chunks * 64 * 4 : 0;
    const int handover = tile->values_in_keys ? (tile->block_keys / 16 + 1) * 128 * 16 : 0;
    return tile->stages * stage + queries + folded + handover + items_and_barriers;
}

/* The registers add up to at most 512, or to 384 where that leaves room for the merge. */
static void choose_warpgroups(km_attention_kernel kernel, tiling *tile) {
    const bool widens_much = tile->cache_bytes == 1 && stage_chunks(tile) <= 2;
    tile->loaders = kernel != KM_ATTENTION_SHORT_TILES && widens_much ? 2 : 1;
    tile->loader_registers = 40;
    if (kernel == KM_ATTENTION_SHORT_TILES) {
        tile->rows = KM_SHORT_TILE_ROWS;
        tile->consumers = 2;
        tile->planners = 1;
        tile->consumer_registers = tile->values_in_keys ? 216 : 152;
    } else if (tile->values_in_keys) {
        tile->rows = 64;
        tile->consumers = 2;
        tile->consumer_registers = 232;
    } else if (kernel == KM_ATTENTION_MEDIUM_TILES) {
        tile->rows = KM_MEDIUM_TILE_ROWS;
        tile->consumers = tile->planners = 1;
        /* ptxas wants a wide wgmma to fit into the registers that all warpgroups start with. */
        tile->loader_registers = tile->value_chunks > 2 ? 128 : 64;
        tile->consumer_registers = 248;
    } else if (stage_chunks(tile) == 1 && tile->cache_bytes == 2) {
        /* Narrow heads spend most of their time in the softmax, and leave registers for a third consumer. */
        tile->rows = 192;
        tile->consumers = 3;
        tile->loader_registers = 32;
        tile->consumer_registers = 160;
    } else {
        tile->rows = 128;
        tile->consumers = 2;
        tile->consumer_registers = widens_much ? 216 : 232;
    }
}

static void choose_stages(const km_arch *arch, tiling *tile) {
    tile->stages = FEWEST_OVERLAPPED_STAGES;
    tile->folds_in_shared = !is_short(tile);
    tile->folds_in_shared &= shared_bytes(tile) <= arch->shared_bytes;

    /* A short tile has a ring of keys and one of values. */
    const int rings = is_short(tile) && !tile->values_in_keys ? 2 : 1;
    const int64_t bytes = km_max(stage_chunks(tile) * 64 * tile->block_keys * tile->cache_bytes, 1);
    const int64_t wanted = km_max(km_ceil_div(MOST_BYTES_IN_FLIGHT, bytes), FEWEST_OVERLAPPED_STAGES);
    tile->stages = (int)km_min(km_round_up(wanted, rings), MOST_STAGES);
    while (shared_bytes(tile) > arch->shared_bytes)
        tile->stages -= rings;
}

static tiling choose_tiling(const int32_t *field, const km_arch *arch) {
    const int head_size = field[KM_ATTENTION_HEAD_SIZE], value_size = field[KM_ATTENTION_VALUE_SIZE];
    tiling tile = {.dtype = (kmint_dtype)field[KM_ATTENTION_DTYPE],
                   .cache_bytes = km_dtype_bytes(km_attention_cache_dtype(field)),
                   .block_keys = KM_BLOCK_KEYS(head_size, value_size),
                   .key_chunks = (int)km_ceil_div(head_size, 64),
                   .value_chunks = (int)km_ceil_div(value_size, 64),
                   .values_in_keys = km_attention_values_are_keys(field)};
    choose_warpgroups((km_attention_kernel)field[KM_ATTENTION_KERNEL], &tile);
    choose_stages(arch, &tile);
    return tile;
}

static void write_prelude(const km_recipe *recipe, km_buffer *source) {
    tiling tile;
    memcpy(&tile, recipe->state, sizeof tile);
    const int sum_columns = tile.value_chunks * tile.rows / tile.consumers;
    const km_wgmma scores_and_sums[] = {{tile.block_keys, tile.dtype, tile.dtype, false},
                                        {sum_columns, tile.dtype, tile.dtype, true}};
    km_wgmma_write(scores_and_sums, KM_COUNT(scores_and_sums), source);
}

void km_attention_choose_hopper(const int32_t *field, const km_arch *arch, km_recipe *recipe) {
    const tiling tile = choose_tiling(field, arch);
    const int warpgroups = tile.loaders + tile.consumers + tile.planners;
    *recipe = (km_recipe){.template_name = "attention/hopper/kernel.cuh",
                          .entry = "attention_hopper",
                          .constants = {{"IN_DTYPE", tile.dtype},
                                        {"CACHE_DTYPE", km_attention_cache_dtype(field)},
                                        {"HEAD_SIZE", field[KM_ATTENTION_HEAD_SIZE]},
                                        {"VALUE_SIZE", field[KM_ATTENTION_VALUE_SIZE]},
                                        {"SOFTCAP", field[KM_ATTENTION_SOFTCAP]},
                                        {"VALUES_IN_KEYS", tile.values_in_keys},
                                        {"TILE_ROWS", tile.rows},
                                        {"LOADERS", tile.loaders},
                                        {"CONSUMERS", tile.consumers},
                                        {"PLANNERS", tile.planners},
                                        {"STAGES", tile.stages},
                                        {"FOLDS_IN_SHARED", tile.folds_in_shared},
                                        {"LOADER_REGISTERS", tile.loader_registers},
                                        {"CONSUMER_REGISTERS", tile.consumer_registers},
                                        {"SHARED_BYTES", shared_bytes(&tile)}},
                          .write_prelude = is_short(&tile) ? NULL : write_prelude,
                          .block = {.threads = {(uint32_t)warpgroups * 128, 1, 1},
                                    .shared_bytes = (uint32_t)shared_bytes(&tile),
                                    .dependent_launch = arch->dependent_launch}};
    memcpy(recipe->state, &tile, sizeof tile);
}

/* The kernel gives TMA only rows that exist, so the map need not say how many there are. The stride of a
 * dimension of size 1 is never used, but must be valid. */
static km_tensor_map map_of(const km_attention_view *view, km_row_numbering numbering, int columns, int heads,
                            int bytes) {
    return (km_tensor_map){
        .base = view->data,
        .element_bytes = (uint32_t)bytes,
        .rank = 4,
        .sizes = {(uint64_t)columns, 1ULL << 31, view->head_stride ? (uint64_t)heads : 1, 1},
        .strides = {(uint64_t)km_max(numbering.unit_bytes, 16),
                    (uint64_t)km_max(view->head_stride * bytes, 16), 16},
        .box = {bytes == 1 ? 128 : 64, KM_RUN_ROWS, 1, 1},
        .swizzle_bytes = 128,
        .promotion_bytes = 128};
}

void km_attention_pack_hopper(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    tiling tile;
    memcpy(&tile, recipe->state, sizeof tile);
    km_attention_params *p = &((km_hopper_attention_params *)call->params)->call;
    memmove(p, call->params, sizeof *p);
    const int32_t *field = call->problem.field;
    const int heads = (int)p->key_heads.value;
    call->tensor_maps[0] =
        map_of(&p->key, p->key_rows, field[KM_ATTENTION_HEAD_SIZE], heads, tile.cache_bytes);
    call->tensor_maps[1] =
        map_of(&p->value, p->value_rows, field[KM_ATTENTION_VALUE_SIZE], heads, tile.cache_bytes);
    call->tensor_map_count = 2;
    call->grid[0] = (uint32_t)km_min(capacity.sms, KM_MOST_ATTENTION_BLOCKS);
    call->grid[1] = call->grid[2] = 1;
}
