// The loader for operands with any address and strides. It lays them out as TMA would.
//
// The first warpgroup starts the asynchronous copies, and runs as far ahead as the ring allows. Each stage
// has a third mbarrier, which says that those have landed. One more warpgroup for each operand then finishes
// the stage: it shifts the operand's lines into place, or copies one that has no lines element by element.
// A packed b is always aligned, so TMA loads it.
#pragma once

#include "gemm/hopper/loader/block_scales.cuh"
#include "gemm/hopper/loader/boxes.cuh"
#include "gemm/hopper/loader/unaligned/elements.cuh"
#include "gemm/hopper/loader/unaligned/lines.cuh"

constexpr int FULL_ARRIVALS = 256;

KM_DEVICE u32 landed(Stage stage) {
    return shared_address(shared_memory()) + LANDED_AT + stage.index * sizeof(u64);
}

KM_DEVICE void prepare_loader(const km_gemm_params &) {
#pragma unroll
    for (u32 i = 0; i < STAGES; i++)
        barrier_init(landed({i}), 128);
}

KM_DEVICE void start_stages(const km_gemm_params &p) {
    Stage stage;
    for_each_tile(p, [&](const Tile &tile) {
        LineCopier<A> a(p, tile);
        LineCopier<B> b(p, tile);
        ScaleLoader scales(p, tile, threadIdx.x);
        fill_stages(p, stage, [&](int step) {
            if (Lines<B>::exist(p))
                b.load(p, step, stage);
            if (Lines<A>::exist(p))
                a.load(p, step, stage);
            if (ScaleLoader::has_share(threadIdx.x))
                scales.load(p, step, stage);
            barrier_arrive_after_copies(landed(stage));
        });
    });
    wait_for_all_copies();
}

template <typename X> KM_DEVICE void finish_stages(const km_gemm_params &p) {
    const u32 line = threadIdx.x % LINES;
    Stage stage;
    for_each_tile(p, [&](const Tile &tile) {
        const Lines<X> lines(p, tile);
        const int shift = lines.is_needed(line) ? lines.misalignment(line) : 0;
#pragma unroll 1
        for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
            barrier_wait(landed(stage), stage.parity);
            if constexpr (X::PACKED) {
                if (line == 0) {
                    barrier_expect(stage.full(), B_LOADED_BYTES);
                    load_b(p, tile, step, stage);
                    continue;
                }
            } else if (!Lines<X>::exist(p)) {
                copy_elements<X>(p, tile, step * TILE_K, stage);
            } else if (shift) {
                shift_line<X>(p, stage, line, shift);
            }
            fence_async_proxy();
            barrier_arrive(stage.full());
        }
    });
}

KM_DEVICE void produce(const km_gemm_params &p, int warp) {
    if (warp < 4)
        start_stages(p);
    else if (warp < 8)
        finish_stages<A>(p);
    else
        finish_stages<B>(p);
}
