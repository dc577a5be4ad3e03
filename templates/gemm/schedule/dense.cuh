// The schedule of a product or a batch of products, whose tiles the host has counted.
//
// Tiles run down a band of band_m rows of tiles before they move right. Those in flight together then cover a
// roughly square patch, and share their operands in L2.
#pragma once

#include "gemm/problem.cuh"

struct Tile {
    int batch, m, n;

    KM_METHOD int rows_end(const km_gemm_params &p) const {
        return p.m;
    }
};

KM_DEVICE void prepare_schedule(const km_gemm_params &, u8 *, int) {}

KM_DEVICE u32 tile_count(const km_gemm_params &p, const u8 *) {
    return p.tiles;
}

KM_DEVICE Tile tile_at(const km_gemm_params &p, const u8 *, u32 index, int height, int width) {
    const km_divisor whole = p.band_m, last = p.last_band_m;
    const u32 batch = divide(index, p.per_batch);
    const u32 first_m = divide(index, p.per_band) * whole.value;
    const u32 n = divide(index, first_m + whole.value > p.tiles_m ? last : whole);
    return {int(batch), int(first_m + index) * height, int(n) * width};
}
