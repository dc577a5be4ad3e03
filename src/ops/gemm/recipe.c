/* What every GEMM recipe holds, whichever template it names. */
#include "base/dtype.h"
#include "base/error.h"
#include "base/util.h"
#include "ops/gemm/gemm.h"

#include <string.h>

kmint_status km_gemm_choose(const km_gemm_shape *shape, const km_arch *arch, km_recipe *recipe) {
    if (arch->vendor == KM_NVIDIA && km_dtype_is_fnuz(shape->a))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "gemm: a is %s; on %s, FP8 must be e4m3 or e5m2",
                       km_dtype_name(shape->a), arch->name);
    if (arch->matrix_unit == KM_WGMMA && shape->a != KMINT_F32)
        return km_gemm_choose_hopper(shape, arch, recipe);
    return km_gemm_choose_portable(shape, arch, recipe);
}

void km_gemm_pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    km_gemm_packer packer = NULL;
    memcpy((void *)&packer, recipe->state, sizeof packer);
    packer(recipe, capacity.sms, call);
}

void km_gemm_define(km_recipe *recipe, const char *name, int64_t value) {
    kmint_constant *next = recipe->constants;
    while (next->name)
        next++;
    *next = (kmint_constant){name, value};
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
    km_gemm_define(recipe, "B_DTYPE", shape->b);
    km_gemm_define(recipe, "OUT_DTYPE", shape->out);
    km_gemm_define(recipe, "SCALING", shape->scaling);
    km_gemm_define(recipe, "SHAPE_N", open ? 0 : shape->n);
    km_gemm_define(recipe, "SHAPE_K", open ? 0 : shape->k);
    km_gemm_define(recipe, "A_K_MAJOR", shape->a_k_major || shape->unaligned);
    km_gemm_define(recipe, "B_K_MAJOR", shape->b_k_major || shape->unaligned);
    km_gemm_define(recipe, "UNALIGNED", shape->unaligned);
    km_gemm_define(recipe, "MAX_GROUPS", max_groups(shape));
    km_gemm_define(recipe, "GATHER", shape->gather);
    km_gemm_define(recipe, "ACTIVATION", shape->activation);
}

static km_divisor divisor_of(unsigned value) {
    if (value <= 1)
        return (km_divisor){1, 1, 0};
    const unsigned shift = 63 - (unsigned)__builtin_clz(value - 1);
    return (km_divisor){value, (unsigned)(((UINT64_C(1) << shift) + value - 1) / value), shift};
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
    params->per_batch = divisor_of(tiles_m * tiles_n);
    params->per_band = divisor_of(band_m * tiles_n);
    params->band_m = divisor_of(band_m);
    params->last_band_m = divisor_of(tiles_m % band_m);
}

void km_gemm_schedule_grouped(km_gemm_params *params, int tile_m, int tile_n) {
    /* With offsets, each group that has a row can start one tile more than the rows alone would fill. */
    const int64_t starters = km_min(params->batch, params->m);
    const int64_t tiles_m = params->groups_have_offsets ? starters + (params->m - starters) / tile_m
                                                        : params->batch * km_ceil_div(params->m, tile_m);
    params->tiles_n = (unsigned)km_ceil_div(params->n, tile_n);
    params->tiles = (unsigned)tiles_m * params->tiles_n;
}
