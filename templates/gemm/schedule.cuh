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

KM_DEVICE Tile tile_at(const km_gemm_params &p, u32 index) {
    const u32 per_batch = p.tiles_m * p.tiles_n;
    const u32 per_group = p.group_m * p.tiles_n;
    const u32 in_batch = index % per_batch;
    const u32 in_group = in_batch % per_group;
    const u32 first_m = in_batch / per_group * p.group_m;
    const u32 rows = p.tiles_m - first_m < p.group_m ? p.tiles_m - first_m : p.group_m;
    return {int(index / per_batch), int(first_m + in_group % rows), int(in_group / rows)};
}
