// The loader for rows of a that an index picks, as an expert's tokens are. Hopper's TMA cannot gather, so the
// whole warpgroup copies a with cp.async, 16 bytes a thread, while one thread has TMA load b.
//
// The copies arrive on the stage's barrier once they have landed. The PTX ISA asks for a proxy fence between
// such writes and wgmma. None follows here, as in CUTLASS's cp.async main loop for sm_90.
#pragma once

#include "gemm/hopper/loader/block_scales.cuh"
#include "gemm/hopper/loader/boxes.cuh"
#include "primitives/async_copy.cuh"

constexpr int FULL_ARRIVALS = 1 + 128;

// One thread's share of a tile's rows. Eight threads copy the 128 bytes of a row's K block, so the warpgroup
// covers 16 rows in each pass.
struct RowGatherer {
    static constexpr int PASSES = (TILE_M + 15) / 16;
    static constexpr u32 NONE = ~0u;
    u32 packets[PASSES]; // where each pass's row starts in a, counted in 16-byte packets

    KM_METHOD RowGatherer(const km_gemm_params &p, const Tile &tile) {
        const u32 row_packets = p.a.row_stride * sizeof(A::Element) / sizeof(Packet);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const int row = pass * 16 + threadIdx.x / 8;
            packets[pass] = row < live_rows(p, tile) ? a_row(p, tile.m + row) * row_packets : NONE;
        }
    }

    KM_METHOD void load(const km_gemm_params &p, int step, Stage stage) const {
        const u32 to = fresh(stage.data(p) + A::OFFSET + swizzled<128>(threadIdx.x * sizeof(Packet)));
#pragma unroll
        for (int block = 0; block < K_BLOCKS; block++) {
            const int offset = (step * K_BLOCKS + block) * 128 + threadIdx.x % 8 * sizeof(Packet);
            const int left = size_k(p) * sizeof(A::Element) - offset;
            const int bytes = SHAPE_K && SHAPE_K % TILE_K == 0 ? 16 : max(min(left, 16), 0);
            const Packet *from =
                reinterpret_cast<const Packet *>(static_cast<const u8 *>(p.a.data) + (bytes ? offset : 0));
            asm volatile("" : "+l"(from)); // keeps the compiler from recomputing it in every pass
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++)
                if (packets[pass] != NONE)
                    copy_async(to + (block * TILE_M + pass * 16) * 128, from + packets[pass], bytes);
        }
    }
};

KM_DEVICE void prepare_loader(const km_gemm_params &p) {
    prefetch_b_maps(p);
}

KM_DEVICE void produce(const km_gemm_params &p, int warp) {
    if (warp == 3 && elect_one())
        prefetch_b(p);
    Stage stage;
    for_each_tile<true>(p, [&](const Tile &tile) {
        const RowGatherer gatherer(p, tile);
        ScaleLoader scales(p, tile, threadIdx.x);
        fill_stages(p, stage, [&](int step) {
            if (warp == 0 && elect_one()) {
                barrier_expect(stage.full(), B_LOADED_BYTES);
                load_b(p, tile, step, stage);
            }
            gatherer.load(p, step, stage);
            if (ScaleLoader::has_share(threadIdx.x))
                scales.load(p, step, stage);
            barrier_arrive_after_copies(stage.full());
        });
    });
    wait_for_all_copies();
}
