// GEMM on Hopper for BF16, FP16 and FP8, from one token to many thousands.
//
// Blocks are persistent. In each, loaders keep a ring of stages in shared memory full, and GROUPS warpgroups
// multiply from it with wgmma. K is never split, so no choice of tile changes a bit.
#pragma once

#include "gemm/hopper/load.cuh"
#include "gemm/hopper/store.cuh"

KM_DEVICE void set_up_ring(const km_gemm_params &p, int warp) {
    if (warp == 0 && elect_one()) {
#pragma unroll
        for (u32 i = 0; i < MOST_STAGES; i++) {
            barrier_init(Stage{i}.full(), (UNALIGNED ? LOADERS * 128 : 1) +
                                              (BLOCK_SCALED ? ScaleLoader::OF_A + ScaleLoader::OF_B : 0));
            barrier_init(Stage{i}.empty(), GROUPS * 4 * RELEASES_PER_WARP);
        }
        publish_barriers();
    }
    if (!UNALIGNED && warp == 3 && elect_one()) {
        prefetch_map(p.tensor_maps[1]);
        prefetch_map(p.tensor_maps[0]);
        if (SLAB_Q && p.out_aligned)
            prefetch_map(p.tensor_maps[2]);
    }
    sync_block();
    if constexpr (CLUSTER > 1)
        sync_whole_cluster();
}

KM_DEVICE void load(const km_gemm_params &p, int warp) {
    if constexpr (UNALIGNED) {
        gather_tiles(p, warp);
    } else if (warp == 0) {
        if (elect_one())
            load_tiles(p);
    } else {
        if (warp == 3 && elect_one())
            prefetch_b(p);
        if (BLOCK_SCALED && ScaleLoader::takes_part(threadIdx.x - 32))
            load_block_scales(p, threadIdx.x - 32);
    }
}

KM_DEVICE void compute(const km_gemm_params &p, Place place) {
    Stage stage;
    Sums sums;
    Writer writer;
    for_each_tile(p, [&](const Corner &corner) {
        Finisher finisher(p, corner, place);
        multiply(p, place, stage, sums, [&](int step) { writer.catch_up(p, place, step); });
        finisher.prepare(p);
        writer.store(p, corner, finisher, sums);
    });
    writer.catch_up(p, place, ALL_STEPS);
    if constexpr (SLAB_Q > 0)
        wait_for_stores<0>();
}

KM_KERNEL((LOADERS + GROUPS) * 128, BLOCKS_PER_SM) kmint_gemm(KM_PARAMS(km_gemm_params) p) {
    // The shuffle tells the compiler that a warp agrees on this, which keeps addresses in uniform registers.
    const int warp = shuffle(threadIdx.x / 32, 0);
    set_up_ring(p, warp);
    if (warp < LOADERS * 4) {
        if constexpr (LOADER_REGISTERS > 0)
            lower_register_limit<LOADER_REGISTERS>();
        load(p, warp);
    } else {
        if constexpr (LOADER_REGISTERS > 0)
            raise_register_limit<GROUP_REGISTERS>();
        compute(p, {warp / 4 - LOADERS, warp % 4, int(threadIdx.x % 32)});
    }
}
