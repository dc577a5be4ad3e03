/* What every GEMM recipe holds, whichever template it names. */
#include "base/util.h"
#include "ops/gemm/gemm.h"

#include <string.h>

void km_gemm_define(km_recipe *recipe, const char *name, int64_t value) {
    kmint_constant *next = recipe->constants;
    while (next->name)
        next++;
    *next = (kmint_constant){name, value};
}

void km_gemm_define_packing(km_recipe *recipe, km_packing packing) {
    km_gemm_define(recipe, "B_FORMAT", packing.format);
    if (packing.format) {
        km_gemm_define(recipe, "B_GROUP", packing.group);
        km_gemm_define(recipe, "B_GROUP_BYTES", km_group_bytes(packing));
    }
}

static int64_t max_groups(const km_gemm_shape *shape) {
    return !shape->grouped ? 0 : shape->open || shape->unaligned ? KM_GEMM_MAX_GROUPS : shape->batch;
}

int km_gemm_table_bytes(const km_gemm_shape *shape) {
    return shape->grouped ? (int)((size_t)(max_groups(shape) + 1) * sizeof(km_group_start)) : 0;
}

void km_gemm_define_shape(km_recipe *recipe, const km_gemm_shape *shape) {
    const bool open = shape->open || shape->unaligned;
    km_gemm_define(recipe, "A_DTYPE", shape->a);
    km_gemm_define(recipe, "A_BITS", 8 * km_dtype_bytes(shape->a));
    km_gemm_define(recipe, "A_SCALING", shape->scaling);
    km_gemm_define(recipe, "B_DTYPE", shape->b);
    km_gemm_define(recipe, "B_BITS", shape->packing.format ? 4 : 8 * km_dtype_bytes(shape->b));
    km_gemm_define(recipe, "B_SCALING",
                   shape->packing.format == KMINT_WEIGHT_NVFP4 ? KM_SCALING_OUTER : shape->scaling);
    km_gemm_define_packing(recipe, shape->packing);
    km_gemm_define(recipe, "OUT_DTYPE", shape->out);
    km_gemm_define(recipe, "SHAPE_N", open ? 0 : shape->n);
    km_gemm_define(recipe, "SHAPE_K", open ? 0 : shape->k);
    km_gemm_define(recipe, "A_K_MAJOR", shape->a_k_major || shape->unaligned);
    km_gemm_define(recipe, "B_K_MAJOR", shape->b_k_major || shape->unaligned);
    km_gemm_define(recipe, "UNALIGNED", shape->unaligned);
    km_gemm_define(recipe, "MAX_GROUPS", max_groups(shape));
    km_gemm_define(recipe, "GATHER", shape->gather);
    km_gemm_define(recipe, "PATCHES", shape->patches);
    km_gemm_define(recipe, "ACTIVATION", shape->activation);
}

void km_gemm_pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    km_gemm_packer packer = NULL;
    memcpy((void *)&packer, recipe->state, sizeof packer);
    packer(recipe, capacity.sms, call);
}

void km_gemm_schedule_dense(km_gemm_params *params, int tile_m, int tile_n, bool across_first) {
    const unsigned tiles_m = (unsigned)km_ceil_div(params->m, tile_m);
    const unsigned tiles_n = (unsigned)km_ceil_div(params->n, tile_n);
    const unsigned band_m = across_first ? 1
                            : params->m <= KM_GEMM_BAND_ROWS
                                ? tiles_m
                                : (unsigned)km_ceil_div(KM_GEMM_BAND_ROWS, tile_m);
    params->tiles_m = tiles_m;
    params->tiles_n = tiles_n;
    params->tiles = tiles_m * tiles_n * (unsigned)params->batch;
    params->per_batch = km_divisor_of(tiles_m * tiles_n);
    params->per_band = km_divisor_of(band_m * tiles_n);
    params->band_m = km_divisor_of(band_m);
    params->last_band_m = km_divisor_of(tiles_m % band_m);
}

void km_gemm_schedule_grouped(km_gemm_params *params, int tile_m, int tile_n) {
    /* With offsets, each group that has a row can start one tile more than the rows alone would fill. */
    const int64_t busy_groups = km_min(params->batch, params->m);
    const int64_t tiles_m = params->groups_have_offsets ? busy_groups + (params->m - busy_groups) / tile_m
                                                        : params->batch * km_ceil_div(params->m, tile_m);
    params->tiles_n = (unsigned)km_ceil_div(params->n, tile_n);
    params->tiles = (unsigned)tiles_m * params->tiles_n;
}
