/* From a Hopper tiling to its recipe: the template's constants, and its wgmma. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"
#include "ops/wgmma.h"

#include <string.h>

_Static_assert(sizeof(km_hopper_state) <= KM_RECIPE_STATE_BYTES, "a recipe holds the state");

/* The distance between the widths of a packed kernel's wgmma. Only groups' tiles have several. */
static int width_step(const km_tiling *tiling, const km_gemm_shape *shape) {
    const bool several = shape->grouped && !shape->unaligned && !km_tiling_relays(tiling);
    const int step = tiling->q > 32 ? 32 : tiling->q > 16 ? 16 : 8;
    return several && tiling->q % step == 0 ? step : tiling->q;
}

static void write_prelude(const km_recipe *recipe, km_buffer *source) {
    km_hopper_state state;
    memcpy(&state, recipe->state, sizeof state);
    const km_gemm_shape *shape = &state.shape;
    const bool swap = state.tiling.swap;
    km_wgmma widest = {km_tiling_widest(&state.tiling).q, swap ? shape->b : shape->a,
                       swap ? shape->a : shape->b, shape->packing.format != 0};
    if (shape->packing.format)
        for (int i = 0; i < 3 && widest.width > 0; i++, widest.width -= width_step(&state.tiling, shape))
            km_wgmma_write(&widest, 1, source);
    else if (!state.tiling.most_q)
        km_wgmma_write(&widest, 1, source);
    else if (shape->grouped) /* a group's tile may have a single row */
        km_wgmma_write_flexible(widest, 8, 16, source);
    else
        km_wgmma_write_flexible(widest, KM_LEAST_FLEXIBLE_Q, 8, source);
}

void km_tiling_recipe(const km_tiling *tiling, const km_gemm_shape *shape, const km_arch *arch,
                      km_recipe *recipe) {
    const km_tiling widest = km_tiling_widest(tiling);
    const km_shared_layout layout = km_tiling_layout(&widest, shape);
    const km_registers registers = km_tiling_registers(&widest, shape);
    memcpy(recipe->state, &(km_hopper_state){km_hopper_pack, *tiling, *shape}, sizeof(km_hopper_state));
    recipe->template_name = "gemm/hopper/kernel.cuh";
    recipe->entry = "kmint_gemm";
    recipe->write_prelude = write_prelude;
    recipe->block = (km_block){
        .threads = {(uint32_t)(km_producers(shape) + tiling->consumers) * 128, 1, 1},
        .shared_bytes = (uint32_t)layout.bytes,
        .cluster = (uint32_t)tiling->cluster,
        .dependent_launch = shape->grouped || !km_tiling_spread(tiling, shape, arch->sms).starts_late,
    };

    const kmint_constant constants[] = {
        {"SWAP", tiling->swap},
        {"TILE_P", tiling->p},
        {"TILE_Q", widest.q},
        {"FLEXIBLE", tiling->most_q > 0},
        {"CLUSTER", tiling->cluster},
        {"K_BLOCKS", tiling->k_blocks},
        {"STAGES", tiling->stages},
        {"MOST_STAGES", layout.most_stages},
        {"WHOLE_K_BLOCKS", km_whole_k_blocks(shape)},
        {"SCALE_RUN", km_tiling_scale_run(&widest, shape)},
        {"PRODUCERS", km_producers(shape)},
        {"CONSUMERS", tiling->consumers},
        {"MMAS", km_tiling_mmas(tiling)},
        {"PARTIALS", tiling->partials},
        {"RELAY", km_tiling_relays(tiling)},
        {"WIDTH_STEP", shape->packing.format ? width_step(tiling, shape) : 0},
        {"PRODUCER_REGISTERS", registers.producer},
        {"CONSUMER_REGISTERS", registers.consumer},
        {"SUBTILE_Q", km_max(tiling->subtile_q, 0)},
        {"SUBTILE_SWIZZLE", km_tiling_subtile(tiling, shape).swizzle_bytes},
        {"STAGING_BUFFERS", tiling->buffers},
        {"DEFERRED_SUBTILES", km_max(tiling->deferred, 0)},
        {"STAGING_AT", layout.staging_at},
        {"SUBTILE_BYTES", layout.subtile_bytes},
        {"A_SCALES_AT", layout.a_scales_at},
        {"B_SCALES_AT", layout.b_scales_at},
        {"B_SCALES", layout.b_scales},
        {"Q_SCALES_AT", layout.q_scales_at},
        {"Q_BIAS_AT", layout.q_bias_at},
        {"OVERHANGS_AT", layout.overhangs_at},
        {"LANDED_AT", layout.landed_at},
        {"RELAY_AT", layout.relay_at},
        {"BARRIERS_AT", layout.barriers_at},
        {"TILE_LIST_AT", layout.tile_list_at},
        {"LISTED_TILES", layout.listed_tiles},
        {"SCHEDULE_AT", layout.schedule_at},
    };
    km_gemm_define_shape(recipe, shape);
    for (size_t i = 0; i < KM_COUNT(constants); i++)
        km_gemm_define(recipe, constants[i].name, constants[i].value);
}

void km_gemm_choose_hopper(const km_gemm_shape *shape, const km_arch *arch, km_recipe *recipe) {
    km_gemm_shape served = *shape;
    /* FP8's wgmma reads K-major operands only, so other layouts take the unaligned kernel too. */
    if (shape->unaligned || (km_dtype_is_fp8(shape->a) && !(shape->a_k_major && shape->b_k_major))) {
        served.unaligned = served.a_k_major = served.b_k_major = true;
        served.n = served.k = 0;
    }
    const km_tiling tiling = km_tiling_choose(&served, arch);
    km_tiling_recipe(&tiling, &served, arch, recipe);
}
