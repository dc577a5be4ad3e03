/* The choice of a tiling for the GEMM kernels other than Hopper's: mma.sync, MFMA, and FP32's FMA. */
#include "ops/gemm_portable.h"

#include "base/dtype.h"
#include "base/util.h"

#include <math.h>
#include <string.h>

/* A tile and its division among waves. */
typedef struct split {
    int tile_m, tile_n, waves_m, waves_n;
} split;

typedef struct family {
    const char *template_name;
    const char *entry;
    const split *splits; /* a zero tile ends them; the first also serves unaligned operands */
    int fragment_bytes;  /* of K */
    /* For the cost model, per 64 bytes of K: */
    double chain_cycles;      /* from one sum to the next that depends on it */
    double outputs_per_cycle; /* of one multiprocessor */
} family;

static const family fma_family = {"gemm/fma.cuh",
                                  "gemm_fma",
                                  (const split[]){{64, 64, 2, 4},
                                                  {64, 64, 2, 2},
                                                  {8, 8, 1, 1},
                                                  {8, 16, 1, 2},
                                                  {8, 32, 1, 4},
                                                  {16, 16, 2, 2},
                                                  {16, 32, 2, 2},
                                                  {32, 32, 2, 2},
                                                  {32, 64, 2, 2},
                                                  {64, 128, 2, 2},
                                                  {128, 128, 4, 2},
                                                  {0}},
                                  16,
                                  64,
                                  6};

static const family mma_sync_family = {"gemm/mma_sync.cuh",
                                       "gemm_mma_sync",
                                       (const split[]){{64, 64, 2, 4},   {64, 64, 2, 2},   {8, 16, 1, 1},
                                                       {8, 32, 1, 2},    {8, 48, 1, 3},    {8, 64, 1, 4},
                                                       {16, 16, 2, 1},   {16, 32, 2, 2},   {16, 48, 1, 3},
                                                       {16, 64, 1, 4},   {32, 16, 4, 1},   {32, 32, 2, 2},
                                                       {32, 64, 1, 4},   {64, 32, 2, 2},   {64, 48, 4, 1},
                                                       {64, 128, 2, 2},  {128, 64, 2, 2},  {128, 128, 2, 4},
                                                       {128, 128, 2, 2}, {128, 256, 2, 4}, {0}},
                                       32,
                                       48,
                                       40};

static const family mfma_family = {"gemm/mfma.cuh",
                                   "gemm_mfma",
                                   (const split[]){{64, 64, 2, 4},
                                                   {64, 64, 2, 2},
                                                   {16, 16, 1, 1},
                                                   {16, 32, 1, 2},
                                                   {16, 64, 1, 4},
                                                   {32, 32, 2, 2},
                                                   {32, 64, 2, 2},
                                                   {64, 128, 2, 2},
                                                   {128, 128, 2, 4},
                                                   {0}},
                                   64,
                                   64,
                                   40};

static const family *family_of(const km_gemm_shape *shape, const km_arch *arch) {
    return shape->a == KMINT_F32 ? &fma_family : arch->vendor == KM_AMD ? &mfma_family : &mma_sync_family;
}

static bool copies_async(const km_gemm_shape *shape, const km_arch *arch) {
    return arch->vendor == KM_NVIDIA && !shape->unaligned;
}

static int ring_bytes(const km_portable_tiling *t) {
    return t->stages * (t->tile_m + t->tile_n) * t->stage_bytes;
}

/* The row length of the sums on their way out. Padding spreads a fragment over the banks. */
static int staged_pitch(const km_portable_tiling *t, const km_arch *arch) {
    const int padded = t->tile_n + 4;
    return t->tile_m * padded * 4 <= arch->shared_bytes ? padded : t->tile_n;
}

static int shared_bytes(const km_portable_tiling *t, const km_arch *arch) {
    return (int)km_max(ring_bytes(t), t->tile_m * staged_pitch(t, arch) * 4);
}

static int sums_per_lane(const split *s, const km_arch *arch) {
    return s->tile_m * s->tile_n / (s->waves_m * s->waves_n * arch->wave);
}

/* Where M or N is the contiguous dimension, a line of the tile must be a power of two of packets. */
static bool suits_layout(int rows, bool k_major, int element_bytes) {
    return k_major || (rows == km_ceil_pow2(rows) && rows * element_bytes >= 16);
}

/* Adds the pipeline to a split. False if the result cannot run. */
static bool complete(const split *s, const km_gemm_shape *shape, const km_arch *arch, km_portable_tiling *t) {
    const int bytes = km_dtype_bytes(shape->a);
    const int fragment_bytes = family_of(shape, arch)->fragment_bytes;
    const int sums = sums_per_lane(s, arch);
    const int rows = s->tile_m + s->tile_n;
    const bool async = copies_async(shape, arch);
    const bool narrow = rows <= 128 && !shape->unaligned;
    *t = (km_portable_tiling){s->tile_m,  s->tile_n,          s->waves_m,
                              s->waves_n, .stage_bytes = 128, .step_bytes = fragment_bytes,
                              .stages = 2};
    if (narrow) {
        t->stage_bytes = rows <= 64 && async ? 512 : 256;
        t->loader_waves = async ? 4 : 0;
        if (shape->a_k_major && shape->b_k_major && sums <= 8)
            t->step_bytes = (int)km_min(4 * fragment_bytes, 128);
    }
    if (async) {
        const int budget = sums * s->waves_m * s->waves_n > 512 ? arch->shared_bytes
                                                                : (int)km_min(arch->shared_bytes, 110 << 10);
        t->stages = (int)km_max(km_min(budget / (rows * t->stage_bytes), narrow ? 8 : 4), 2);
    }
    const bool plain = shape->a_k_major && shape->b_k_major;
    return shape->unaligned ||
           (shared_bytes(t, arch) <= arch->shared_bytes && sums <= (bytes == 1 ? (plain ? 64 : 32) : 128) &&
            suits_layout(s->tile_m, shape->a_k_major, bytes) &&
            suits_layout(s->tile_n, shape->b_k_major, bytes));
}

/* Cycles per 64 bytes of K for the whole product: the slowest of the things that a multiprocessor does at
 * once. */
static double cost(const km_portable_tiling *t, const km_gemm_shape *shape, const km_arch *arch) {
    const family *f = family_of(shape, arch);
    const double tiles = (double)shape->batch * (double)km_ceil_div(shape->m, t->tile_m) *
                         (double)km_ceil_div(shape->n, t->tile_n);
    const double rounds = ceil(tiles / arch->sms);
    const double rows = t->tile_m + t->tile_n;
    const double math = t->tile_m * t->tile_n / f->outputs_per_cycle;
    const double shared = (t->tile_m * t->waves_n + t->tile_n * t->waves_m + rows) / 2;
    const double l2 = rows * 64 / 40;
    return rounds * (fmax(fmax(math, f->chain_cycles), fmax(shared, l2)) + 0.1 * (shared + l2));
}

static km_portable_tiling cheapest(const km_portable_tiling *tilings, size_t count,
                                   const km_gemm_shape *shape, const km_arch *arch) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        if (cost(&tilings[i], shape, arch) < cost(&tilings[best], shape, arch))
            best = i;
    return tilings[best];
}

/* A layer's menu is the best tiling at each of a few values of M, and every M takes the best of the menu.
 * Open shapes share one menu. */
static km_portable_tiling choose_tiling(const km_gemm_shape *shape, const km_arch *arch) {
    enum { MOST_SPLITS = 32, TYPICAL_N = 4096 };
    km_portable_tiling candidates[MOST_SPLITS], menu[KM_GEMM_MENU];
    size_t count = 0;
    for (const split *s = family_of(shape, arch)->splits; s->tile_m; s++)
        count += complete(s, shape, arch, &candidates[count]);
    if (shape->unaligned)
        return candidates[0];

    km_gemm_shape anchor = *shape;
    if (shape->open) {
        anchor.batch = 1;
        anchor.n = TYPICAL_N;
    }
    for (size_t i = 0; i < KM_GEMM_MENU; i++) {
        anchor.m = INT64_C(8) << i;
        menu[i] = cheapest(candidates, count, &anchor, arch);
    }
    return cheapest(menu, KM_GEMM_MENU, shape, arch);
}

typedef struct state {
    km_gemm_packer pack;
    int tile_m, tile_n;
} state;

/* One block per tile. HIP allows under 2^32 threads along each dimension of a grid. */
static void pack(const km_recipe *recipe, int sms, km_call *call) {
    enum { WIDEST_GRID = 1 << 22 };
    (void)sms;
    state tiles;
    memcpy(&tiles, recipe->state, sizeof tiles);
    km_gemm_params *params = km_gemm_params_of(call);
    km_gemm_schedule(params, tiles.tile_m, tiles.tile_n);
    call->grid[0] = (uint32_t)km_min(params->tiles, WIDEST_GRID);
    call->grid[1] = (uint32_t)km_ceil_div(params->tiles, WIDEST_GRID);
    call->grid[2] = 1;
    call->tile_map_count = 0;
}

void km_gemm_tiled_recipe(const km_gemm_shape *shape, const km_arch *arch, const km_portable_tiling *t,
                          km_recipe *recipe) {
    const family *f = family_of(shape, arch);
    const int bytes = km_dtype_bytes(shape->a);
    const bool prefetches = arch->dependent_launch && t->loader_waves && shape->b_k_major;
    recipe->template_name = f->template_name;
    recipe->entry = f->entry;
    km_gemm_define_shape(recipe, shape);
    km_gemm_define(recipe, "TILE_M", t->tile_m);
    km_gemm_define(recipe, "TILE_N", t->tile_n);
    km_gemm_define(recipe, "TILE_K", t->stage_bytes / bytes);
    km_gemm_define(recipe, "STEP_K", t->step_bytes / bytes);
    km_gemm_define(recipe, "STAGES", t->stages);
    km_gemm_define(recipe, "WAVES_M", t->waves_m);
    km_gemm_define(recipe, "WAVES_N", t->waves_n);
    km_gemm_define(recipe, "LOADER_WAVES", t->loader_waves);
    km_gemm_define(recipe, "ASYNC_COPY", copies_async(shape, arch));
    km_gemm_define(recipe, "RAGGED_K", shape->open || shape->unaligned || shape->k * bytes % 16);
    km_gemm_define(recipe, "PREFETCH_K", prefetches ? 1024 / bytes : 0);
    km_gemm_define(recipe, "RELEASE_LATE", 0);
    km_gemm_define(recipe, "STAGED_PITCH", staged_pitch(t, arch));
    recipe->block = (km_block){
        .threads = {(uint32_t)((t->waves_m * t->waves_n + t->loader_waves) * arch->wave), 1, 1},
        .shared_bytes = (uint32_t)shared_bytes(t, arch),
        .dependent_launch = arch->dependent_launch,
    };
    memcpy(recipe->state, &(state){pack, t->tile_m, t->tile_n}, sizeof(state));
}

kmint_status km_gemm_choose_portable(const km_gemm_shape *shape, const km_arch *arch, km_recipe *recipe) {
    const km_portable_tiling tiling = choose_tiling(shape, arch);
    km_gemm_tiled_recipe(shape, arch, &tiling, recipe);
    return KMINT_OK;
}
