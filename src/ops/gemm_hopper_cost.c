/* A model of how long a tiling takes on Hopper. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm_hopper.h"

#include <math.h>

double km_tiling_cost(const km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch) {
    const int cluster = tiling->cluster_m * tiling->cluster_n;
    const int64_t tiles = shape->batch * km_ceil_div(shape->m, km_tile_m(tiling) * tiling->cluster_m) *
                          km_ceil_div(shape->n, km_tile_n(tiling) * tiling->cluster_n) * cluster;
    const double waves = (double)km_ceil_div(tiles, km_usable_sms(arch->sms, cluster));
    const double steps = (double)(shape->k ? shape->k : 1024) * km_dtype_bytes(shape->a) / 32;
    const double instructions = tiling->groups * km_tiling_mmas(tiling);
    const double tile_m = (double)km_min(km_tile_m(tiling), shape->m);
    const double multiply = waves * steps * instructions * fmax(tiling->q / 2.0, 17 + tiling->q / 4.0) / 1750;
    const double receive = waves * steps * 32 * (tile_m + km_tile_n(tiling)) / 115e3;
    const double l2 = (double)tiles * steps * 32 *
                      (tile_m / tiling->cluster_n + (double)km_tile_n(tiling) / tiling->cluster_m) / 10e6;
    const double memory = (double)(shape->batch * shape->n) * steps * 32 / 4.4e6;
    const double stream = sqrt(sqrt(sqrt(pow(multiply, 8) + pow(receive, 8) + pow(l2, 8) + pow(memory, 8))));
    return 1.5 + stream + waves * (tiling->p * tiling->q / 24.0 + 200) / 1750;
}
