// How a persistent block walks its share of the schedule's tiles.
#pragma once

#include "gemm/hopper/constants.cuh"

// The rows of a that a stage has room for. A flexible dense kernel takes them from its launch.
constexpr bool HEIGHT_PER_LAUNCH = FLEXIBLE && !GROUPED;
KM_DEVICE int tile_height(const km_gemm_params &p) {
    return HEIGHT_PER_LAUNCH ? p.tile_m : TILE_M;
}

// The rows of a tile that need multiplying. A dense tile at the edge is moved up to be whole.
KM_DEVICE int live_rows(const km_gemm_params &p, const Tile &tile) {
    return GROUPED ? tile.rows_end(p) - tile.m : tile_height(p);
}

KM_DEVICE u32 cluster_rank() {
    return blockIdx.x % CLUSTER;
}

KM_DEVICE u8 *schedule_table() {
    return shared_memory() + SCHEDULE_AT;
}

// This block's share of its cluster's index-th tile.
KM_DEVICE Tile own_tile(const km_gemm_params &p, u32 index) {
    Tile tile = tile_at(p, schedule_table(), index, tile_height(p) * CLUSTER, TILE_N / BRANCHES);
    if constexpr (!GROUPED)
        tile.m = min(tile.m + int(cluster_rank()) * tile_height(p), p.last_tile_m);
    return tile;
}

#if MAX_GROUPS
KM_DEVICE Tile *listed_tiles() {
    return reinterpret_cast<Tile *>(shared_memory() + TILE_LIST_AT);
}

// Finding a group's tile takes hundreds of cycles, as long as multiplying a small one. So before the main
// loops start, each thread finds one of the block's first tiles. Called by the whole block, once the schedule
// is prepared.
KM_DEVICE void list_tiles(const km_gemm_params &p) {
    static_assert(LISTED_TILES <= (PRODUCERS + CONSUMERS) * 128);
    const u32 index = blockIdx.x + threadIdx.x * gridDim.x;
    if (threadIdx.x < LISTED_TILES && index < tile_count(p, schedule_table()))
        listed_tiles()[threadIdx.x] = own_tile(p, index);
    sync_block();
}
#else
KM_DEVICE void list_tiles(const km_gemm_params &) {}
#endif

// Calls `work` for each of this block's tiles, once the previous kernel has finished.
//
// ptxas cannot tell that the lanes of a warp read the same value from shared memory. With WHOLE_WARP, a
// shuffle tells it, which keeps the main loop's addresses in uniform registers.
template <bool WHOLE_WARP = false, typename Work>
KM_DEVICE void for_each_tile(const km_gemm_params &p, Work work) {
    u32 index = blockIdx.x / CLUSTER;
#if MAX_GROUPS
    const auto warp_uniform = [](int value) { return WHOLE_WARP ? int(shuffle(value, 0)) : value; };
    const u32 count = warp_uniform(tile_count(p, schedule_table()));
    // Even a block without a tile waits. If no block did, this kernel could end before the previous one, and
    // the next would read unfinished results. moe's later kernels read the sort's results ahead of their own
    // waits, and so rely on the release coming after this wait.
    wait_for_previous_kernel();
    release_next_kernel();
#pragma unroll 1
    for (u32 turn = 0; index < count; turn++, index += gridDim.x) {
        const Tile tile = turn < LISTED_TILES ? listed_tiles()[turn] : own_tile(p, index);
        work(Tile{warp_uniform(tile.batch), warp_uniform(tile.m), warp_uniform(tile.n),
                  warp_uniform(tile.rows)});
    }
#else
    // The grid has no more blocks than tiles. The test is always true: it keeps the compiler from leaving the
    // first tile's arithmetic until after the wait.
    Tile tile = own_tile(p, index);
    if ((tile.batch | tile.m | tile.n) >= 0)
        wait_for_previous_kernel();
    release_next_kernel();
#pragma unroll 1
    for (;;) {
        work(tile);
        index += gridDim.x / CLUSTER;
        if (index >= tile_count(p, schedule_table()))
            return;
        tile = own_tile(p, index);
    }
#endif
}
