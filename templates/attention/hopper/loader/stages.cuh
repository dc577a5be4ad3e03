// Fills the ring's stages with rows of keys or values, gathered with cp.async, as pages may hold one token.
//
// Eight threads copy 128 bytes of a row, so the warpgroup covers 16 rows in a pass. Each of the eight knows
// where the row of one pass lies. The loader shares its issue slots with the softmax, so a row must cost no
// more than a shuffle, a comparison and a multiplication.
//
// An FP8 cache is widened in place. A thread's 16 codes land on one of the two packets that they will fill,
// and the same thread widens them a few stages later.
#pragma once

#include "attention/hopper/layout.cuh"
#include "primitives/async_copy.cuh"
#include "primitives/fp8.cuh"

constexpr bool WIDENS = CACHE_DTYPE != IN_DTYPE;
constexpr int PASSES = BLOCK_KEYS / 16;
constexpr int PACKET_COLUMNS = WIDENS ? 16 : 8; // in the cache
constexpr u32 NO_ROW = ~0u;                     // the number of a row that is filled with zeros

// How many stages are in flight behind the one being widened. The consumers need the other stages.
constexpr int WIDENING_LAG = STAGES > 3 ? STAGES - 3 : 0;

// The row of a block that this thread looks up. There is none if it is BLOCK_KEYS or more.
KM_DEVICE int row_to_look_up() {
    return threadIdx.x % 8 * 16 + threadIdx.x / 8;
}

// Where in a stage this thread's first copy lands. With FP8, the threads of a row's second chunk take the
// odd packet of their two, which avoids bank conflicts.
KM_DEVICE u32 first_landing_place() {
    const u32 row = threadIdx.x / 8, lane = threadIdx.x % 8;
    if (!WIDENS)
        return swizzled<128>(row * 128 + lane * 16);
    return lane / 4 * STAGE_CHUNK_BYTES + swizzled<128>(row * 128 + lane % 4 * 32 + lane / 4 * 16);
}

// Calls `visit(pass, offset in the stage, first column)` for this thread's packets of a stage.
template <int CHUNKS, typename Visit> KM_DEVICE void for_each_packet(int pass, Visit visit) {
    constexpr int CHUNKS_AT_ONCE = PACKET_COLUMNS / 8;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += CHUNKS_AT_ONCE)
        if (chunk + CHUNKS_AT_ONCE <= CHUNKS || threadIdx.x % 8 < 4)
            visit(chunk * STAGE_CHUNK_BYTES + pass * 16 * 128, chunk * 64);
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
        const Stage stage = take_next(next_to_fill);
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

    KM_METHOD void widen_oldest() {
        const Stage stage = take_next(next_to_widen);
        const u32 landed = stage.index * STAGE_BYTES + first_landing_place();
        const bool is_odd = threadIdx.x % 8 >= 4;
#pragma unroll(LOADER_REGISTERS ? 2 : PASSES)
        for (int pass = 0; pass < PASSES; pass++)
            for_each_packet<STAGE_CHUNKS>(pass, [&](int offset, int) {
                const Packet codes = *shared_at<Packet>(landed + offset);
                const u32 *word = codes.word;
                *shared_at<Packet>(landed + offset) =
                    widened(is_odd ? word[2] : word[0], is_odd ? word[3] : word[1]);
                *shared_at<Packet>((landed ^ 16) + offset) =
                    widened(is_odd ? word[0] : word[2], is_odd ? word[1] : word[3]);
            });
        fence_async_proxy();
        barrier_arrive(stage.full());
        unwidened--;
    }

    KM_DEVICE Packet widened(u32 low, u32 high) {
        const auto pair = [](u16 codes) { return widen_fp8_pair<CACHE_DTYPE, IN_DTYPE>(codes); };
        return {{pair(low), pair(low >> 16), pair(high), pair(high >> 16)}};
    }
};
