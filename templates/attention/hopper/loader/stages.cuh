// Fills the ring's stages with rows of keys or values, gathered with cp.async, as pages may hold one token.
//
// Eight threads copy 128 bytes of a row, so a warpgroup covers 16 rows in a pass. Each of the eight knows
// where the row of one pass lies. The loader shares its issue slots with the softmax, so a row must cost no
// more than a shuffle, a comparison and a multiplication.
//
// An FP8 cache is widened in place. 128 codes land in the first of the two chunks that they will fill, and
// the threads that copied them widen them a few stages later.
#pragma once

#include "attention/hopper/layout.cuh"
#include "primitives/async_copy.cuh"
#include "primitives/fp8.cuh"

constexpr int PASS_ROWS = LOADER_THREADS / 8, PASSES = BLOCK_KEYS / PASS_ROWS;
constexpr int PACKET_COLUMNS = WIDENS ? 16 : 8; // in the cache
constexpr u32 NO_ROW = ~0u;                     // the number of a row that is filled with zeros

// How many stages are in flight behind the one being widened. The consumers need the other stages.
constexpr int WIDENING_LAG = STAGES > 3 ? STAGES - 3 : 0;

// The row of a block that this thread looks up. There is none if it is BLOCK_KEYS or more.
KM_DEVICE int row_to_look_up() {
    return threadIdx.x % 8 * PASS_ROWS + threadIdx.x / 8;
}

// Where in a stage this thread's first copy lands.
KM_DEVICE u32 first_landing_place() {
    return swizzled<128>(threadIdx.x * sizeof(Packet));
}

// Calls `visit(offset in the stage, first column)` for this thread's copies in a pass.
template <int CHUNKS, typename Visit> KM_DEVICE void for_each_packet(int pass, Visit visit) {
    constexpr int CHUNKS_AT_ONCE = PACKET_COLUMNS / 8;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += CHUNKS_AT_ONCE)
        if (chunk + CHUNKS_AT_ONCE <= CHUNKS || threadIdx.x % 8 < 4)
            visit(chunk * STAGE_CHUNK_BYTES + pass * PASS_ROWS * 128, chunk * 64);
}

// The rows of a block's keys or values: their head, and the number of the one that this thread looked up.
struct Rows {
    u32 head, own_number;
};

struct StageFiller {
    Stage next_to_fill, next_to_widen;
    int unwidened = 0;

    template <int WIDTH>
    KM_METHOD void fill(const km_attention_view &view, const km_row_numbering &numbering, Rows rows) {
        const int own_column = threadIdx.x % 8 * PACKET_COLUMNS;
        const u8 *first_row =
            reinterpret_cast<const u8 *>(row_in<element<CACHE_DTYPE>>(view, 0, rows.head, 0) + own_column);
        asm volatile("" : "+l"(first_row)); // keeps the compiler from recomputing it in every pass
        const Stage stage = next_to_fill;
        next_to_fill = after(stage);
        const u32 to = fresh(address_of(stage) + first_landing_place());
        stage.wait_until_empty();
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const u32 number = __shfl_sync(~0u, rows.own_number, pass, 8);
            const u8 *from = first_row + u64(number) * numbering.unit_bytes;
            for_each_packet<(WIDTH + 63) / 64>(pass, [&](int offset, int column) {
                const bool in_row = column + 8 * PACKET_COLUMNS <= WIDTH || column + own_column < WIDTH;
                copy_or_zero_async(to + offset, from + column * sizeof(element<CACHE_DTYPE>),
                                   number != NO_ROW && in_row);
            });
        }
        if constexpr (WIDENS) {
            group_copies();
            if (++unwidened > WIDENING_LAG) {
                wait_for_copies<WIDENING_LAG>();
                widen_oldest();
            }
        } else {
            barrier_arrive_after_copies(stage.full());
        }
    }

    // Hands over all the stages that have been started.
    KM_METHOD void flush() {
        wait_for_all_copies();
        if constexpr (WIDENS)
            while (unwidened)
                widen_oldest();
    }

    // A thread's codes fill two packets. Those of the second chunk write their odd packet first, which avoids
    // bank conflicts.
    KM_METHOD void widen_oldest() {
        constexpr int ROW_PACKETS = (STAGE_CHUNKS + 1) / 2, AT_ONCE = ROW_PACKETS > 1               ? 1
                                                                      : CONSUMERS > 1 || PASSES < 4 ? 2
                                                                                                    : 4;
        const u32 half = threadIdx.x % 8 / 4;
        const u32 filled = half * STAGE_CHUNK_BYTES +
                           swizzled<128>(threadIdx.x / 8 * 128 + threadIdx.x % 4 * 32 + half * 16);
#pragma unroll 1
        for (int first = 0; first < PASSES; first += AT_ONCE) {
            const u32 rows = next_to_widen.index * STAGE_BYTES + first * PASS_ROWS * 128;
            Packet codes[AT_ONCE][ROW_PACKETS];
#pragma unroll
            for (int pass = 0; pass < AT_ONCE; pass++)
                for_each_packet<STAGE_CHUNKS>(pass, [&](int offset, int column) {
                    codes[pass][column / 128] = *shared_at<Packet>(rows + first_landing_place() + offset);
                });
            __syncwarp();
#pragma unroll
            for (int pass = 0; pass < AT_ONCE; pass++)
                for_each_packet<STAGE_CHUNKS>(pass, [&](int offset, int column) {
                    const u32 *word = codes[pass][column / 128].word;
                    *shared_at<Packet>(rows + filled + offset) =
                        widened(half ? word[2] : word[0], half ? word[3] : word[1]);
                    *shared_at<Packet>(rows + (filled ^ 16) + offset) =
                        widened(half ? word[0] : word[2], half ? word[1] : word[3]);
                });
        }
        barrier_arrive(next_to_widen.full());
        next_to_widen = after(next_to_widen);
        unwidened--;
    }

    KM_DEVICE Packet widened(u32 low, u32 high) {
        const auto pair = [](u16 codes) { return widen_fp8_pair<CACHE_DTYPE, IN_DTYPE>(codes); };
        u16 codes[4]; // taken apart like this, the halves cost no instruction
        asm("mov.b32 {%0, %1}, %4; mov.b32 {%2, %3}, %5;"
            : "=h"(codes[0]), "=h"(codes[1]), "=h"(codes[2]), "=h"(codes[3])
            : "r"(low), "r"(high));
        return {{pair(codes[0]), pair(codes[1]), pair(codes[2]), pair(codes[3])}};
    }
};
