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

/* A gate's b, whose branches arrive interleaved by 8 rows. The last dimension runs through the whole batch,
 * and ends with the last matrix's gate, so that no box reaches past its up. */
static km_tensor_map interleaving_map(const km_tiling *tiling, const km_gemm_shape *shape,
                                      km_gemm_params *params) {
    const int half = params->n / 2, spacing = km_gemm_alternates(shape) ? 2 : 1; /* of a branch's rows */
    params->b_octets_per_batch = (int)(params->b.batch_stride / params->b.row_stride / 8 / spacing);
    km_tensor_map map = map_of(params->b, 1, 8, params->k, km_dtype_bytes(shape->a));
    map.sizes[2] = 2;
    map.sizes[3] = (uint64_t)(params->batch - 1) * (uint64_t)params->b_octets_per_batch + (uint64_t)half / 8;
    map.strides[1] = map.strides[0] * (uint64_t)(spacing == 1 ? half : 1);
    map.strides[0] *= (uint64_t)spacing;
    map.strides[2] = map.strides[0] * 8;
    map.box[1] = 8;
    map.box[2] = 2;
    map.box[3] = (uint32_t)km_tile_n(tiling) / 16;
    return map;
}

/* A packed b's codes and scales, in words. A gate's halves arrive interleaved by octets, as above. */
static void packed_maps(const km_tiling *tiling, const km_gemm_shape *shape, km_gemm_params *params,
                        km_tensor_map *codes, km_tensor_map *scales) {
    const uint32_t halves = shape->activation && !km_gemm_alternates(shape) ? 2 : 1;
    const uint64_t octet_bytes = (uint64_t)km_octet_bytes(shape->packing, params->k);
    const uint64_t code_bytes = (uint64_t)km_code_bytes(params->k);
    params->b_octets_per_batch = (int)km_ceil_div(params->n, 8);
    const uint64_t octets = (uint64_t)params->b_octets_per_batch;
    *codes = (km_tensor_map){
        .base = params->b.data,
        .element_bytes = 4,
        .rank = 4,
        .sizes = {KM_CODE_BLOCK_BYTES / 4, code_bytes / KM_CODE_BLOCK_BYTES, halves,
                  (uint64_t)(params->batch - 1) * octets + octets / halves},
        .strides = {KM_CODE_BLOCK_BYTES, octets / halves * octet_bytes, octet_bytes},
        .box = {KM_CODE_BLOCK_BYTES / 4, (uint32_t)tiling->k_blocks, halves,
                (uint32_t)tiling->p / 8 / halves},
        .promotion_bytes = 128,
    };
    *scales = *codes;
    scales->base = (const char *)params->b.data + code_bytes;
    scales->sizes[0] = (octet_bytes - code_bytes) / 4;
    scales->sizes[1] = scales->box[1] = 1;
    scales->box[0] = (uint32_t)km_scale_bytes(shape->packing, tiling->k_blocks * KM_CODE_BLOCK_K) / 4;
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
    if (shape->packing.format)
        packed_maps(tiling, shape, params, &maps[1], &maps[3]);
    else if (shape->unaligned)
        return;
    else if (shape->activation)
        maps[1] = interleaving_map(tiling, shape, params);
    else
        maps[1] =
            operand_map(tiling, shape, params, params->b, params->n, km_tile_n(tiling), shape->b_k_major);
    /* A b that streams from DRAM arrives some 4% faster if L2 fetches only the lines that are asked for. */
    if (params->stream_b)
        maps[1].promotion_bytes = 128;
    /* b's map stands in for any that the kernel does not use. */
    const bool maps_a = !shape->gather && !shape->unaligned;
    const bool maps_out = params->out_aligned && tiling->subtile_q > 0;
    maps[0] = maps_a ? operand_map(tiling, shape, params, params->a, params->m, params->a_box_rows,
                                   shape->a_k_major)
                     : maps[1];
    maps[2] = maps_out ? output_map(tiling, shape, params) : maps[1];
    call->tensor_map_count = shape->packing.format ? 4 : maps_out ? 3 : 2;
}
