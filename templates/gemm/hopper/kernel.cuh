// GEMM on Hopper for BF16, FP16, FP8 and 4-bit weights, from one token to many thousands.
//
// Blocks are persistent, and walk the tiles of a schedule. In each, a loader's producer warps keep a ring of
// stages in shared memory full, and CONSUMERS warpgroups run a main loop of wgmma over it. An epilogue turns
// their sums into the output, and a store writes that. K is never split, so no choice of these changes a bit.
#pragma once

#include "gemm/hopper/constants.cuh"

// A loader offers prepare_loader(p), which one thread runs first; produce(p, warp); and FULL_ARRIVALS, how
// many arrivals complete a stage.
#if UNALIGNED
#include "gemm/hopper/loader/unaligned/loader.cuh"
#elif GATHER
#include "gemm/hopper/loader/gather.cuh"
#else
#include "gemm/hopper/loader/tma.cuh"
#endif

// A main loop offers multiply(p, tile, place, stage, sums, on_step).
#if A_BITS == 8
#include "gemm/hopper/main_loop/fp8.cuh"
#elif B_BITS == 4
#include "gemm/hopper/main_loop/4_bit.cuh"
#else
#include "gemm/hopper/main_loop/16_bit.cuh"
#endif

#if SUBTILE_Q
#include "gemm/hopper/store/buffered.cuh"
#else
#include "gemm/hopper/store/direct.cuh"
#endif

KM_DEVICE void set_up(const km_gemm_params &p, int warp) {
    if (warp == 0 && elect_one())
        Stage::set_up<MOST_STAGES>(FULL_ARRIVALS, EMPTY_ARRIVALS);
    if (warp == 3 && elect_one()) {
        prepare_loader(p);
#if SUBTILE_Q && !UNALIGNED
        if (p.out_aligned)
            prefetch_map(p.tensor_maps[2]);
#endif
    }
    prepare_schedule(p, schedule_table(), tile_height(p));
    sync_block();
    list_tiles(p);
    if constexpr (CLUSTER > 1)
        sync_whole_cluster();
}

KM_DEVICE void consume(const km_gemm_params &p, Place place) {
    Stage stage;
    Sums sums;
    Store store;
    for_each_tile<true>(p, [&](const Tile &tile) {
        if (is_idle(p, tile, place, 0)) {
            skip_stages(p, place, stage);
            return;
        }
        Outputs outputs(p, tile, place);
        multiply(p, tile, place, stage, sums, [&](int step) { store.write_due_subtiles(p, place, step); });
#if RELAY
        if (!has_sums(stage, place))
            return;
#endif
        if constexpr (HALF_ROWS && BRANCHES > 1)
            gather_branches(sums);
        outputs.prepare(p);
        store.write(p, tile, outputs, sums);
    });
    store.drain(p, place);
}

KM_KERNEL((PRODUCERS + CONSUMERS) * 128, 1) kmint_gemm(KM_PARAMS(km_gemm_params) p) {
    // The shuffle tells the compiler that a warp agrees on this, which keeps addresses in uniform registers.
    const int warp = shuffle(threadIdx.x / 32, 0);
#if B_FORMAT && !MAX_GROUPS
    if (warp / 4 == PRODUCERS)
        prefetch_codes(p);
#endif
    set_up(p, warp);
    if (warp < PRODUCERS * 4) {
        if constexpr (PRODUCER_REGISTERS > 0)
            lower_register_limit<PRODUCER_REGISTERS>();
        produce(p, warp);
    } else {
        if constexpr (PRODUCER_REGISTERS > 0)
            raise_register_limit<CONSUMER_REGISTERS>();
        consume(p, {warp / 4 - PRODUCERS, warp % 4, int(threadIdx.x % 32)});
    }
}
