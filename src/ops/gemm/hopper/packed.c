/* The tiling of a product with a packed b on Hopper. */
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

km_tiling km_tiling_choose_packed(const km_gemm_shape *shape, const km_arch *arch) {
    const int64_t busy = shape->grouped ? km_min(shape->batch, shape->m) : 1;
    const int64_t rows = shape->grouped ? 2 * shape->m / busy : shape->m;
    km_tiling tiling = {
        .swap = 1, .p = 128, .q = (int)km_min(km_max(km_ceil_pow2(rows), 8), 256), .cluster = 1};
    const int narrowest = shape->activation || tiling.q > 32 ? 64 : 32;
    while (tiling.p > narrowest &&
           busy * km_ceil_div(shape->n, tiling.p / 2) * km_ceil_div(rows, tiling.q) <= arch->sms)
        tiling.p /= 2;
    km_tiling_fit(&tiling, shape, arch);
    return tiling;
}
