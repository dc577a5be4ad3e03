/* Which tilings a layer may use, and which of them a problem gets.
 *
 * M is cut into a few ranges, each with a share of the layer's kernels. The tilings that win at sample points
 * of a range form its pool, which is pruned to that share. A problem gets the cheapest that remains. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

#include <math.h>
#include <string.h>

enum { MAX_POOL = 32, MAX_SAMPLES = 80 };

typedef struct range {
    int after, last; /* M */
    int kernels;
} range;

static const range ranges[] = {
    {0, 16, 1}, {16, 32, 1}, {32, 64, 1}, {64, KM_GEMM_LARGEST_M, KM_GEMM_MENU - 3}};

typedef struct menu {
    km_tiling tilings[MAX_POOL];
    int count;
} menu;

static double cost_of(const km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch) {
    return km_tiling_cost(&km_fitted_model, tiling, shape, arch);
}

/* Tall tiles serve no M below them, and narrow ones pay only where they spread a small product over the SMs.
 */
static bool plausible(const km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch) {
    const int64_t area = (int64_t)tiling->p * tiling->q;
    const int64_t share = shape->batch * km_max(shape->m, 8) * shape->n / arch->sms;
    const int64_t rows = (int64_t)km_tile_m(tiling) * tiling->cluster;
    return rows < 2 * km_max(shape->m, 64) + (tiling->cluster == 1) &&
           (tiling->cluster == 1 || km_tile_m(tiling) < shape->m) && area <= km_max(3 * share, 4096) &&
           2 * area >= km_min(share, 64 * km_min(shape->m, 448));
}

/* Which tile is best turns on how M divides into tiles, and tiles into waves. One flexible kernel offers
 * every height, so that a few serve all M about as well as their own kernels would. */
static int most_flexible_q(const km_tiling *tiling, const km_gemm_shape *shape) {
    if (!tiling->swap || tiling->cluster > 1 || tiling->q < KM_LEAST_FLEXIBLE_Q ||
        km_dtype_is_fp8(shape->a) || !shape->a_k_major)
        return 0;
    const int most = tiling->p == 64 ? 240 : tiling->p == 128 ? 256 : tiling->p == 192 ? 192 : 0;
    return tiling->q <= most ? most : 0;
}

int km_tiling_candidates(const km_gemm_shape *shape, const km_arch *arch, km_tiling tilings[KM_MAX_TILINGS]) {
    static const int ps[] = {8, 16, 24, 32, 40, 48, 56, 64, 128, 192, 256};
    int count = 0;
    for (int cluster = 1; cluster <= 2; cluster++)
        for (size_t i = 0; i < KM_COUNT(ps); i++)
            for (int swap = ps[i] < 64; swap <= 1; swap++)
                for (int q = 8; q <= (ps[i] < 64 ? 64 : km_min(256, 384 - ps[i])); q += 8) {
                    km_tiling tiling = {swap, ps[i], q, cluster, .most_q = 0};
                    tiling.most_q = most_flexible_q(&tiling, shape);
                    if ((q <= 144 || q % 16 == 0 || tiling.most_q) && plausible(&tiling, shape, arch))
                        tilings[count++] = tiling;
                }
    return count;
}

static void add(menu *to, const km_tiling *tiling) {
    for (int i = 0; i < to->count; i++)
        if (memcmp(&to->tilings[i], tiling, sizeof *tiling) == 0)
            return;
    to->tilings[to->count++] = *tiling;
}

static void add_winner(menu *pool, const km_gemm_shape *shape, const km_arch *arch) {
    km_tiling candidates[KM_MAX_TILINGS];
    const int count = km_tiling_candidates(shape, arch, candidates);
    const km_tiling *winner = NULL;
    double least = INFINITY;
    for (int i = 0; i < count; i++) {
        if (cost_of(&candidates[i], shape, arch) >= least || !km_tiling_fit(&candidates[i], shape, arch))
            continue;
        const double cost = cost_of(&candidates[i], shape, arch);
        if (cost < least) {
            least = cost;
            winner = &candidates[i];
        }
    }
    if (winner) {
        const km_tiling kernel = km_tiling_widest(winner);
        add(pool, &kernel);
    }
}

/* Returns a tiling's cost. A flexible one is first given its best height for this shape. */
static double cost_at_best_height(km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch) {
    if (!tiling->most_q)
        return cost_of(tiling, shape, arch);
    km_tiling trial = *tiling;
    double least = INFINITY;
    int64_t fewest_tiles = INT64_MAX;
    for (trial.q = KM_LEAST_FLEXIBLE_Q; trial.q <= trial.most_q; trial.q += 8) {
        const int64_t tiles = km_ceil_div(shape->m, trial.q);
        const double cost = tiles < fewest_tiles ? cost_of(&trial, shape, arch) : INFINITY;
        fewest_tiles = tiles;
        if (cost < least) {
            least = cost;
            tiling->q = trial.q;
        }
    }
    return least;
}

/* How much a problem minds taking `cost` where it could take `ideal`. The square guards the worst case. */
static double regret(double cost, double ideal) {
    const double slowdown = cost / ideal - 1;
    return slowdown * (slowdown + 0.1);
}

/* Drops, one by one, the tiling whose loss hurts least. */
static void prune(menu *pool, int keep, double costs[][MAX_POOL], int samples) {
    double ideal[MAX_SAMPLES];
    for (bool whole = true; pool->count > keep; whole = false) {
        double harm[MAX_POOL] = {0};
        for (int at = 0; at < samples; at++) {
            int best = 0;
            double second = INFINITY;
            for (int i = 1; i < pool->count; i++) {
                second = fmin(second, fmax(costs[at][i], costs[at][best]));
                best = costs[at][i] < costs[at][best] ? i : best;
            }
            if (whole)
                ideal[at] = costs[at][best];
            harm[best] += regret(second, ideal[at]) - regret(costs[at][best], ideal[at]);
        }
        int drop = 0;
        for (int i = 1; i < pool->count; i++)
            drop = harm[i] < harm[drop] ? i : drop;
        pool->tilings[drop] = pool->tilings[--pool->count];
        for (int at = 0; at < samples; at++)
            costs[at][drop] = costs[at][pool->count];
    }
}

/* A menu is judged at these M. They are fewer than the buckets, of which the large would outvote the small.
 */
static int64_t sample_after(const km_gemm_shape *shape) {
    const int64_t m = shape->m;
    if (m >= KM_GEMM_LARGEST_M / 2)
        return KM_GEMM_LARGEST_M;
    const int64_t step = m < 16 ? 8 : km_ceil_pow2(m + 1) / (m >= 1024 && m < 4096 ? 32 : 16);
    return km_gemm_m_bucket(shape, m + step);
}

static menu menu_of_range(const range *of, km_gemm_shape shape, const km_arch *arch) {
    int64_t ms[MAX_SAMPLES];
    int samples = 0;
    menu pool = {0};
    for (shape.m = of->after; shape.m < of->last;) {
        shape.m = ms[samples++] = sample_after(&shape);
        if (shape.m * (shape.m <= 2048 ? 8 : 2) % km_ceil_pow2(shape.m) == 0)
            add_winner(&pool, &shape, arch);
    }
    double costs[MAX_SAMPLES][MAX_POOL] = {0};
    for (int at = 0; at < samples; at++) {
        shape.m = ms[at];
        for (int i = 0; i < pool.count; i++)
            costs[at][i] = cost_at_best_height(&pool.tilings[i], &shape, arch);
    }
    prune(&pool, of->kernels, costs, samples);
    return pool;
}

/* A layer's buckets are usually chosen one after another, so each thread remembers its last menu. */
static const menu *menu_of_layer(const km_gemm_shape *shape, const km_arch *arch) {
    static _Thread_local struct {
        km_problem first_bucket;
        const km_arch *arch;
        menu menu;
    } last;
    const range *of = ranges;
    while (of->last < shape->m)
        of++;
    km_gemm_shape first = *shape;
    first.m = of->after + 1;
    const km_problem first_bucket = km_gemm_problem(&first);
    if (last.arch != arch || memcmp(&last.first_bucket, &first_bucket, sizeof first_bucket) != 0) {
        last.first_bucket = first_bucket;
        last.arch = arch;
        last.menu = menu_of_range(of, *shape, arch);
    }
    return &last.menu;
}

/* Open shapes share one menu, whatever their sizes. */
static menu open_menu(const km_gemm_shape *shape, const km_arch *arch) {
    static const km_tiling tilings[] = {
        {1, 32, 16, 1, .most_q = 0},   {1, 64, 16, 1, .most_q = 0},   {0, 64, 64, 1, .most_q = 0},
        {0, 128, 64, 1, .most_q = 0},  {0, 128, 128, 1, .most_q = 0}, {0, 192, 128, 1, .most_q = 0},
        {1, 128, 256, 1, .most_q = 0},
    };
    menu fitting = {0};
    for (size_t i = 0; i < KM_COUNT(tilings); i++) {
        km_tiling tiling = tilings[i];
        if (km_tiling_fit(&tiling, shape, arch))
            add(&fitting, &tiling);
    }
    return fitting;
}

static km_tiling cheapest(const menu *of, const km_gemm_shape *shape, const km_arch *arch) {
    km_tiling best = {0};
    double least = INFINITY;
    for (int i = 0; i < of->count; i++) {
        km_tiling tiling = of->tilings[i];
        const double cost = cost_at_best_height(&tiling, shape, arch);
        if (cost < least) {
            least = cost;
            best = tiling;
        }
    }
    return best;
}

km_tiling km_tiling_choose(const km_gemm_shape *shape, const km_arch *arch) {
    if (shape->unaligned) {
        km_tiling tiling = {
            .p = 64, .q = 64, .cluster = 1, .k_blocks = 2, .stages = 5, .buffers = 1, .partials = 1};
        tiling.subtile_q = km_tiling_out_q(&tiling, shape);
        if (shape->packing.format)
            tiling = (km_tiling){
                .swap = 1, .p = 64, .q = 64, .cluster = 1, .k_blocks = 2, .stages = 5, .subtile_q = -1};
        km_tiling_fit(&tiling, shape, arch);
        return tiling;
    }
    if (shape->packing.format)
        return km_tiling_choose_packed(shape, arch);
    if (shape->grouped)
        return km_tiling_choose_grouped(shape, arch);
    if (!shape->open)
        return cheapest(menu_of_layer(shape, arch), shape, arch);
    const menu open = open_menu(shape, arch);
    return cheapest(&open, shape, arch);
}
