/* The tiling of a grouped product on Hopper. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

km_tiling km_tiling_choose_grouped(const km_gemm_shape *shape, const km_arch *arch) {
    const int64_t busy = km_min(shape->batch, shape->m), mean = shape->m / busy;
    const bool fp8 = km_dtype_is_fp8(shape->a);
    km_tiling tiling = {.swap = 1, .p = 128, .q = mean <= 4 ? 16 : mean <= 16 ? 32 : 64, .cluster = 1};
    if (mean > 32)
        tiling = fp8 ? (km_tiling){0, 192, 128, 1, .most_q = 0} : (km_tiling){1, 256, 160, 1, .most_q = 160};
    while (tiling.swap && tiling.p > (shape->b_k_major ? 16 : 64) &&
           busy * km_ceil_div(shape->n, tiling.p) * 10 < arch->sms * 9)
        tiling.p /= 2;
    km_tiling fitted = tiling;
    if (km_tiling_fit(&fitted, shape, arch))
        return fitted;
    fitted = (km_tiling){0, 128, 128, 1, .most_q = 0};
    km_tiling_fit(&fitted, shape, arch);
    return fitted;
}
