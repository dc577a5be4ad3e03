/* The layout of the Hopper GEMM's shared memory. The kernel gets it as constants. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

enum { BARRIER_BYTES = 8, PACKET_BYTES = 16, TILE_BYTES = 16, SWIZZLE_ALIGNMENT = 1024 };

int km_tiling_scale_run(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int columns = km_tile_n(tiling) / km_gemm_branches(shape);
    return (int)km_min(columns & -columns, KM_FP8_BLOCK / (km_gemm_alternates(shape) ? 2 : 1));
}

km_subtile km_tiling_subtile(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int along_p = (int)km_min(tiling->p, 64), along_q = (int)km_max(tiling->subtile_q, 0);
    const int columns = tiling->swap ? along_p / km_gemm_branches(shape) : along_q;
    const int row_bytes = columns * km_dtype_bytes(shape->out);
    const int swizzle_bytes = row_bytes % 128 == 0 ? 128 : row_bytes % 64 == 0 && shape->activation ? 64 : 0;
    return (km_subtile){tiling->swap ? along_q : along_p, columns, swizzle_bytes};
}

int km_tiling_stage_bytes(const km_tiling *tiling, const km_gemm_shape *shape) {
    if (!shape->packing.format)
        return (tiling->p + tiling->q) * tiling->k_blocks * 128;
    const int k = tiling->k_blocks * KM_CODE_BLOCK_K;
    const int64_t of_b = tiling->p / 8 * (km_code_bytes(k) + km_scale_bytes(shape->packing, k));
    return (int)km_round_up(of_b, SWIZZLE_ALIGNMENT) + tiling->q * tiling->k_blocks * 128;
}

/* Returns where the next `bytes` start. */
static int take(int *used, int bytes) {
    *used += bytes;
    return *used - bytes;
}

km_shared_layout km_tiling_layout(const km_tiling *tiling, const km_gemm_shape *shape) {
    const int rows = tiling->p + tiling->q,
              ring_bytes = tiling->stages * km_tiling_stage_bytes(tiling, shape);
    const int scaled_k_blocks = shape->scaling == KM_SCALING_BLOCK ? tiling->stages * tiling->k_blocks : 0;
    const int along_q_bytes = tiling->consumers * tiling->q * (int)sizeof(float);
    const km_subtile subtile = km_tiling_subtile(tiling, shape);
    const bool cuts_ring = tiling->most_q && !shape->grouped;

    km_shared_layout layout = {
        .subtile_bytes = (int)km_round_up(
            (int64_t)subtile.rows * subtile.columns * km_dtype_bytes(shape->out), SWIZZLE_ALIGNMENT),
        .b_scales = (int)km_round_up(km_tile_n(tiling) / km_tiling_scale_run(tiling, shape), 2),
        .listed_tiles = shape->grouped ? KM_LISTED_TILES : 0,
        .most_stages = cuts_ring ? tiling->stages * rows / (tiling->p + KM_LEAST_FLEXIBLE_Q) : tiling->stages,
    };
    int used = ring_bytes;
    layout.staging_at = take(&used, tiling->consumers * tiling->buffers * layout.subtile_bytes);
    const int unaligned_stages = shape->unaligned ? tiling->stages : 0;
    layout.overhangs_at = take(&used, unaligned_stages * rows * tiling->k_blocks * PACKET_BYTES);
    layout.landed_at = take(&used, (int)km_round_up(unaligned_stages, 2) * BARRIER_BYTES);
    layout.relay_at = take(&used, km_tiling_relays(tiling) ? 64 * tiling->q * (int)sizeof(float) : 0);
    layout.a_scales_at = take(&used, scaled_k_blocks * km_tile_m(tiling) * (int)sizeof(float));
    layout.b_scales_at = take(&used, scaled_k_blocks * layout.b_scales * (int)sizeof(float));
    layout.q_scales_at = take(&used, shape->scaling == KM_SCALING_OUTER ? along_q_bytes : 0);
    layout.q_bias_at = take(&used, along_q_bytes);
    layout.barriers_at = take(&used, layout.most_stages * 2 * BARRIER_BYTES);
    used = (int)km_round_up(used, shape->grouped ? TILE_BYTES : 1);
    layout.tile_list_at = take(&used, layout.listed_tiles * TILE_BYTES);
    layout.schedule_at = take(&used, km_gemm_table_bytes(shape));

    /* wgmma reads 64 rows of an unpacked P whatever the tile has, and a flexible kernel's may be up to 32
     * rows wider than its tile. In the last stage, both run past the ring. */
    const int covered_p = tiling->consumers * km_tiling_mmas(tiling) * 64;
    const int rows_beyond = cuts_ring ? 32 : covered_p - tiling->p - tiling->q * tiling->k_blocks;
    layout.bytes = (int)km_max(used, ring_bytes + (shape->packing.format ? 0 : rows_beyond * 128));
    return layout;
}
