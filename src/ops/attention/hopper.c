/* The recipe and grid of attention's kernel on Hopper. templates/attention/hopper/layout.cuh explains the
 * constants, and asserts that its layout fits into the shared memory that is counted here. */
#include "ops/attention/attention.h"

#include "attention/params.h"
#include "base/util.h"
#include "ops/wgmma.h"

#include <string.h>

/* Stages for more of the cache than this hide no more of the memory's latency, and crowd out the merge. */
enum { MOST_STAGES = 8, MOST_BYTES_IN_FLIGHT = 128 << 10 };

/* With fewer, the next block's keys and values cannot load while the current ones are in use. */
enum { FEWEST_OVERLAPPED_STAGES = 4 };

typedef struct tiling {
    kmint_dtype dtype;
    int block_keys, key_chunks, value_chunks; /* a chunk is 64 columns */
    int loaders, consumers, row_groups, thread_rows, stages;
    bool values_in_keys, folds_in_shared;
} tiling;

_Static_assert(sizeof(tiling) <= KM_RECIPE_STATE_BYTES, "a recipe holds the tiling");

static int sum_columns(const tiling *tile) {
    return tile->value_chunks * 64 * tile->row_groups / tile->consumers;
}

static int64_t shared_bytes(const tiling *tile) {
    const int64_t stage = km_max(tile->key_chunks, tile->value_chunks) * tile->block_keys * 128;
    const int queries = tile->key_chunks * tile->row_groups * 64 * 128;
    const int folded =
        tile->folds_in_shared ? tile->consumers * 32 * tile->thread_rows * sum_columns(tile) * 4 : 0;
    const int handover = tile->values_in_keys ? (tile->block_keys / 16 + 1) * 128 * 16 : 0;
    const int items_and_barriers = 544 + 112 * tile->stages;
    return tile->stages * stage + queries + folded + handover + items_and_barriers;
}

static tiling choose_tiling(const int32_t *field, const km_arch *arch) {
    const int head_size = field[KM_ATTENTION_HEAD_SIZE], value_size = field[KM_ATTENTION_VALUE_SIZE];
    const bool is_short = field[KM_ATTENTION_KERNEL] == KM_ATTENTION_SHORT_TILES;
    const bool is_mla = km_attention_values_are_keys(field);
    /* Narrow heads spend most of their time in the softmax, and leave registers for a third consumer. */
    const bool is_narrow = km_max(head_size, value_size) <= 64 && !field[KM_ATTENTION_CACHE_DTYPE];
    const int row_groups = is_short || is_mla ? 1 : is_narrow ? 3 : 2;
    tiling tile = {.dtype = (kmint_dtype)field[KM_ATTENTION_DTYPE],
                   .block_keys = KM_BLOCK_KEYS(head_size, value_size),
                   .key_chunks = (int)km_ceil_div(head_size, 64),
                   .value_chunks = (int)km_ceil_div(value_size, 64),
                   .loaders = field[KM_ATTENTION_CACHE_DTYPE] && km_max(head_size, value_size) <= 128 ? 2 : 1,
                   .consumers = is_mla ? 2 : row_groups,
                   .row_groups = row_groups,
                   .thread_rows = is_short ? 1 : 2,
                   .stages = FEWEST_OVERLAPPED_STAGES,
                   .values_in_keys = is_mla,
                   .folds_in_shared = true};
    tile.folds_in_shared = shared_bytes(&tile) <= arch->shared_bytes;
    const int64_t cache_bytes = tile.block_keys * 64 * km_max(km_max(tile.key_chunks, tile.value_chunks), 1) *
                                (field[KM_ATTENTION_CACHE_DTYPE] ? 1 : 2);
    tile.stages = (int)km_min(km_ceil_div(MOST_BYTES_IN_FLIGHT, cache_bytes), MOST_STAGES);
    while (shared_bytes(&tile) > arch->shared_bytes)
        tile.stages--;
    return tile;
}

/* For each thread. Zeros leave every warpgroup what it starts with. */
typedef struct registers {
    int loader, consumer;
} registers;

/* The limits add up to no more than the warpgroups start with: 512 for four, 504 for three and 256 for two.
 */
static registers registers_of(const tiling *tile) {
    if (tile->loaders > 1)
        return tile->consumers == 1 ? (registers){72, 248} : (registers){40, 216};
    if (tile->consumers > 1)
        return tile->consumers == 2 ? (registers){40, 232} : (registers){32, 160};
    return tile->value_chunks <= 2 ? (registers){56, 200} : (registers){0, 0};
}

static void write_prelude(const km_recipe *recipe, km_buffer *source) {
    tiling tile;
    memcpy(&tile, recipe->state, sizeof tile);
    const km_wgmma scores_and_sums[] = {{tile.block_keys, tile.dtype, tile.dtype, false},
                                        {sum_columns(&tile), tile.dtype, tile.dtype, true}};
    km_wgmma_write(scores_and_sums, KM_COUNT(scores_and_sums), source);
}

void km_attention_choose_hopper(const int32_t *field, const km_arch *arch, km_recipe *recipe) {
    const tiling tile = choose_tiling(field, arch);
    const registers limits = registers_of(&tile);
    *recipe = (km_recipe){.template_name = "attention/hopper/kernel.cuh",
                          .entry = "attention_wgmma",
                          .constants = {{"IN_DTYPE", tile.dtype},
                                        {"CACHE_DTYPE", km_attention_cache_dtype(field)},
                                        {"HEAD_SIZE", field[KM_ATTENTION_HEAD_SIZE]},
                                        {"VALUE_SIZE", field[KM_ATTENTION_VALUE_SIZE]},
                                        {"SOFTCAP", field[KM_ATTENTION_SOFTCAP]},
                                        {"VALUES_IN_KEYS", tile.values_in_keys},
                                        {"LOADERS", tile.loaders},
                                        {"CONSUMERS", tile.consumers},
                                        {"THREAD_ROWS", tile.thread_rows},
                                        {"STAGES", tile.stages},
                                        {"FOLDS_IN_SHARED", tile.folds_in_shared},
                                        {"LOADER_REGISTERS", limits.loader},
                                        {"CONSUMER_REGISTERS", limits.consumer},
                                        {"SHARED_BYTES", shared_bytes(&tile)}},
                          .write_prelude = write_prelude,
                          .block = {.threads = {(uint32_t)(tile.loaders + tile.consumers) * 128, 1, 1},
                                    .shared_bytes = (uint32_t)shared_bytes(&tile),
                                    .dependent_launch = arch->dependent_launch}};
    memcpy(recipe->state, &tile, sizeof tile);
}

void km_attention_pack_hopper(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)recipe;
    call->grid[0] = (uint32_t)km_min(capacity.sms, KM_MOST_ATTENTION_BLOCKS);
    call->grid[1] = call->grid[2] = 1;
}
