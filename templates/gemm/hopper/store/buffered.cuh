// The store for larger tiles. Subtiles pass through a consumer's staging buffers in turn, and TMA writes them
// out while the consumer goes on to its next tile.
#pragma once

#include "gemm/hopper/store/deferred.cuh"
#include "primitives/tma.cuh"

constexpr int SUBTILES_PER_MMA = OUT_Q / SUBTILE_Q, SUBTILES = MMAS * SUBTILES_PER_MMA;
static_assert(SUBTILES % STAGING_BUFFERS == 0);

// The warpgroup copies a subtile that TMA cannot write: element by element for any output, or else in
// packets.
KM_DEVICE void copy_subtile_elements(const km_gemm_params &p, Coordinates at, int rows, const u8 *buffer) {
#pragma unroll 1
    for (int i = threadIdx.x % 128; i < rows * SUBTILE_N; i += 128) {
        const int m = u32(i) / SUBTILE_N, n = u32(i) % SUBTILE_N;
        if (at.n + n < out_columns(p))
            *address<Output>(p.out, at.batch, at.m + m, at.n + n) =
                *reinterpret_cast<const Output *>(buffer + buffer_offset(m, n));
    }
}

KM_DEVICE void copy_subtile_packets(const km_gemm_params &p, Coordinates at, int rows, const u8 *buffer) {
    constexpr int PER_PACKET = sizeof(Packet) / sizeof(Output), ACROSS = SUBTILE_N / PER_PACKET,
                  DOWN = 128 / ACROSS;
    const int first_m = threadIdx.x % 128 / ACROSS, n = threadIdx.x % 128 % ACROSS * PER_PACKET;
    if (first_m >= DOWN || at.n + n >= out_columns(p))
        return;
    Output *to = address<Output>(p.out, at.batch, at.m + first_m, 0) + at.n + n;
#pragma unroll 4
    for (int m = first_m; m < rows; m += DOWN, to += DOWN * p.out.row_stride)
        *reinterpret_cast<Packet *>(to) = *reinterpret_cast<const Packet *>(buffer + buffer_offset(m, n));
}

// Stores a tile's index-th subtile. fill(q, buffer) puts a strip of 16 rows of Q into the buffer.
template <typename Fill>
KM_DEVICE void store_subtile(const km_gemm_params &p, const Tile &tile, Place place, u32 index, Fill fill) {
    const Offset offset = from_pq(place.first_p_row(index / SUBTILES_PER_MMA) / P::PER_OUTPUT,
                                  index % SUBTILES_PER_MMA * SUBTILE_Q);
    const Coordinates at = {tile.batch, tile.m + offset.m, tile.n + offset.n};
    u8 *buffer = shared_memory() + STAGING_AT +
                 (place.consumer * STAGING_BUFFERS + index % STAGING_BUFFERS) * SUBTILE_BYTES;
    // A tile whose height comes with the launch may need many low boxes, which the warps share.
    const bool sends = HEIGHT_PER_LAUNCH || place.warp == 0;
    const int box_rows = HEIGHT_PER_LAUNCH ? p.out_box_rows : SUBTILE_M;
    const int rows = FLEXIBLE || GROUPED ? min(SUBTILE_M, live_rows(p, tile) - offset.m) : SUBTILE_M;
    if (rows <= 0) {
        if (STAGING_BUFFERS > 1 && sends)
            commit_stores(); // the wait below counts one group for each turn of a buffer
        return;
    }

    if (sends)
        wait_for_stores<STAGING_BUFFERS - 1>();
    sync_warpgroup(place.consumer);
    if (TILE_P >= 64 || place.warp * 16 < TILE_P) {
#pragma unroll
        for (int q = 0; q < SUBTILE_Q; q += 16)
            fill(q, buffer);
    }
    // TMA writes whole 16-byte units, so it would overrun a row that ends within one. It stops at the
    // output's last row, but not at a group's. The unaligned kernel has no tensor maps.
    const bool by_elements =
        !p.out_aligned || (out_columns(p) * sizeof(Output) % 16 && at.n + SUBTILE_N > out_columns(p));
    const bool by_packets = UNALIGNED || (GROUPED && rows < SUBTILE_M);
    const int rows_inside = min(rows, tile.rows_end(p) - at.m);
    if (!by_packets)
        fence_async_proxy();
    sync_warpgroup(place.consumer);

    if (by_elements) {
        copy_subtile_elements(p, at, rows_inside, buffer);
    } else if (by_packets) {
        copy_subtile_packets(p, at, rows_inside, buffer);
    } else if (sends && elect_one()) {
        const int batch = GROUPED && !p.out.batch_stride ? 0 : at.batch;
#pragma unroll 1
        for (int m = HEIGHT_PER_LAUNCH ? place.warp * box_rows : 0; m < rows; m += 4 * box_rows)
#pragma unroll
            for (int n = 0; n < SUBTILE_N; n += BOX_N)
                store_box({p.tensor_maps[2], at.n + n, at.m + m, 0, batch},
                          shared_address(buffer) + buffer_offset(0, n) + m * BOX_N * sizeof(Output));
    }
    // Every lane commits, most of them an empty group. A second elect_one here would make ptxas doubt that
    // the warp stays converged, and move the main loop out of uniform registers.
    if (sends)
        commit_stores();
}

// All blocks finish their tiles at about the same time, so a staging buffer takes long to drain. A tile's
// last DEFERRED_SUBTILES need not wait for one: they stay in registers until the next tile's main loop is
// under way. That also takes a gate's arithmetic out of the gap between tiles.
struct Store {
    static constexpr int FIRST_DEFERRED = SUBTILES - DEFERRED_SUBTILES;
    DeferredSubtile
        deferred[DEFERRED_SUBTILES ? DEFERRED_SUBTILES : 1]; // a queue, so that one unrolled store serves all
    Tile deferred_tile;
    int next_deferred = SUBTILES; // the index in its tile of deferred[0]

    KM_METHOD void write(const km_gemm_params &p, const Tile &tile, const Outputs &outputs,
                         const Sums &sums) {
#pragma unroll
        for (int i = 0; i < SUBTILES; i++) {
            const int mma = i / SUBTILES_PER_MMA, first_q = i % SUBTILES_PER_MMA * SUBTILE_Q;
            if (i < FIRST_DEFERRED) {
                store_subtile(p, tile, outputs.place, i, [&](int q, u8 *buffer) {
                    RoundedSubtile rounded;
                    rounded.take(p, tile, outputs, sums, mma, first_q, q);
                    rounded.put(outputs.place, q, buffer);
                });
            } else {
#pragma unroll
                for (int q = 0; q < SUBTILE_Q; q += 16)
                    deferred[i - FIRST_DEFERRED].take(p, tile, outputs, sums, mma, first_q, q);
            }
        }
        deferred_tile = tile;
        next_deferred = FIRST_DEFERRED;
    }

    KM_METHOD bool has_deferred() const {
        return DEFERRED_SUBTILES && next_deferred < SUBTILES;
    }

    KM_METHOD void write_next_deferred(const km_gemm_params &p, Place place) {
        store_subtile(p, deferred_tile, place, next_deferred++,
                      [&](int q, u8 *buffer) { deferred[0].put(place, q, buffer); });
#pragma unroll
        for (int i = 1; i < DEFERRED_SUBTILES; i++)
            deferred[i - 1] = deferred[i];
    }

    // Call at each step of the next tile's main loop, over which this spreads the deferred subtiles. The
    // consumers take turns, so that one of them always keeps the tensor cores supplied.
    KM_METHOD void write_due_subtiles(const km_gemm_params &p, Place place, int step) {
        constexpr int TURNS = DEFERRED_SUBTILES * CONSUMERS + 1;
        const auto turn = [&] { return (next_deferred - FIRST_DEFERRED) * CONSUMERS + place.consumer + 1; };
#pragma unroll 1
        while (has_deferred() && stages_of_k(p) * turn() < (step + 1) * TURNS)
            write_next_deferred(p, place);
    }

    // Call after the last tile.
    KM_METHOD void drain(const km_gemm_params &p, Place place) {
#pragma unroll 1
        while (has_deferred())
            write_next_deferred(p, place);
        wait_for_stores<0>();
    }
};
