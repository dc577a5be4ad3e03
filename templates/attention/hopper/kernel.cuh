// Attention on Hopper, for decode, verification and prefill alike. attention/numerics.cuh defines its bits.
//
// Thread blocks are persistent, and take the items of attention/schedule.cuh in rounds. In each, LOADERS
// warpgroups gather queries, keys and values into shared memory, and CONSUMERS warpgroups compute. Where
// there are registers for it, one more plans the items ahead of the loader.
#pragma once

#include "attention/hopper/guess.cuh"
#include "attention/hopper/loader/loader.cuh"

// A main loop offers consume(p, warp), which computes the listed items. The consumers' warps count from 0.
#if TILE_ROWS == 16
#include "attention/hopper/main_loop/short.cuh"
#elif VALUES_IN_KEYS
#include "attention/hopper/main_loop/latent.cuh"
#else
#include "attention/hopper/main_loop/overlapped.cuh"
#endif

// All warpgroups start with the same registers, and then trade them. A bound of more threads than there are
// makes them start with no more than they need together, which leaves the rest to the merge.
constexpr int REGISTERS = (LOADERS + PLANNERS) * LOADER_REGISTERS + CONSUMERS * CONSUMER_REGISTERS;
constexpr int THREAD_BOUND = 512 * (THREADS / 128) / REGISTERS * 128;

KM_KERNEL(THREAD_BOUND, 1) attention_hopper(KM_PARAMS(km_hopper_attention_params) params) {
    // The shuffle tells the compiler that a warp agrees on this, which keeps addresses in uniform registers.
    const int warp = shuffle(threadIdx.x / 32, 0);
    if (warp == 0 && elect_one()) {
        prefetch_map(params.key_map);
        prefetch_map(params.value_map);
    }
    if (warp == 1 && elect_one())
        Stage::set_up<STAGES>(LOADER_THREADS, STAGE_READERS);
    if (warp == 2 && elect_one())
        ListPosition::set_up<LISTED_ITEMS>(1, 1);
    if (warp == 3 && elect_one()) {
        QueryBuffer::set_up<1>(LOADER_THREADS, ROW_WARPS);
        if constexpr (HANDOVERS > 0)
            Handover::set_up<HANDOVERS>(128, 128);
        suspect_rounds() = 0;
    }
    sync_block();
    wait_for_previous_kernel();
    release_next_kernel(); // not sooner: attention/merge.cuh reads the lengths without waiting

    if (PLANNERS && warp >= (LOADERS + CONSUMERS) * 4) {
        lower_register_limit<LOADER_REGISTERS>();
        plan_ahead(params.call, warp % 4);
    } else if (warp < LOADERS * 4) {
        lower_register_limit<LOADER_REGISTERS>();
        load(params, warp);
    } else {
        if constexpr (READS_KEYS_ONCE)
            prefetch_likely_item(params.call, threadIdx.x - LOADER_THREADS);
        raise_register_limit<CONSUMER_REGISTERS>();
        consume(params.call, warp - LOADERS * 4);
    }
}
