/* From a Hopper tiling to its recipe, and from a call to its launch. */
#include "ops/gemm/hopper/tiling.h"

#include "base/dtype.h"
#include "base/util.h"

#include <stdio.h>
#include <string.h>

/* Up to this M, all the tiles that need a part of b run together, and L2 need not keep it. */
enum { STREAM_ROWS = 1024 };

/* A block that loads this much runs for some 8 microseconds or more. */
enum { LONG_BLOCK_BYTES = 600000 };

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

static int least_q(const km_tiling *tiling) {
    return tiling->most_q ? KM_LEAST_FLEXIBLE_Q : tiling->q;
}

static void write_widths(const km_tiling *tiling, int step, km_buffer *source) {
    const int most = km_tiling_widest(tiling).q;
    char operands[sizeof ",%127" * 128];
    int ends[128];
    for (int i = 0, length = 0; i < most / 2; i++)
        ends[i] = length += sprintf(operands + length, ",%%%d", i);
    km_buffer_printf(source, "#define WIDTH_STEP %d\n#define WGMMA_WIDTHS(X)", step);
    for (int rows = most; rows >= least_q(tiling); rows -= step)
        km_buffer_printf(source, " X(\"%d\", \"%.*s\")", rows, ends[rows / 2 - 1] - 1, operands + 1);
    km_buffer_printf(source, "\n");
}

/* The macros with which gemm/hopper/wgmma.cuh spells the instruction. */
static void write_prelude(const km_recipe *recipe, km_buffer *source) {
    const state s = state_of(recipe);
    const bool swap = s.tiling.swap;
    const int sums = km_tiling_widest(&s.tiling).q / 2;
    km_buffer_printf(source, "#define WGMMA_TYPES \"k%d.f32.%s.%s\"\n#define WGMMA_TRANSPOSES",
                     32 / s.input_bytes, km_dtype_name(swap ? s.b : s.a), km_dtype_name(swap ? s.a : s.b));
    if (s.input_bytes == 2)
        km_buffer_printf(source, " \", %d, %d\"", !(swap ? s.b_k_major : s.a_k_major),
                         !(swap ? s.a_k_major : s.b_k_major));
    for (int i = 0; i < (s.tiling.most_q ? 9 : 3); i++)
        km_buffer_printf(source, "\n#define INPUT_%d \"%%%d\"", i, sums + i);

    km_buffer_printf(source, "\n#define WGMMA_OUTPUTS(X) X(d[0])");
    for (int i = 1; i < sums; i++)
        km_buffer_printf(source, ", X(d[%d])", i);

    /* Older compilers take half a minute over two dozen widths. */
    km_buffer_printf(source, "\n#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 6\n");
    write_widths(&s.tiling, 40, source);
    km_buffer_printf(source, "#else\n");
    write_widths(&s.tiling, 8, source);
    km_buffer_printf(source, "#endif\n");
}

/* [batch][1][rows][columns], with contiguous columns. */
static km_tensor_map map_of(km_gemm_view view, int batch, int rows, int columns, int bytes) {
    /* The stride of a dimension of size 1 is never used, but must be valid. */
    return (km_tensor_map){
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
static km_tensor_map operand_map(const state *s, const km_gemm_params *params, km_gemm_view view, int rows,
                                 int tile_rows, bool k_major) {
    if (!k_major) {
        view.row_stride = view.column_stride;
        km_tensor_map map = map_of(view, params->batch, params->k, rows, s->input_bytes);
        map.box[1] = (uint32_t)s->tiling.pieces * map.box[0];
        return map;
    }
    km_tensor_map map = map_of(view, params->batch, rows, params->k, s->input_bytes);
    map.box[1] = (uint32_t)tile_rows;
    if (s->folded) {
        map.sizes[0] = map.box[0];
        map.sizes[2] = (uint64_t)params->k * s->input_bytes / 128;
        map.box[2] = (uint32_t)s->tiling.pieces;
    }
    return map;
}

/* A box of the output. A flexible tile's must divide both the tile and its slabs. */
static int store_rows(const km_tiling *tiling) {
    if (!tiling->swap)
        return (int)km_min(tiling->p, 64);
    const int both = tiling->q | tiling->slab_q;
    return tiling->most_q ? both & -both : tiling->slab_q;
}

static km_tensor_map output_map(const state *s, const km_gemm_params *params) {
    const uint32_t slab_p = (uint32_t)km_min(s->tiling.p, 64);
    const uint32_t slab_q = (uint32_t)s->tiling.slab_q;
    const uint32_t row_bytes = (s->tiling.swap ? slab_p : slab_q) * s->output_bytes;
    km_tensor_map map = map_of(params->out, params->batch, params->m, params->n, s->output_bytes);
    if (row_bytes % 128) {
        map.swizzle_bytes = 0;
        map.box[0] = row_bytes / s->output_bytes;
    }
    map.box[1] = (uint32_t)params->store_rows;
    return map;
}

/* Neighbouring SMs that ask L2 for the same line at about the same time share the trip, and a single wave
 * of small tiles depends on that. On an idle GPU, blocks land in order, and then share most if the shorter
 * side is dealt first. Blocks that start early land wherever an SM comes free, which may also crowd one part
 * of the GPU; in a long kernel, that costs more than the early start gains. */
km_spread km_tiling_spread(const km_tiling *tiling, const km_gemm_shape *shape, int sms) {
    const int cluster = tiling->cluster_m * tiling->cluster_n;
    km_spread spread = {.down = ((int)shape->m - 1) / (km_tile_m(tiling) * tiling->cluster_m) + 1,
                        .across = ((int)shape->n - 1) / (km_tile_n(tiling) * tiling->cluster_n) + 1};
    spread.blocks = shape->batch * spread.down * spread.across * cluster;
    if (cluster > 1 || spread.blocks > sms)
        return spread;
    const int64_t block_bytes =
        (km_min(km_tile_m(tiling), shape->m) + km_tile_n(tiling)) * shape->k * km_dtype_bytes(shape->a);
    spread.across_first = 2 * spread.down > 3 * spread.across;
    spread.holds_sms = block_bytes >= LONG_BLOCK_BYTES && 2 * spread.blocks > sms &&
                       (spread.down > 1 || 7 * spread.blocks < 6 * (int64_t)sms);
    return spread;
}

static void pack(const km_recipe *recipe, int sms, km_call *call) {
    const state s = state_of(recipe);
    const km_tiling *tiling = &s.tiling;
    km_gemm_params *params = km_gemm_params_of(call);
    const km_gemm_shape sizes = {params->batch, params->m, params->n, params->k, .a = s.a};
    const km_spread spread = km_tiling_spread(tiling, &sizes, sms);
    km_gemm_schedule(params, km_tile_m(tiling) * tiling->cluster_m, km_tile_n(tiling) * tiling->cluster_n,
                     spread.across_first);
    params->release_early = !spread.holds_sms;

    const int cluster = tiling->cluster_m * tiling->cluster_n;
    call->grid[0] =
        (uint32_t)(km_min(params->tiles, km_max(sms / cluster, 1) * km_blocks_per_sm(s.unaligned)) * cluster);
    call->grid[1] = call->grid[2] = 1;
    params->prefetch_stages =
        (int)km_min(tiling->prefetch, km_ceil_div((int64_t)params->k * s.input_bytes, tiling->pieces * 128));

    params->stream_b = params->m <= STREAM_ROWS && (params->batch == 1 || params->b.batch_stride);
    params->tile_m = km_tile_m(tiling);
    params->store_rows = store_rows(tiling);
    params->ring_stages = tiling->stages * (tiling->p + km_tiling_widest(tiling).q) / (tiling->p + tiling->q);
    const bool trim = s.a_k_major && !s.unaligned;
    params->a_rows = (int)km_min(km_tile_m(tiling), trim ? params->m : INT32_MAX);
    params->last_tile_m = trim ? params->m - params->a_rows : INT32_MAX;

    call->tensor_map_count = 0;
    if (s.unaligned) {
        params->out_aligned = false;
        return;
    }
    call->tensor_maps[0] = operand_map(&s, params, params->a, params->m, params->a_rows, s.a_k_major);
    call->tensor_maps[1] = operand_map(&s, params, params->b, params->n, km_tile_n(tiling), s.b_k_major);
    call->tensor_map_count = 2;
    if (params->out_aligned && tiling->slab_q > 0)
        call->tensor_maps[call->tensor_map_count++] = output_map(&s, params);
}

void km_tiling_recipe(const km_tiling *tiling, const km_gemm_shape *shape, km_recipe *recipe) {
    const int input_bytes = km_dtype_bytes(shape->a);
    const km_tiling widest = km_tiling_widest(tiling);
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
        .shared_bytes = (uint32_t)km_tiling_shared_bytes(&widest, shape),
        .cluster = (uint32_t)(tiling->cluster_m * tiling->cluster_n),
        .dependent_launch = true,
    };

    const km_registers registers = km_tiling_registers(&widest, shape);
    km_gemm_define_shape(recipe, shape);
    km_gemm_define(recipe, "FOLDED", s.folded);
    km_gemm_define(recipe, "SWAP", tiling->swap);
    km_gemm_define(recipe, "TILE_P", tiling->p);
    km_gemm_define(recipe, "TILE_Q", widest.q);
    km_gemm_define(recipe, "LEAST_Q", least_q(tiling));
    km_gemm_define(recipe, "CLUSTER_M", tiling->cluster_m);
    km_gemm_define(recipe, "CLUSTER_N", tiling->cluster_n);
    km_gemm_define(recipe, "GROUPS", tiling->groups);
    km_gemm_define(recipe, "MMAS", km_tiling_mmas(tiling));
    km_gemm_define(recipe, "PIECES", tiling->pieces);
    km_gemm_define(recipe, "PARTIALS", tiling->partials);
    km_gemm_define(recipe, "STAGES", tiling->stages);
    km_gemm_define(recipe, "SLAB_Q", km_max(tiling->slab_q, 0));
    km_gemm_define(recipe, "SLOTS", tiling->slots);
    km_gemm_define(recipe, "HELD_SLABS", km_max(tiling->held, 0));
    km_gemm_define(recipe, "SHARED_BYTES", recipe->block.shared_bytes);
    km_gemm_define(recipe, "BLOCKS_PER_SM", km_blocks_per_sm(shape->unaligned));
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
