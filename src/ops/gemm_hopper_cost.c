/* A model of how long a tiling takes on Hopper. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm_hopper.h"

#include <math.h>

double km_tiling_cost(const km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch) {
    const int cluster = tiling->cluster_m * tiling->cluster_n;
    const int64_t tiles = shape->batch * km_ceil_div(shape->m, km_tile_m(tiling) * tiling->cluster_m) *
                          km_ceil_div(shape->n, km_tile_n(tiling) * tiling->cluster_n) * cluster;
    const double waves = (double)km_ceil_div(tiles, arch->sms);
    const double steps = (double)(shape->k ? shape->k : 1024) * km_dtype_bytes(shape->a) / 32;
    const double instructions = tiling->groups * km_tiling_mmas(tiling);
    const double multiply = instructions * fmax(tiling->q / 2.0, 16 + tiling->q / 4.0);
    const double rows =
        (double)km_tile_m(tiling) / tiling->cluster_n + (double)km_tile_n(tiling) / tiling->cluster_m;
    const double load = fmax(rows * 0.8, (tiling->p + tiling->q) * 0.55);
    const double tile =
        steps * (fmax(multiply, load) + 0.15 * fmin(multiply, load)) + tiling->p * tiling->q / 24.0 + 200;
    const double memory = (double)(shape->batch * shape->n) * steps * 32 / 4.3e6;
    const double work = waves * tile / 1700;
    return (cluster > 1 ? 1.9 : 1.5) + fmax(memory, work) + 0.1 * fmin(memory, work);
}
