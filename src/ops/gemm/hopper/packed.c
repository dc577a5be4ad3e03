/* The tiling of a product with a packed b on Hopper. Expanding b bounds most such products, which cost.c does
 * not model, so they have a smaller model of their own. tuning.h explains its constants. */
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

#include <math.h>

/* A warp's instructions to expand 16 rows by 16 of K, and to read their scales. */
static double expanding_instructions(const km_gemm_shape *shape) {
    const km_packing packing = shape->packing;
    const int per_scale = packing.format == KMINT_WEIGHT_INT4 ? 1 : km_is_int4(packing) ? 3 : 2;
    const int fp4_in_f16 = packing.format == KMINT_WEIGHT_MXFP4 ? 29 : 21;
    const int of_codes = km_is_int4(packing) ? 15 : shape->b == KMINT_BF16 ? 17 : fp4_in_f16;
    const int64_t k_per_load = km_is_int4(packing) ? km_max(packing.group, 64) : packing.group;
    return of_codes + (packing.group ? 32.0 * per_scale / (double)k_per_load : 0);
}

/* One SM's cycles for 16 of K. Expanding takes a cycle an instruction, which only a wide wgmma hides. */
static double cycles_per_step(const km_tiling *tiling, const km_gemm_shape *shape) {
    const double expanding = expanding_instructions(shape) * fmin(tiling->p / 64.0, 1);
    const double others =
        KM_PACKED_COLUMN_CYCLES * tiling->q + KM_PACKED_STAGE_CYCLES / (4.0 * tiling->k_blocks);
    const double tensor_cores = tiling->q / 2.0, sets = tiling->p / 64.0;
    if (km_tiling_relays(tiling))
        return KM_RELAY_CYCLES + others + expanding * (tiling->consumers > 2 ? KM_THIRD_RELAY_FACTOR : 1);
    if (tiling->consumers == 1)
        return fmax(KM_LONE_CONSUMER_CYCLES + others, tensor_cores) + expanding;
    return fmax(sets * (KM_PACKED_SET_CYCLES + others + expanding) + KM_PACKED_STEP_CYCLES,
                sets * (tensor_cores + expanding * KM_UNHIDDEN_EXPANDING));
}

/* In cycles, for `groups` products of `rows` each. */
static double cost(const km_tiling *tiling, int64_t groups, int64_t rows, const km_gemm_shape *shape,
                   const km_arch *arch) {
    const int64_t tiles = groups * km_ceil_div(rows, tiling->q) * km_ceil_div(shape->n, tiling->p);
    const int64_t stages = km_ceil_div(shape->k, tiling->k_blocks * KM_CODE_BLOCK_K);
    const double tile = (double)stages * 4 * tiling->k_blocks * cycles_per_step(tiling, shape) +
                        KM_PACKED_TILE_CYCLES + tiling->p * tiling->q / 16.0;
    /* For more than one token the count of groups is a guess, so the last wave is taken as half empty. */
    const double guessed_waves = fmax((double)tiles / arch->sms + 0.5, 1);
    return tile * (groups > 8 ? guessed_waves : (double)km_ceil_div(tiles, arch->sms));
}

/* The cheapest of the tilings with q rows of a, or `best` if that is cheaper still. */
static km_tiling cheaper_with_q(km_tiling best, int q, int64_t groups, int64_t rows,
                                const km_gemm_shape *shape, const km_arch *arch) {
    /* A relay has its K blocks given: as many as its registers hold. */
    static const struct {
        int p, consumers, k_blocks, most_q;
    } kinds[] = {{16, 2, 16, 16},  {32, 2, 8, 32},  {32, 3, 8, 8},   {32, 1, 0, 64},
                 {64, 2, 8, 32},   {64, 3, 8, 8},   {64, 1, 0, 256}, {128, 2, 0, 256},
                 {192, 3, 0, 256}, {256, 2, 0, 16}, {384, 3, 0, 16}};
    for (size_t i = 0; i < KM_COUNT(kinds); i++) {
        km_tiling tiling = {.swap = 1,
                            .p = kinds[i].p,
                            .q = q,
                            .cluster = 1,
                            .consumers = kinds[i].consumers,
                            .k_blocks = kinds[i].k_blocks};
        if (q > kinds[i].most_q || (tiling.p == 16 && shape->activation) ||
            !km_tiling_fit(&tiling, shape, arch))
            continue;
        if (!best.p || cost(&tiling, groups, rows, shape, arch) < cost(&best, groups, rows, shape, arch))
            best = tiling;
    }
    return best;
}

/* A tile is taller than the mean group, so that few groups need a second pass over their weight. Large groups
 * need several anyway, and share their rows evenly among those. */
static km_tiling choose_grouped(const km_gemm_shape *shape, const km_arch *arch) {
    const int64_t busy_groups = km_min(shape->batch, shape->m), mean = shape->m / busy_groups;
    const int q = mean > 256 ? 192 : mean > 64 ? 160 : mean > 2 ? (int)km_max(2 * mean, 16) : 8;
    return cheaper_with_q((km_tiling){0}, q, busy_groups, mean, shape, arch);
}

/* A layer's menu is the best tiling at each power of two of M, and every M takes the best of the menu. */
km_tiling km_tiling_choose_packed(const km_gemm_shape *shape, const km_arch *arch) {
    static const int qs[] = {8, 16, 32, 64, 96, 128, 192, 256};
    if (shape->grouped)
        return choose_grouped(shape, arch);
    km_tiling best = {0};
    for (int i = 0; i < KM_GEMM_MENU; i++) {
        km_tiling on_menu = {0};
        for (size_t j = 0; j < KM_COUNT(qs); j++)
            on_menu = cheaper_with_q(on_menu, qs[j], 1, INT64_C(8) << i, shape, arch);
        if (!best.p || cost(&on_menu, 1, shape->m, shape, arch) < cost(&best, 1, shape->m, shape, arch))
            best = on_menu;
    }
    return best;
}
