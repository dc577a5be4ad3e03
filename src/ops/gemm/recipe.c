/* What every GEMM recipe holds, whichever template it names. */
#include "base/util.h"
#include "ops/gemm/gemm.h"

void km_gemm_define(km_recipe *recipe, const char *name, int64_t value) {
    kmint_constant *next = recipe->constants;
    while (next->name)
        next++;
    *next = (kmint_constant){name, value};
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
}

static km_divisor divisor_of(unsigned value) {
    if (value <= 1)
        return (km_divisor){1, 1, 0};
    const unsigned shift = 63 - (unsigned)__builtin_clz(value - 1);
    return (km_divisor){value, (unsigned)(((UINT64_C(1) << shift) + value - 1) / value), shift};
}

void km_gemm_schedule(km_gemm_params *params, int tile_m, int tile_n, bool across_first) {
    const unsigned tiles_m = (unsigned)km_ceil_div(params->m, tile_m);
    const unsigned tiles_n = (unsigned)km_ceil_div(params->n, tile_n);
    const unsigned group_m = across_first ? 1
                             : params->m <= KM_GEMM_GROUP_ROWS
                                 ? tiles_m
                                 : (unsigned)km_ceil_div(KM_GEMM_GROUP_ROWS, tile_m);
    params->tiles_m = tiles_m;
    params->tiles_n = tiles_n;
    params->tiles = tiles_m * tiles_n * (unsigned)params->batch;
    params->per_batch = divisor_of(tiles_m * tiles_n);
    params->per_group = divisor_of(group_m * tiles_n);
    params->group_m = divisor_of(group_m);
    params->last_group_m = divisor_of(tiles_m % group_m);
}
