/* Recipes for templates/gemm/portable/kernel.cuh: mma.sync, MFMA, and FP32's FMA. Every tiling gives the same
 * bits, so only speed turns on the choice. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/gemm.h"

#include <string.h>

typedef struct tiling {
    int tile_m, tile_n;
    int warps_m, warps_n; /* the warps that multiply */
    int loader_warps;     /* the warps that only copy; 0 where all do both */
    int stage_bytes;      /* of K in a stage */
    int stages;
} tiling;

/* Narrow tiles spread a few rows of a over every multiprocessor, and have long stages so that barriers are
 * rare. The pipelines suit Hopper's shared memory; `fit` shortens them for the others. */
static const tiling mma_sync_tilings[] = {
    {8, 16, 1, 1, 4, 1024, 4},   {8, 32, 1, 2, 4, 512, 5},    {8, 48, 1, 3, 4, 1024, 3},
    {8, 64, 1, 4, 4, 256, 6},    {16, 16, 2, 1, 4, 1024, 3},  {16, 32, 1, 2, 4, 512, 4},
    {16, 48, 1, 3, 4, 1024, 3},  {16, 64, 1, 4, 4, 512, 5},   {32, 16, 4, 1, 4, 512, 4},
    {32, 32, 2, 2, 4, 1024, 3},  {32, 64, 2, 2, 4, 512, 4},   {32, 128, 1, 4, 4, 256, 5},
    {64, 16, 4, 1, 4, 512, 5},   {64, 32, 2, 2, 4, 512, 4},   {64, 48, 1, 3, 4, 256, 7},
    {64, 64, 2, 2, 4, 256, 3},   {64, 96, 2, 2, 4, 256, 5},   {64, 128, 2, 2, 4, 256, 4},
    {128, 64, 2, 2, 4, 256, 4},  {128, 80, 4, 1, 4, 256, 4},  {128, 96, 2, 2, 0, 128, 4},
    {128, 128, 2, 2, 4, 256, 3}, {128, 128, 2, 4, 0, 128, 3}, {128, 160, 4, 2, 0, 128, 4},
    {128, 192, 2, 4, 0, 128, 4}, {256, 128, 4, 2, 0, 128, 4}, {0}};

static const tiling mfma_tilings[] = {
    {16, 16, 1, 1, 0, 256, 2},  {16, 32, 1, 2, 0, 256, 2},   {16, 64, 1, 4, 0, 256, 2},
    {32, 32, 2, 2, 0, 256, 2},  {32, 64, 2, 2, 0, 256, 2},   {64, 64, 2, 2, 0, 128, 2},
    {64, 128, 2, 4, 0, 128, 2}, {128, 128, 2, 4, 0, 128, 2}, {0}};

/* A stage is unrolled, and a warp that has a scheduler to itself runs at half speed once that outgrows 32 KiB
 * of instruction cache. So the more sums a lane holds, the shorter its stages. Of two tilings of one size,
 * the first that fits is used. */
static const tiling fma_tilings[] = {{8, 16, 2, 2, 4, 1024, 3},
                                     {8, 16, 1, 2, 4, 1024, 3},
                                     {8, 32, 2, 2, 4, 512, 5},
                                     {16, 16, 2, 2, 4, 512, 4},
                                     {16, 32, 2, 2, 4, 512, 4},
                                     {32, 24, 4, 1, 4, 512, 3},
                                     {32, 32, 2, 2, 4, 512, 3},
                                     {32, 40, 4, 1, 4, 512, 3},
                                     {32, 64, 2, 2, 4, 256, 4},
                                     {64, 40, 4, 1, 4, 256, 3},
                                     {64, 64, 2, 2, 4, 128, 3},
                                     {64, 96, 2, 2, 4, 128, 2},
                                     {64, 128, 2, 2, 4, 64, 3},
                                     {64, 128, 2, 4, 0, 128, 2},
                                     {128, 80, 4, 2, 4, 128, 3},
                                     {128, 96, 4, 2, 4, 128, 2},
                                     {128, 128, 4, 2, 4, 128, 3},
                                     {128, 160, 4, 2, 4, 64, 2},
                                     {0}};

/* A convolution has few columns, and often a short K. */
static const tiling mma_sync_patch_tilings[] = {{32, 32, 2, 2, 4, 256, 4},   {64, 32, 2, 2, 4, 256, 4},
                                                {64, 64, 2, 2, 4, 256, 3},   {128, 32, 4, 1, 0, 128, 3},
                                                {128, 64, 2, 2, 4, 128, 4},  {128, 128, 2, 2, 4, 256, 3},
                                                {128, 96, 2, 2, 0, 128, 3},  {128, 192, 2, 4, 0, 128, 4},
                                                {128, 256, 2, 4, 0, 128, 3}, {0}};
static const tiling mfma_patch_tilings[] = {
    {32, 32, 2, 2, 0, 256, 2}, {64, 64, 2, 2, 0, 128, 2}, {128, 128, 2, 4, 0, 128, 2}, {0}};
static const tiling fma_patch_tilings[] = {
    {32, 32, 2, 2, 4, 256, 4}, {64, 64, 2, 2, 4, 128, 3}, {128, 128, 4, 2, 4, 128, 3}, {0}};

/* Operands are read an element at a time, so many warps share a small tile. */
static const tiling unaligned_tiling = {64, 64, 2, 4, 0, 128, 2};

typedef struct family {
    const char *template_name;
    const char *entry;
    const tiling *tilings, *patch_tilings; /* a zero tile ends them */
    int fragment_bytes;                    /* of K */
    int sums_per_row; /* a multiprocessor advances this many sums in the time that it takes to copy one row */
    int deep_sums[2]; /* a lane with up to this many sums reads 4 fragments ahead, or 2 */
} family;

static const family *family_of(const km_gemm_shape *shape, const km_arch *arch) {
    static const family fma = {
        "gemm/portable/fma.cuh", "gemm_fma", fma_tilings, fma_patch_tilings, 16, 12, {2, 8}};
    static const family mma_sync = {"gemm/portable/mma_sync.cuh",
                                    "gemm_mma_sync",
                                    mma_sync_tilings,
                                    mma_sync_patch_tilings,
                                    32,
                                    25,
                                    {8, 16}};
    static const family mfma = {
        "gemm/portable/mfma.cuh", "gemm_mfma", mfma_tilings, mfma_patch_tilings, 64, 25, {8, 16}};
    return shape->a == KMINT_F32 ? &fma : arch->vendor == KM_AMD ? &mfma : &mma_sync;
}

static bool copies_async(const km_gemm_shape *shape, const km_arch *arch) {
    return arch->vendor == KM_NVIDIA && !shape->unaligned;
}

/* The row length of the sums on their way out. Padding spreads a fragment over the banks. */
static int sums_pitch(const tiling *t, const km_arch *arch) {
    const int padded = t->tile_n + 4;
    return t->tile_m * padded * 4 <= arch->shared_bytes ? padded : t->tile_n;
}

static int sums_per_lane(const tiling *t, const km_arch *arch) {
    return t->tile_m * t->tile_n / (t->warps_m * t->warps_n * arch->warp);
}

/* A lane with this many FP32 sums reads one K at a time, from tiles that the loader warps transpose. Packets
 * along K would take four times the registers, and put both factors of each FMA in one register bank. */
static bool transposes(const tiling *t, const km_gemm_shape *shape, const km_arch *arch) {
    return shape->a == KMINT_F32 && sums_per_lane(t, arch) >= 32;
}

static int ring_bytes(const tiling *t, const km_gemm_shape *shape, const km_arch *arch) {
    const int padding = transposes(t, shape, arch) ? 2 * 128 : 0; /* see SharedTile */
    const int k = t->stage_bytes / 2;                             /* where b is packed */
    const int64_t b_bytes =
        shape->packing.format
            ? km_round_up(t->tile_n / 8 * (km_code_bytes(k) + km_scale_bytes(shape->packing, k)), 128)
            : (int64_t)t->tile_n * t->stage_bytes;
    return t->stages * (t->tile_m * t->stage_bytes + (int)b_bytes + padding);
}

static int shared_bytes(const tiling *t, const km_gemm_shape *shape, const km_arch *arch) {
    return (int)km_max(ring_bytes(t, shape, arch), (int64_t)t->tile_m * sums_pitch(t, arch) * 4);
}

/* What the registers can hold. FP8 has partial sums too, and perhaps scales or widened or gathered operands.
 */
static int most_sums(const km_gemm_shape *shape, const km_arch *arch) {
    const bool k_major = shape->a_k_major && shape->b_k_major;
    if (shape->a == KMINT_F32 && arch->vendor == KM_AMD)
        return 16;
    if (!km_dtype_is_fp8(shape->a))
        return k_major && !shape->packing.format ? 128 : 64;
    const bool native = arch->version == 89 || arch->version == 120;
    if (!k_major)
        return arch->vendor == KM_AMD ? 16 : 32;
    return native && shape->scaling == KM_SCALING_OUTER ? 64 : 32;
}

/* Where M or N is the contiguous dimension, a line of the tile must be a power of two of packets. */
static bool suits_layout(int rows, bool k_major, kmint_dtype dtype) {
    return k_major || (rows == km_ceil_pow2(rows) && rows * km_dtype_bytes(dtype) >= 16);
}

enum { SHORTEST_STAGE = 128, MOST_STAGES = 8 };

/* A packed b's stage must hold its largest group. */
static int shortest_stage(const km_gemm_shape *shape) {
    return shape->packing.format ? 2 * SHORTEST_STAGE : SHORTEST_STAGE;
}

/* A long stage is wasted on a K that may be short. Without cp.async it costs registers, and so it does in
 * FP8, where the compiler overlaps the partial sums of a stage, and above all in FP32 on AMD. */
static int longest_stage(const tiling *t, const km_gemm_shape *shape, const km_arch *arch) {
    if (km_dtype_is_fp8(shape->a) || (shape->a == KMINT_F32 && arch->vendor == KM_AMD))
        return sums_per_lane(t, arch) > 8 ? SHORTEST_STAGE : 2 * SHORTEST_STAGE;
    return shape->open || !copies_async(shape, arch) ? 2 * SHORTEST_STAGE : t->stage_bytes;
}

/* Shortens the pipeline to what K needs and the architecture allows. False if the tiling cannot serve. */
static bool fit(tiling *t, const km_gemm_shape *shape, const km_arch *arch) {
    const int64_t k_bytes = shape->k * km_dtype_bytes(shape->a);
    const int longest = longest_stage(t, shape, arch), shortest = shortest_stage(shape);
    if (shape->packing.format)
        t->stage_bytes = (int)km_max(t->stage_bytes, shortest);
    if (t->stage_bytes > longest) {
        t->stages = (int)km_min(t->stages * t->stage_bytes / longest, MOST_STAGES);
        t->stage_bytes = longest;
    }
    if (!shape->open) {
        t->stage_bytes = (int)km_min(t->stage_bytes, km_max(km_ceil_pow2(k_bytes), shortest));
        t->stages = (int)km_min(t->stages, km_ceil_div(k_bytes, t->stage_bytes) + 1);
    }
    if (!copies_async(shape, arch)) {
        t->loader_warps = 0;
        t->stages = 2;
    }
    while (ring_bytes(t, shape, arch) > arch->shared_bytes && t->stage_bytes > shortest)
        t->stage_bytes /= 2;
    while (ring_bytes(t, shape, arch) > arch->shared_bytes && t->stages > 3)
        t->stages--;
    return shared_bytes(t, shape, arch) <= arch->shared_bytes && sums_per_lane(t, arch) >= 1 &&
           sums_per_lane(t, arch) <= most_sums(shape, arch) &&
           t->tile_n % (8 * km_gemm_branches(shape)) == 0 &&
           suits_layout(t->tile_m, shape->a_k_major, shape->a) &&
           suits_layout(t->tile_n, shape->b_k_major, shape->b);
}

/* The time of the busiest multiprocessor, in rows copied: for each of its tiles, the rows of both operands,
 * the arithmetic, and a little for the barriers. Rows of b cost more, since they are the less likely to be in
 * L2, unless they are packed. */
static double cost(const tiling *t, const km_gemm_shape *shape, const km_arch *arch) {
    const int64_t tiles = shape->batch * km_ceil_div(shape->m, t->tile_m) * km_ceil_div(shape->n, t->tile_n);
    const double copying =
        (double)km_min(t->tile_m, shape->m) + (shape->packing.format ? 0.6 : 1.05) * t->tile_n;
    const double arithmetic = (double)(t->tile_m * t->tile_n) / family_of(shape, arch)->sums_per_row;
    return (double)km_ceil_div(tiles, arch->sms) * (copying + arithmetic + 10);
}

static tiling cheapest(const tiling *tilings, size_t count, const km_gemm_shape *shape, const km_arch *arch) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        if (cost(&tilings[i], shape, arch) < cost(&tilings[best], shape, arch))
            best = i;
    return tilings[best];
}

/* A layer's menu is the best tiling at each power of two of M, and every M takes the best of the menu. Open
 * shapes share one menu. */
static tiling choose_tiling(const km_gemm_shape *shape, const km_arch *arch) {
    enum { TYPICAL_N = 4096 };
    tiling candidates[KM_COUNT(mma_sync_tilings)] = {0}, menu[KM_GEMM_MENU];
    size_t count = 0;
    const family *of = family_of(shape, arch);
    const tiling *t = shape->patches ? of->patch_tilings : of->tilings;
    do {
        candidates[count] = *t;
        count += fit(&candidates[count], shape, arch);
    } while ((++t)->tile_m);
    if (shape->patches)
        return cheapest(candidates, count, shape, arch);
    /* Groups are priced as a batch in which each has the mean count of rows. */
    km_gemm_shape priced = *shape;
    if (shape->grouped) {
        priced.batch = km_min(shape->batch, shape->m);
        priced.m = km_ceil_div(shape->m, priced.batch);
    }
    km_gemm_shape anchor = *shape;
    if (shape->open) {
        anchor.batch = 1;
        anchor.n = TYPICAL_N;
    }
    for (size_t i = 0; i < KM_GEMM_MENU; i++) {
        anchor.m = INT64_C(8) << i;
        menu[i] = cheapest(candidates, count, &anchor, arch);
    }
    return cheapest(menu, KM_GEMM_MENU, &priced, arch);
}

/* The bytes of K that a warp holds in each set of registers. A warp with few sums reads further ahead, as it
 * has little else to do while it waits for shared memory. */
static int step_bytes(const tiling *t, const km_gemm_shape *shape, const km_arch *arch) {
    if (transposes(t, shape, arch))
        return sizeof(float);
    const family *of = family_of(shape, arch);
    const int fragment = of->fragment_bytes, sums = sums_per_lane(t, arch);
    const int deep = sums <= of->deep_sums[0] ? 4 : sums <= of->deep_sums[1] ? 2 : 1;
    const bool reads_ahead =
        t->loader_warps && (shape->a == KMINT_F32 || (shape->a_k_major && shape->b_k_major));
    return reads_ahead ? (int)km_min((int64_t)deep * fragment, t->stage_bytes / 2) : fragment;
}

typedef struct state {
    km_gemm_packer pack;
    int tile_m, tile_n;
    bool grouped;
} state;

/* One block per tile. */
static void pack(const km_recipe *recipe, int sms, km_call *call) {
    (void)sms;
    state tiles;
    memcpy(&tiles, recipe->state, sizeof tiles);
    km_gemm_params *params = km_gemm_params_of(call);
    params->even_tiles = false;
    if (tiles.grouped)
        km_gemm_schedule_grouped(params, tiles.tile_m, tiles.tile_n);
    else
        km_gemm_schedule_dense(params, tiles.tile_m, tiles.tile_n, false);
    km_spread_blocks(params->tiles, call);
    call->tensor_map_count = 0;
}

void km_gemm_choose_portable(const km_gemm_shape *shape, const km_arch *arch, km_recipe *recipe) {
    tiling t = shape->unaligned ? unaligned_tiling : choose_tiling(shape, arch);
    if (shape->unaligned)
        t.stage_bytes = shortest_stage(shape);
    const int bytes = (int)km_max(km_dtype_bytes(shape->a), 1);
    recipe->template_name = family_of(shape, arch)->template_name;
    recipe->entry = family_of(shape, arch)->entry;
    km_gemm_define_shape(recipe, shape);
    km_gemm_define(recipe, "TILE_M", t.tile_m);
    km_gemm_define(recipe, "TILE_N", t.tile_n);
    km_gemm_define(recipe, "TILE_K", t.stage_bytes / bytes);
    km_gemm_define(recipe, "STEP_K", step_bytes(&t, shape, arch) / bytes);
    km_gemm_define(recipe, "STAGES", t.stages);
    km_gemm_define(recipe, "WARPS_M", t.warps_m);
    km_gemm_define(recipe, "WARPS_N", t.warps_n);
    km_gemm_define(recipe, "LOADER_WARPS", t.loader_warps);
    km_gemm_define(recipe, "ASYNC_COPY", copies_async(shape, arch));
    km_gemm_define(recipe, "TRANSPOSING", transposes(&t, shape, arch));
    km_gemm_define(recipe, "SUMS_PITCH", sums_pitch(&t, arch));
    recipe->block = (km_block){
        .threads = {(uint32_t)((t.warps_m * t.warps_n + t.loader_warps) * arch->warp), 1, 1},
        .shared_bytes = (uint32_t)km_max(shared_bytes(&t, shape, arch), km_gemm_table_bytes(shape)),
        .dependent_launch = arch->dependent_launch,
    };
    memcpy(recipe->state, &(state){pack, t.tile_m, t.tile_n, shape->grouped}, sizeof(state));
}
