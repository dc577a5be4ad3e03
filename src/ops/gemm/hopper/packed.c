/* The tiling of a product with a packed b on Hopper. Expanding b bounds most such products, which cost.c does
 * not model, so they have a smaller model of their own. tuning.h explains its constants. */
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

#include <math.h>

/* One SM's cycles for 16 of K. */
static double cycles_per_step(const km_tiling *tiling) {
    const double expanding = KM_EXPANDING_CYCLES * (tiling->p < 64 ? 0.6 : 1);
    const double wgmma = fmax(tiling->q / 2.0, KM_NARROWEST_WGMMA_CYCLES);
    if (km_tiling_relays(tiling))
        return expanding + wgmma;
    if (tiling->consumers == 1)
        return expanding + wgmma + KM_LONE_CONSUMER_CYCLES;
    /* One consumer expands during another's wgmma, but only a wide one leaves it the time. */
    const double narrow = expanding + KM_NARROWEST_WGMMA_CYCLES;
    return tiling->consumers * sqrt(narrow * narrow + tiling->q * tiling->q / 4.0);
}

/* In cycles, for `groups` products of `rows` each. */
static double cost(const km_tiling *tiling, int64_t groups, int64_t rows, const km_gemm_shape *shape,
                   const km_arch *arch) {
    const int64_t tiles = groups * km_ceil_div(rows, tiling->q) * km_ceil_div(shape->n, tiling->p);
    const int64_t stages = km_ceil_div(shape->k, tiling->k_blocks * KM_CODE_BLOCK_K);
    const double tile =
        (double)stages * (4 * tiling->k_blocks * cycles_per_step(tiling) + KM_PACKED_STAGE_CYCLES) +
        KM_PACKED_TILE_CYCLES + tiling->p * tiling->q / 16.0;
    return (double)km_ceil_div(tiles, arch->sms) * tile;
}

/* The cheapest of the tilings with q rows of a, or `best` if that is cheaper still. */
static km_tiling cheaper_with_q(km_tiling best, int q, int64_t groups, int64_t rows,
                                const km_gemm_shape *shape, const km_arch *arch) {
    static const km_tiling kinds[] = {{.p = 32, .consumers = 2, .k_blocks = 8},
                                      {.p = 32, .consumers = 1},
                                      {.p = 64, .consumers = 2, .k_blocks = 8},
                                      {.p = 64, .consumers = 1},
                                      {.p = 128, .consumers = 2},
                                      {.p = 192, .consumers = 3}};
    for (size_t i = 0; i < KM_COUNT(kinds); i++) {
        km_tiling tiling = kinds[i];
        tiling.swap = tiling.cluster = 1;
        tiling.q = q;
        if ((tiling.p < 64 && (shape->activation || q > 64)) || (km_tiling_relays(&tiling) && q > 32) ||
            !km_tiling_fit(&tiling, shape, arch))
            continue;
        if (!best.p || cost(&tiling, groups, rows, shape, arch) < cost(&best, groups, rows, shape, arch))
            best = tiling;
    }
    return best;
}

/* A tile is taller than the mean group, so that few groups need a second pass over their weight. */
static km_tiling choose_grouped(const km_gemm_shape *shape, const km_arch *arch) {
    const int64_t busy_groups = km_min(shape->batch, shape->m), mean = shape->m / busy_groups;
    const int q = mean == 128 ? 160 : (int)km_min(km_max(2 * mean, 8), 256);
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
