/* The tensor maps of a Hopper launch. templates/gemm/hopper/loader/boxes.cuh says how the kernel uses them.
 */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/hopper/tiling.h"

/* [columns][rows][1][batch], with contiguous columns, in boxes of one swizzled row. */
static km_tensor_map map_of(km_gemm_view view, int batch, int rows, int columns, int bytes) {
    /* The stride of a dimension of size 1 is never used, but must be valid. */
    return (km_tensor_map){
        .base = view.data,
        .element_bytes = (uint32_t)bytes,
        .rank = 4,
        .sizes = {(uint64_t)columns, (uint64_t)rows, 1, view.batch_stride ? (uint64_t)batch : 1},
        .strides = {(uint64_t)km_max(view.row_stride * bytes, 16), 128,
                    (uint64_t)km_max(view.batch_stride * bytes, 16)},
        /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): an operand's type has a size. */
        .box = {(uint32_t)(128 / bytes), 1, 1, 1},
        .swizzle_bytes = 128,
        .promotion_bytes = 256,
    };
}

static km_tensor_map operand_map(const km_tiling *tiling, const km_gemm_shape *shape,
                                 const km_gemm_params *params, km_gemm_view view, int rows, int box_rows,
                                 bool k_major) {
    const int bytes = km_dtype_bytes(shape->a);
    if (!k_major) {
        view.row_stride = view.column_stride;
        km_tensor_map map = map_of(view, params->batch, params->k, rows, bytes);
        map.box[1] = (uint32_t)tiling->k_blocks * map.box[0];
        return map;
    }
    km_tensor_map map = map_of(view, params->batch, rows, params->k, bytes);
    map.box[1] = (uint32_t)box_rows;
    if (km_whole_k_blocks(shape)) {
        map.sizes[0] = map.box[0];
        map.sizes[2] = (uint64_t)params->k * (uint64_t)bytes / 128;
        map.box[2] = (uint32_t)tiling->k_blocks;
    }
    return map;
}

/* A gate's b, whose halves arrive interleaved by 8 rows. The last dimension runs through the whole batch, and
 * ends with the last matrix's first half, so that no box reaches past the second. */
static km_tensor_map interleaving_map(const km_tiling *tiling, const km_gemm_shape *shape,
                                      km_gemm_params *params) {
    const int half = params->n / 2;
    params->b_octets_per_batch = (int)(params->b.batch_stride / params->b.row_stride / 8);
    km_tensor_map map = map_of(params->b, 1, 8, params->k, km_dtype_bytes(shape->a));
    map.sizes[2] = 2;
    map.sizes[3] = (uint64_t)(params->batch - 1) * (uint64_t)params->b_octets_per_batch + (uint64_t)half / 8;
    map.strides[1] = map.strides[0] * (uint64_t)half;
    map.strides[2] = map.strides[0] * 8;
    map.box[1] = 8;
    map.box[2] = 2;
    map.box[3] = (uint32_t)km_tile_n(tiling) / 16;
    return map;
}

static km_tensor_map output_map(const km_tiling *tiling, const km_gemm_shape *shape,
                                const km_gemm_params *params) {
    const km_subtile subtile = km_tiling_subtile(tiling, shape);
    const int bytes = km_dtype_bytes(shape->out);
    km_tensor_map map =
        map_of(params->out, params->batch, params->m, params->n / km_gemm_branches(shape), bytes);
    map.swizzle_bytes = (uint32_t)subtile.swizzle_bytes;
    map.box[0] = (uint32_t)(subtile.swizzle_bytes ? subtile.swizzle_bytes / bytes : subtile.columns);
    map.box[1] = (uint32_t)params->out_box_rows;
    return map;
}

void km_hopper_tensor_maps(const km_tiling *tiling, const km_gemm_shape *shape, km_call *call) {
    km_gemm_params *params = km_gemm_params_of(call);
    km_tensor_map *maps = call->tensor_maps;
    call->tensor_map_count = 0;
    if (shape->unaligned)
        return;
    maps[1] = shape->activation ? interleaving_map(tiling, shape, params)
                                : operand_map(tiling, shape, params, params->b, params->n, km_tile_n(tiling),
                                              shape->b_k_major);
    /* A b that streams from DRAM arrives some 4% faster if L2 fetches only the lines that are asked for. */
    if (params->stream_b)
        maps[1].promotion_bytes = 128;
    /* A gathered a needs no map, so b's stands in for it. */
    maps[0] = shape->gather ? maps[1]
                            : operand_map(tiling, shape, params, params->a, params->m, params->a_box_rows,
                                          shape->a_k_major);
    call->tensor_map_count = 2;
    if (params->out_aligned && tiling->subtile_q > 0)
        maps[call->tensor_map_count++] = output_map(tiling, shape, params);
}
