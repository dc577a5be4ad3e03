// The order in which tiles of the output are dealt out.
//
// Tiles run down a group of group_m rows of tiles before they move right. Those in flight together then
// cover a roughly square patch, and share their operands in L2.
#pragma once

#include "gemm/params.h"

struct Tile {
    int batch;
    int m; // counted in tiles
    int n;
};

// Returns the quotient, and leaves the remainder in x.
KM_DEVICE u32 divide(u32 &x, km_divisor by) {
    const u32 quotient = u32(u64(x) * by.multiplier >> by.shift);
    x -= quotient * by.value;
    return quotient;
}

KM_DEVICE Tile tile_at(const km_gemm_params &p, u32 index) {
    const km_divisor whole = p.group_m, last = p.last_group_m;
    const u32 batch = divide(index, p.per_batch);
    const u32 first_m = divide(index, p.per_group) * whole.value;
    const u32 n = divide(index, first_m + whole.value > p.tiles_m ? last : whole);
    return {int(batch), int(first_m + index), int(n)};
}
