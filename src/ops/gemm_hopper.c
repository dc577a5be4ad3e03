/* From a Hopper tiling to its recipe, and from a call to its launch. */
#include "ops/gemm_hopper.h"

#include "base/dtype.h"
#include "base/util.h"

#include <string.h>

/* Up to this M, all the tiles that need a part of b run together, and L2 need not keep it. */
enum { STREAM_ROWS = 1024 };

typedef struct state {
    km_gemm_packer pack;
    km_tiling tiling;
    kmint_dtype a, b;
    uint8_t input_bytes, output_bytes;
    bool a_k_major, b_k_major, folded, unaligned;
} state;

_Static_assert(sizeof(state) <= KM_RECIPE_STATE_BYTES, "a recipe holds the state");

static state state_of(const km_recipe *recipe) {
    state copy;
    memcpy(&copy, recipe->state, sizeof copy);
    return copy;
}

/* The one wgmma that the kernel uses, with an operand for each accumulator. `access` is "+" or "=". */
static void write_wgmma(const state *s, const char *name, const char *access, km_buffer *source) {
    const bool swap = s->tiling.swap;
    const int sums = s->tiling.q / 2;
    km_buffer_printf(source,
                     "KM_DEVICE void %s(float (&d)[%d], u64 p, u64 q, bool accumulate) {\n"
                     "    asm volatile(\"{ .reg .pred accumulate; setp.ne.b32 accumulate, %%%d, 0;\"\n"
                     "        \"wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {",
                     name, sums, sums + 2, s->tiling.q, 32 / s->input_bytes,
                     km_dtype_name(swap ? s->b : s->a), km_dtype_name(swap ? s->a : s->b));
    for (int i = 0; i < sums; i++)
        km_buffer_printf(source, "%s%%%d", i ? ", " : "", i);
    km_buffer_printf(source, "}, %%%d, %%%d, accumulate, 1, 1", sums, sums + 1);
    if (s->input_bytes == 2)
        km_buffer_printf(source, ", %d, %d", !(swap ? s->b_k_major : s->a_k_major),
                         !(swap ? s->a_k_major : s->b_k_major));
    km_buffer_printf(source, "; }\"\n        : ");
    for (int i = 0; i < sums; i++)
        km_buffer_printf(source, "%s\"%sf\"(d[%d])", i ? ", " : "", access, i);
    km_buffer_printf(source, "\n        : \"l\"(p), \"l\"(q), \"r\"(int(accumulate)));\n}\n");
}

static void write_prelude(const km_recipe *recipe, km_buffer *source) {
    const state s = state_of(recipe);
    write_wgmma(&s, "wgmma", "+", source);
    write_wgmma(&s, "wgmma_into_new", "=", source);
}

/* [batch][1][rows][columns], with contiguous columns. */
static km_tile_map map_of(km_gemm_view view, int batch, int rows, int columns, int bytes) {
    /* The stride of a dimension of size 1 is never used, but must be valid. */
    return (km_tile_map){
        .base = view.data,
        .element_bytes = (uint32_t)bytes,
        .rank = 4,
        .sizes = {(uint64_t)columns, (uint64_t)rows, 1, view.batch_stride ? (uint64_t)batch : 1},
        .strides = {(uint64_t)km_max(view.row_stride * bytes, 16), 128,
                    (uint64_t)km_max(view.batch_stride * bytes, 16)},
        .box = {(uint32_t)(128 / bytes), 1, 1, 1},
        .swizzle_bytes = 128,
    };
}

/* The maps that for_each_box in gemm/hopper/load.cuh describes. */
static km_tile_map operand_map(const state *s, const km_gemm_params *params, km_gemm_view view, int rows,
                               int tile_rows, bool k_major) {
    if (!k_major) {
        view.row_stride = view.column_stride;
        km_tile_map map = map_of(view, params->batch, params->k, rows, s->input_bytes);
        map.box[1] = (uint32_t)s->tiling.pieces * map.box[0];
        return map;
    }
    km_tile_map map = map_of(view, params->batch, rows, params->k, s->input_bytes);
    map.box[1] = (uint32_t)tile_rows;
    if (s->folded) {
        map.sizes[0] = map.box[0];
        map.sizes[2] = (uint64_t)params->k * s->input_bytes / 128;
        map.box[2] = (uint32_t)s->tiling.pieces;
    }
    return map;
}

static km_tile_map output_map(const state *s, const km_gemm_params *params) {
    const uint32_t slab_p = (uint32_t)km_min(s->tiling.p, 64);
    const uint32_t slab_q = (uint32_t)s->tiling.slab_q;
    const uint32_t row_bytes = (s->tiling.swap ? slab_p : slab_q) * s->output_bytes;
    km_tile_map map = map_of(params->out, params->batch, params->m, params->n, s->output_bytes);
    if (row_bytes % 128) {
        map.swizzle_bytes = 0;
        map.box[0] = row_bytes / s->output_bytes;
    }
    map.box[1] = s->tiling.swap ? slab_q : slab_p;
    return map;
}

static void pack(const km_recipe *recipe, int sms, km_call *call) {
    const state s = state_of(recipe);
    const km_tiling *tiling = &s.tiling;
    km_gemm_params *params = km_gemm_params_of(call);
    km_gemm_schedule(params, km_tile_m(tiling) * tiling->cluster_m, km_tile_n(tiling) * tiling->cluster_n);

    const int cluster = tiling->cluster_m * tiling->cluster_n;
    call->grid[0] =
        (uint32_t)(km_min(params->tiles, km_max(sms / cluster, 1) * km_blocks_per_sm(s.unaligned)) * cluster);
    call->grid[1] = call->grid[2] = 1;
    params->prefetch_stages =
        (int)km_min(tiling->prefetch, km_ceil_div((int64_t)params->k * s.input_bytes, tiling->pieces * 128));

    params->stream_b = params->m <= STREAM_ROWS && (params->batch == 1 || params->b.batch_stride);
    const bool trim = s.a_k_major && !s.unaligned;
    params->a_rows = (int)km_min(km_tile_m(tiling), trim ? params->m : INT32_MAX);
    params->last_tile_m = trim ? params->m - params->a_rows : INT32_MAX;

    call->tile_map_count = 0;
    if (s.unaligned) {
        params->out_aligned = false;
        return;
    }
    call->tile_maps[0] = operand_map(&s, params, params->a, params->m, params->a_rows, s.a_k_major);
    call->tile_maps[1] = operand_map(&s, params, params->b, params->n, km_tile_n(tiling), s.b_k_major);
    call->tile_map_count = 2;
    if (params->out_aligned && tiling->slab_q > 0)
        call->tile_maps[call->tile_map_count++] = output_map(&s, params);
}

void km_tiling_recipe(const km_tiling *tiling, const km_gemm_shape *shape, km_recipe *recipe) {
    const int input_bytes = km_dtype_bytes(shape->a);
    const state s = {
        .pack = pack,
        .tiling = *tiling,
        .a = shape->a,
        .b = shape->b,
        .input_bytes = (uint8_t)input_bytes,
        .output_bytes = (uint8_t)km_dtype_bytes(shape->out),
        .a_k_major = shape->a_k_major,
        .b_k_major = shape->b_k_major,
        .folded = shape->k > 0 && shape->k * input_bytes % 128 == 0,
        .unaligned = shape->unaligned,
    };
    memcpy(recipe->state, &s, sizeof s);
    recipe->template_name = "gemm/hopper/kernel.cuh";
    recipe->entry = "kmint_gemm";
    recipe->write_prelude = write_prelude;
    recipe->block = (km_block){
        .threads = {(uint32_t)(tiling->groups + (shape->unaligned ? 2 : 1)) * 128, 1, 1},
        .shared_bytes = (uint32_t)km_tiling_shared_bytes(tiling, shape),
        .cluster = (uint32_t)(tiling->cluster_m * tiling->cluster_n),
        .dependent_launch = true,
    };

    const km_registers registers = km_tiling_registers(tiling, shape);
    km_gemm_define_shape(recipe, shape);
    km_gemm_define(recipe, "FOLDED", s.folded);
    km_gemm_define(recipe, "SWAP", tiling->swap);
    km_gemm_define(recipe, "TILE_P", tiling->p);
    km_gemm_define(recipe, "TILE_Q", tiling->q);
    km_gemm_define(recipe, "CLUSTER_M", tiling->cluster_m);
    km_gemm_define(recipe, "CLUSTER_N", tiling->cluster_n);
    km_gemm_define(recipe, "GROUPS", tiling->groups);
    km_gemm_define(recipe, "MMAS", km_tiling_mmas(tiling));
    km_gemm_define(recipe, "PIECES", tiling->pieces);
    km_gemm_define(recipe, "PARTIALS", tiling->partials);
    km_gemm_define(recipe, "STAGES", tiling->stages);
    km_gemm_define(recipe, "SLAB_Q", km_max(tiling->slab_q, 0));
    km_gemm_define(recipe, "SLOTS", tiling->slots);
    km_gemm_define(recipe, "SHARED_BYTES", recipe->block.shared_bytes);
    km_gemm_define(recipe, "BLOCKS_PER_SM", km_blocks_per_sm(shape->unaligned));

    km_gemm_define(recipe, "LOAD_WARPS", tiling->copiers ? tiling->copiers : 3);
    km_gemm_define(recipe, "LOADER_REGISTERS", registers.loader);
    km_gemm_define(recipe, "GROUP_REGISTERS", registers.group);
}

kmint_status km_gemm_choose_hopper(const km_gemm_shape *shape, const km_arch *arch, km_recipe *recipe) {
    km_gemm_shape served = *shape;
    /* FP8's wgmma reads K-major operands only, so other layouts are gathered, as unaligned ones are. */
    if (shape->unaligned || (km_dtype_is_fp8(shape->a) && !(shape->a_k_major && shape->b_k_major))) {
        served.unaligned = served.a_k_major = served.b_k_major = true;
        served.n = served.k = 0;
    }
    const km_tiling tiling = km_tiling_choose(&served, arch);
    km_tiling_recipe(&tiling, &served, recipe);
    return KMINT_OK;
}
