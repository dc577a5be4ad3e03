// The loader for operands with any address and strides. It lays them out as TMA would.
//
// The first warpgroup starts the asynchronous copies, and runs as far ahead as the ring allows. Each stage
// has a third mbarrier, which says that those have landed. Two more warpgroups then finish the stage: they
// shift its lines into place, or copy an operand that has no lines element by element.
#pragma once

#include "gemm/hopper/loader/block_scales.cuh"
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

// Calls work(lines) with the operand's lines in this stage. False if it has none.
template <typename X, typename Work>
KM_DEVICE bool with_lines(const km_gemm_params &p, const Tile &tile, int step, Stage stage, Work work) {
    if constexpr (X::EVENLY_SPACED) {
        if ((X::IS_B ? p.b : p.a).column_stride == 1) {
            work(Lines<X, true>(p, tile, step, stage));
            return true;
        }
        if constexpr (!FP8) {
            if (X::is_transposed(p)) {
                work(Lines<X, false>(p, tile, step, stage));
                return true;
            }
        }
    }
    return false;
}

KM_DEVICE void start_stages(const km_gemm_params &p) {
    const auto copy = [](const auto &lines) { copy_lines(lines); };
    Stage stage;
    for_each_tile(p, [&](const Tile &tile) {
        ScaleLoader scales(p, tile, threadIdx.x);
        fill_stages(p, stage, [&](int step) {
            with_lines<B>(p, tile, step, stage, copy);
            with_lines<A>(p, tile, step, stage, copy);
            if (ScaleLoader::takes_part(threadIdx.x))
                scales.load(p, step, stage);
            barrier_arrive_after_copies(landed(stage));
        });
    });
    wait_for_all_copies();
}

KM_DEVICE void finish_stages(const km_gemm_params &p, bool second_warpgroup) {
    const auto shift = [](const auto &lines) { shift_lines(lines); };
    Stage stage;
    for_each_tile(p, [&](const Tile &tile) {
#pragma unroll 1
        for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
            barrier_wait(landed(stage), stage.parity);
            if (!with_lines<A>(p, tile, step, stage, shift) && !second_warpgroup)
                copy_elements<A>(p, tile, step * TILE_K, stage);
            if (!with_lines<B>(p, tile, step, stage, shift) && second_warpgroup)
                copy_elements<B>(p, tile, step * TILE_K, stage);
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
