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

template <typename X> KM_DEVICE int shift_of(const km_gemm_params &p, const Tile &tile, u32 line) {
    const Lines<X> lines(p, tile);
    return lines.is_needed(line) ? lines.misalignment(line) : 0;
}

// Finishes b's share of each stage, or else a's.
KM_DEVICE void finish_stages(const km_gemm_params &p, bool of_b) {
    const u32 line = threadIdx.x % LINES;
    const bool has_lines = of_b ? Lines<B>::exist(p) : Lines<A>::exist(p);
    Stage stage;
    for_each_tile(p, [&](const Tile &tile) {
        const int shift = of_b ? shift_of<B>(p, tile, line) : shift_of<A>(p, tile, line);
#pragma unroll 1
        for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
            barrier_wait(landed(stage), stage.parity);
            if (B::PACKED && of_b) {
                if (line == 0) {
                    barrier_expect(stage.full(), B_LOADED_BYTES);
                    load_b(p, tile, step, stage);
                    continue;
                }
            } else if (!has_lines) {
                copy_elements(p, tile, step * TILE_K, stage, of_b);
            } else if (shift && of_b) {
                shift_line<B>(p, stage, fresh(line), shift);
            } else if (shift) {
                shift_line<A>(p, stage, fresh(line), shift);
            }
            fence_async_proxy();
            barrier_arrive(stage.full());
        }
    });
}

KM_DEVICE void produce(const km_gemm_params &p, int warp) {
    if (warp < 4)
        start_stages(p);
    else
        finish_stages(p, warp >= 8);
}
