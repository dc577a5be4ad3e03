/* From a call and its Hopper tiling to a launch. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

#include <string.h>

/* The largest power of two that divides both. */
static int common_power(int x, int y) {
    return (x | y) & -(x | y);
}

static void pack_dense(const km_tiling *tiling, const km_gemm_shape *shape, int sms, km_gemm_params *params) {
    const km_gemm_shape sizes = {params->batch, params->m,     params->n,
                                 params->k,     .a = shape->a, .packing = shape->packing};
    const km_spread spread = km_tiling_spread(tiling, &sizes, sms);
    km_gemm_schedule_dense(params, km_tile_m(tiling) * tiling->cluster, km_tile_n(tiling),
                           spread.across_first);
    const int64_t out_bytes =
        (int64_t)params->batch * params->m * params->n / km_gemm_branches(shape) * km_dtype_bytes(shape->out);
    params->stream_b = params->m <= KM_STREAMING_ROWS && out_bytes <= KM_STREAMING_OUTPUT_BYTES &&
                       (params->batch == 1 || params->b.batch_stride);

    const bool trims = shape->a_k_major && !shape->unaligned;
    params->a_box_rows = (int)km_min(km_tile_m(tiling), trims ? params->m : INT32_MAX);
    params->last_tile_m = trims ? params->m - params->a_box_rows : INT32_MAX;
    if (tiling->most_q) {
        params->tile_m = tiling->q;
        params->ring_stages = tiling->stages * (tiling->p + tiling->most_q) / (tiling->p + tiling->q);
        params->out_box_rows = common_power(tiling->q, tiling->subtile_q);
    }
}

static void pack_grouped(const km_tiling *tiling, const km_gemm_shape *shape, km_gemm_params *params) {
    const int height = km_tile_m(tiling);
    km_gemm_schedule_grouped(params, height, km_tile_n(tiling));
    params->even_tiles = tiling->swap;
    params->stream_b = shape->m <= shape->batch * KM_STREAMING_GROUP_ROWS;
    params->a_box_rows = (int)km_min(tiling->k_blocks > 1 ? height : common_power(height, KM_GROUP_BOX_ROWS),
                                     params->choices.experts ? 1 : params->m);
}

void km_hopper_pack(const km_recipe *recipe, int sms, km_call *call) {
    km_hopper_state state;
    memcpy(&state, recipe->state, sizeof state);
    const km_tiling *tiling = &state.tiling;
    const km_gemm_shape *shape = &state.shape;
    km_gemm_params *params = km_gemm_params_of(call);

    params->out_box_rows = km_tiling_subtile(tiling, shape).rows;
    params->prefetch_stages = (int)km_min(
        tiling->prefetch, km_ceil_div((int64_t)params->k * km_dtype_bytes(shape->a), tiling->k_blocks * 128));
    if (shape->grouped)
        pack_grouped(tiling, shape, params);
    else
        pack_dense(tiling, shape, sms, params);

    int64_t clusters = km_min(params->tiles, km_max(sms / tiling->cluster, 1));
    /* A last wave of few blocks could not draw all of DRAM's bandwidth. */
    if (clusters > 1 && !shape->grouped && params->m <= KM_BALANCED_ROWS && params->batch == 1)
        clusters = km_ceil_div(params->tiles, km_ceil_div(params->tiles, clusters));
    call->grid[0] = (uint32_t)(clusters * tiling->cluster);
    call->grid[1] = call->grid[2] = 1;
    km_hopper_tensor_maps(tiling, shape, call);
}
