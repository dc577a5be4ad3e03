// Fills the ring's stages with rows of keys or values. Each warp takes WARP_ROWS successive rows of a block,
// and each of its lanes knows where one of them lies.
//
// If they lie in runs of KM_RUN_ROWS, as in larger pages or in slots that were allocated together, TMA copies
// them. Otherwise cp.async gathers them: eight threads copy 128 bytes of a row, so a warp covers four rows in
// a pass. The loader shares its issue slots with the softmax, so a row must cost no more than a shuffle, a
// comparison and a multiplication.
//
// For wgmma, an FP8 cache is widened in place. 128 codes land in the first of the two chunks that they will
// fill, and the threads that copied them widen them a few stages later.
#pragma once

#include "attention/hopper/codes.cuh"
#include "attention/keys/requests.cuh"
#include "primitives/async_copy.cuh"
#include "primitives/tma.cuh"

constexpr int WARP_ROWS = BLOCK_KEYS / (LOADERS * 4), PASSES = WARP_ROWS / 4;
constexpr int KEY_RING = 0, VALUE_RING = RINGS - 1;
constexpr int PACKET_COLUMNS = sizeof(Packet) / sizeof(element<CACHE_DTYPE>);
constexpr u32 NO_ROW = ~0u; // the number of a row that is filled with zeros

// How many stages are in flight behind the one being widened. The consumers need the other stages.
constexpr int WIDENING_LAG = STAGES > 3 ? STAGES - 3 : 0;

KM_DEVICE int first_row_of_warp() {
    return threadIdx.x / 32 * WARP_ROWS;
}

// Where in a stage a byte of this thread's row of the first pass lies.
KM_DEVICE u32 first_place_of(int byte) {
    return swizzled<128>((first_row_of_warp() + lane_index() / 8) * 128 + byte);
}

// The same byte of its row in another pass. Four rows further down, the swizzle flips one bit.
KM_DEVICE u32 in_pass(u32 first_place, int pass) {
    return (first_place ^ pass % 2 * 64) + pass * 4 * 128;
}

// Where a row's columns from `column` on start, for a multiple of the columns that eight threads copy.
KM_DEVICE constexpr int offset_of(int column) {
    return column / (KEEPS_CODES ? 128 : 64) * STAGE_CHUNK_BYTES;
}

// Calls `visit(column)` for each such multiple at which this thread has a packet to copy.
template <int CHUNKS, typename Visit> KM_DEVICE void for_each_packet(Visit visit) {
#pragma unroll
    for (int column = 0; column < CHUNKS * 64; column += 8 * PACKET_COLUMNS)
        if (column + 8 * PACKET_COLUMNS <= CHUNKS * 64 || threadIdx.x % 8 < 4)
            visit(column);
}

// The rows of a block's keys or values: their head, and the number of the one that this thread looked up.
struct Rows {
    u32 head, own_number;
};

template <int WIDTH>
KM_DEVICE void gather_rows(Stage stage, const km_attention_view &view, const km_row_numbering &numbering,
                           Rows rows) {
    const int own_column = threadIdx.x % 8 * PACKET_COLUMNS;
    const u8 *first_row =
        reinterpret_cast<const u8 *>(row_in<element<CACHE_DTYPE>>(view, 0, rows.head, 0) + own_column);
    asm volatile("" : "+l"(first_row)); // keeps the compiler from recomputing it in every pass
    const u32 to = fresh(address_of(stage) + first_place_of(threadIdx.x % 8 * sizeof(Packet)));
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        const u32 number = shuffle(rows.own_number, pass * 4 + lane_index() / 8);
        const u8 *from = first_row + u64(number) * numbering.unit_bytes;
        for_each_packet<(WIDTH + 63) / 64>([&](int column) {
            const bool in_row = column + 8 * PACKET_COLUMNS <= WIDTH || column + own_column < WIDTH;
            copy_or_zero_async(in_pass(to, pass) + offset_of(column),
                               from + column * sizeof(element<CACHE_DTYPE>), number != NO_ROW && in_row);
        });
    }
}

// TMA's coordinates are signed, which also rules out NO_ROW.
KM_DEVICE bool lie_in_runs(Rows rows) {
    const u32 first = __shfl_sync(~0u, rows.own_number, 0, KM_RUN_ROWS);
    const bool is_in_run = int(rows.own_number) >= 0 & rows.own_number == first + lane_index() % KM_RUN_ROWS;
    return __all_sync(~0u, is_in_run | lane_index() >= WARP_ROWS);
}

template <int WIDTH>
KM_DEVICE void copy_runs(Stage stage, const km_attention_view &view, const void *map, Rows rows) {
    constexpr int BOX_COLUMNS = 8 * PACKET_COLUMNS, ROW_BOXES = (WIDTH + BOX_COLUMNS - 1) / BOX_COLUMNS;
    const u32 to = shuffle(address_of(stage) + first_row_of_warp() * 128, 0);
    const int head = shuffle(view.head_stride ? rows.head : 0, 0);
    const int numbers[] = {int(shuffle(rows.own_number, 0)), int(shuffle(rows.own_number, KM_RUN_ROWS))};
    if (!elect_one())
        return;
    barrier_expect_more(stage.full(), WARP_ROWS * ROW_BOXES * 128);
#pragma unroll
    for (int row = 0; row < WARP_ROWS; row += KM_RUN_ROWS)
#pragma unroll
        for (int column = 0; column < WIDTH; column += BOX_COLUMNS)
            load_box(to + row * 128 + offset_of(column), {map, column, numbers[row / KM_RUN_ROWS], head, 0},
                     stage.full(), READS_KEYS_ONCE);
}

struct StageFiller {
    Stage next_to_fill[2] = {{0}, {1}}; // of each ring
    Stage next_to_widen;
    int unwidened = 0;

    template <int RING> KM_METHOD Stage take() {
        const Stage stage = next_to_fill[RING];
        next_to_fill[RING] = after(stage);
        return stage;
    }

    template <int WIDTH>
    KM_METHOD void fill(Stage stage, const km_attention_view &view, const km_row_numbering &numbering,
                        const void *map, Rows rows) {
        const bool uses_tma = !WIDENS && lie_in_runs(rows);
        stage.wait_until_empty();
        if (uses_tma)
            copy_runs<WIDTH>(stage, view, map, rows);
        else
            gather_rows<WIDTH>(stage, view, numbering, rows);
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
        const u32 start = next_to_widen.index * STAGE_BYTES;
        const u32 landed = start + first_place_of(threadIdx.x % 8 * sizeof(Packet));
        const u32 filled =
            start + half * STAGE_CHUNK_BYTES + first_place_of(threadIdx.x % 4 * 32 + half * 16);
#pragma unroll 1
        for (int first = 0; first < PASSES; first += AT_ONCE) {
            Packet codes[AT_ONCE][ROW_PACKETS];
#pragma unroll
            for (int pass = 0; pass < AT_ONCE; pass++)
                for_each_packet<STAGE_CHUNKS>([&](int column) {
                    codes[pass][column / 128] =
                        *shared_at<Packet>(in_pass(landed, first + pass) + offset_of(column));
                });
            __syncwarp();
#pragma unroll
            for (int pass = 0; pass < AT_ONCE; pass++)
                for_each_packet<STAGE_CHUNKS>([&](int column) {
                    const u32 *word = codes[pass][column / 128].word;
                    *shared_at<Packet>(in_pass(filled, first + pass) + offset_of(column)) =
                        widened(half ? word[2] : word[0], half ? word[3] : word[1]);
                    *shared_at<Packet>(in_pass(filled ^ 16, first + pass) + offset_of(column)) =
                        widened(half ? word[0] : word[2], half ? word[1] : word[3]);
                });
        }
        barrier_arrive(next_to_widen.full());
        next_to_widen = after(next_to_widen);
        unwidened--;
    }

    KM_DEVICE Packet widened(u32 low, u32 high) {
        Packet packet;
        widen_codes(low, packet.word[0], packet.word[1]);
        widen_codes(high, packet.word[2], packet.word[3]);
        return packet;
    }
};
