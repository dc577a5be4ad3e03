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
    /* The tiles of a long K are made narrower, since a last wave of few blocks cannot draw all of DRAM's
     * bandwidth. */
    km_tiling tiling = {
        .swap = 1, .p = shape->k >= KM_LONG_GROUP_K ? 64 : 128, .q = shape->m <= 32 ? 8 : 16, .cluster = 1};
    while (tiling.p > (shape->b_k_major ? 16 : 64) &&
           3 * busy_groups * km_ceil_div(shape->n, tiling.p) < arch->sms)
        tiling.p /= 2;
    if (tiling.p == 64 && shape->k >= KM_LONG_GROUP_K)
        tiling.k_blocks = 4;
    return tiling;
}

km_tiling km_tiling_choose_grouped(const km_gemm_shape *shape, const km_arch *arch) {
    const int64_t busy_groups = km_min(shape->batch, shape->m), mean = shape->m / busy_groups;
    const int flexible_q = mean <= 256 ? 160 : 256;
    km_tiling tiling = {.swap = 1, .p = 128, .q = 64, .cluster = 1};
    if (mean <= 4)
        tiling = narrow_tiling(shape, arch, busy_groups);
    else if (!km_dtype_is_fp8(shape->a))
        tiling.q = tiling.most_q = flexible_q;
    /* With tokens on P, a thread has two of their block scales and not dozens. */
    else if (mean > 32)
        tiling = (km_tiling){.p = shape->gather ? 256 : 192, .q = 128, .cluster = 1};
    if (km_tiling_fit(&tiling, shape, arch))
        return tiling;
    /* This one fits any product. */
    tiling = (km_tiling){.p = 128, .q = 128, .cluster = 1};
    km_tiling_fit(&tiling, shape, arch);
    return tiling;
}
