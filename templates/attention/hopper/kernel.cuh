// Attention on Hopper, for decode, verification and prefill alike. attention/numerics.cuh defines its bits.
//
// Thread blocks are persistent, and take the items of attention/schedule.cuh in rounds. In each, LOADERS
// warpgroups gather queries, keys and values into shared memory, and CONSUMERS warpgroups compute with wgmma.
#pragma once

#include "attention/hopper/loader/loader.cuh"

// A main loop offers Consumer(p, index), whose run_pass() computes the listed items.
#if VALUES_IN_KEYS
#include "attention/hopper/main_loop/latent.cuh"
#else
#include "attention/hopper/main_loop/overlapped.cuh"
#endif

// A kernel of two warpgroups that starts with half of the SM's registers leaves room for the merge.
KM_KERNEL(THREADS, THREADS == 256 && LOADER_REGISTERS ? 2 : 1)
attention_wgmma(KM_PARAMS(km_attention_params) p) {
    // The shuffle tells the compiler that a warp agrees on this, which keeps addresses in uniform registers.
    const int warp = shuffle(threadIdx.x / 32, 0);
    if (warp == 1 && elect_one())
        Stage::set_up<STAGES>(LOADER_THREADS, CONSUMERS * 4);
    if (warp == 2 && elect_one())
        ListPosition::set_up<LISTED_ITEMS>(1, 1);
    if (warp == 3 && elect_one()) {
        QueryBuffer::set_up<QUERY_BUFFERS>(LOADER_THREADS, ROW_GROUPS * 4);
        if constexpr (VALUES_IN_KEYS)
            Handover::set_up<1>(128, 128);
        suspect_rounds() = 0;
    }
    sync_block();
    wait_for_previous_kernel();
    release_next_kernel(); // not sooner: attention/merge.cuh reads the lengths without waiting

    if (warp < LOADERS * 4) {
        if constexpr (LOADER_REGISTERS > 0)
            lower_register_limit<LOADER_REGISTERS>();
        load(p, warp);
    } else {
        if constexpr (LOADER_REGISTERS > 0)
            raise_register_limit<CONSUMER_REGISTERS>();
        Consumer consumer(p, warp / 4 - LOADERS);
        for_each_pass([&](u32) { consumer.run_pass(); });
    }
}
