// The loader for operands that TMA can address. One thread of the first warp starts all the boxes, and the
// other three warps copy block scales.
#pragma once

#include "gemm/hopper/loader/block_scales.cuh"
#include "gemm/hopper/loader/boxes.cuh"

constexpr int FULL_ARRIVALS = 1 + ScaleLoader::THREADS;

KM_DEVICE void prepare_loader(const km_gemm_params &p) {
    prefetch_b_maps(p);
    prefetch_map(p.tensor_maps[0]);
}

KM_DEVICE void load_operands(const km_gemm_params &p) {
    Stage stage;
    for_each_tile(p, [&](const Tile &tile) {
        const u32 bytes = loaded_rows(p, tile) * A_ROW_BYTES + B_LOADED_BYTES;
        fill_stages(p, stage, [&](int step) {
            barrier_expect(stage.full(), bytes);
            load_b(p, tile, step, stage);
            for_each_box<A>(p, tile, step, [&](u32 offset, Box box) {
                load_box(stage.data(p) + offset, box, stage.full(), false);
            });
        });
    });
    if constexpr (CLUSTER > 1) {
        // The block must outlive its neighbours' last arrivals at its barriers.
#pragma unroll 1
        for (int step = 0; step < STAGES; step++, stage.advance(p))
            stage.wait_until_empty();
    }
}

KM_DEVICE void load_scales(const km_gemm_params &p, int thread) {
    Stage stage;
    for_each_tile(p, [&](const Tile &tile) {
        ScaleLoader scales(p, tile, thread);
        fill_stages(p, stage, [&](int step) {
            scales.load(p, step, stage);
            barrier_arrive_after_copies(stage.full());
        });
    });
    wait_for_all_copies();
}

KM_DEVICE void produce(const km_gemm_params &p, int warp) {
    if (warp == 0) {
        if (elect_one())
            load_operands(p);
        return;
    }
    if (warp == 3 && elect_one())
        prefetch_b(p);
    if constexpr (BLOCK_SCALED) {
        if (ScaleLoader::has_share(threadIdx.x - 32))
            load_scales(p, threadIdx.x - 32);
    }
}
