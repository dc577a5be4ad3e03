/* The tiling of a grouped product on Hopper.
 *
 * The host knows only the mean count of rows in a group. Up to a hundred or so, the time is that of reading
 * the weights, so a tile may be much taller than the mean: it loads only the rows that it has, and a busy
 * group then needs no second pass over its weight. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

/* A few tokens take wgmma's narrow side. */
static km_tiling narrow_tiling(const km_gemm_shape *shape, const km_arch *arch, int64_t busy_groups) {
    /* One token's few tiles are best spread over a third of the SMs, which leaves the next kernel room to
     * start. More tokens take several waves, and the last of those is short only if tiles are. */
    const bool long_k = shape->k >= KM_LONG_GROUP_K;
    const bool small = shape->k <= KM_SHORT_GROUP_K || (long_k && km_dtype_is_fp8(shape->a));
    km_tiling tiling = {.swap = 1,
                        .p = shape->m <= 8 ? 256
                             : small       ? 64
                                           : 128,
                        .q = shape->m <= 32 ? 8 : 16,
                        .cluster = 1};
    while (tiling.p > (shape->b_k_major ? 16 : 64) &&
           3 * busy_groups * km_ceil_div(shape->n, tiling.p) < arch->sms)
        tiling.p /= 2;
    if (tiling.p == 64 && long_k)
        tiling.k_blocks = 4;
    return tiling;
}

/* With tokens on P, a thread has two of their block scales and not dozens. A taller tile serves where groups
 * would otherwise just spill into a second one. A gathering producer leaves too few registers for three
 * consumers, or for the widest tile. */
static km_tiling tall_fp8_tiling(const km_gemm_shape *shape, int64_t mean) {
    if (mean == 128)
        return (km_tiling){.p = shape->gather ? 256 : 192, .q = 128, .cluster = 1};
    return (km_tiling){.p = 128, .q = shape->gather ? 128 : 192, .cluster = 1};
}

km_tiling km_tiling_choose_grouped(const km_gemm_shape *shape, const km_arch *arch) {
    const int64_t busy_groups = km_min(shape->batch, shape->m), mean = shape->m / busy_groups;
    const int flexible_q = mean <= 256 ? 160 : 256;
    km_tiling tiling = {.swap = 1, .p = 128, .q = 64, .cluster = 1};
    if (mean <= 4)
        tiling = narrow_tiling(shape, arch, busy_groups);
    else if (!km_dtype_is_fp8(shape->a))
        tiling.q = tiling.most_q = flexible_q;
    else if (mean > 32)
        tiling = tall_fp8_tiling(shape, mean);
    if (km_tiling_fit(&tiling, shape, arch))
        return tiling;
    /* This one fits any product. */
    tiling = (km_tiling){.p = 128, .q = 128, .cluster = 1};
    km_tiling_fit(&tiling, shape, arch);
    return tiling;
}
