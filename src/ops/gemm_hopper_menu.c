/* Which tilings a layer may use, and which of them a problem gets. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm_hopper.h"

int km_tiling_candidates(const km_gemm_shape *shape, const km_arch *arch, km_tiling tilings[KM_MAX_TILINGS]) {
    static const int ps[] = {8, 16, 24, 32, 40, 48, 56, 64, 128, 192, 256};
    static const int clusters[][2] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}};
    int count = 0;
    for (int variant = 0; variant < 8; variant++)
        for (size_t i = 0; i < KM_COUNT(ps); i++)
            for (int q = 8; q <= 256; q += q < 16 ? 8 : 16) {
                km_tiling tiling = {.swap = variant % 2,
                                    .p = ps[i],
                                    .q = q,
                                    .cluster_m = clusters[variant / 2][0],
                                    .cluster_n = clusters[variant / 2][1],
                                    .blocks = 1};
                if (tiling.p < 64 && (!tiling.swap || q > 64))
                    continue;
                if (shape->open && (variant > 1 || tiling.swap != (q < 64) || tiling.p < 64 ||
                                    tiling.p > 128 || (q & (q - 1)) || q == 8 || q == 32))
                    continue;
                if (km_tiling_fit(&tiling, shape, arch))
                    tilings[count++] = tiling;
            }
    return count;
}

km_tiling km_tiling_choose(const km_gemm_shape *shape, const km_arch *arch) {
    if (shape->unaligned) {
        km_tiling tiling = {.p = 128,
                            .q = km_dtype_is_fp8(shape->a) ? 64 : 128,
                            .cluster_m = 1,
                            .cluster_n = 1,
                            .blocks = 1,
                            .pieces = 1,
                            .stages = 4};
        km_tiling_fit(&tiling, shape, arch);
        return tiling;
    }
    km_gemm_shape anchor = *shape;
    anchor.m = km_min(km_ceil_pow2(shape->m), 8192);
    km_tiling tilings[KM_MAX_TILINGS];
    const int count = km_tiling_candidates(&anchor, arch, tilings);
    int best = 0;
    double least = 1e300;
    for (int i = 0; i < count; i++) {
        const double cost = km_tiling_cost(&tilings[i], &anchor, arch);
        if (cost < least) {
            least = cost;
            best = i;
        }
    }
    return tilings[best];
}
