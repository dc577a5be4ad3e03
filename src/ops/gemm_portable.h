/* Recipes for templates/gemm/tiled.cuh. Every tiling gives the same bits, so only speed turns on the choice.
 */
#pragma once

#include "ops/gemm.h"

typedef struct km_portable_tiling {
    int tile_m, tile_n;
    int waves_m, waves_n; /* the waves that multiply */
    int loader_waves;     /* the waves that only copy; 0 where all do both */
    int stage_bytes;      /* of K in a stage */
    int step_bytes;       /* of K that a wave holds in one set of registers */
    int stages;
} km_portable_tiling;

/* Fills a zeroed recipe. */
void km_gemm_tiled_recipe(const km_gemm_shape *shape, const km_arch *arch, const km_portable_tiling *tiling,
                          km_recipe *recipe);
