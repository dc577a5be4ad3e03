// The constants of Hopper's attention kernel, and what it keeps in shared memory.
//
// Queries, keys and values lie there as wgmma reads them: in chunks of 64 columns, each with swizzled rows of
// 128 bytes. Columns past the width are zeros.
#pragma once

#include "attention/hopper/params.h"
#include "attention/numerics.cuh"
#include "primitives/ring.cuh"

KM_CONSTANT(CACHE_DTYPE);        // of keys and values: IN_DTYPE, or an FP8 dtype
KM_CONSTANT(SOFTCAP);            // whether scores are capped
KM_CONSTANT(VALUES_IN_KEYS);     // MLA: the values are the keys' first columns, and are loaded with them
KM_CONSTANT(TILE_ROWS);          // 16 for mma.sync, or a multiple of 64 for wgmma
KM_CONSTANT(LOADERS);            // the warpgroups that load
KM_CONSTANT(CONSUMERS);          // the warpgroups that compute
KM_CONSTANT(PLANNERS);           // 1 if a warpgroup only plans; 0 if the loader does that too
KM_CONSTANT(STAGES);             // of the ring. Each holds one block's keys, or its values
KM_CONSTANT(FOLDS_IN_SHARED);    // whether wgmma's folded sums are in shared memory, or in the workspace
KM_CONSTANT(LOADER_REGISTERS);   // for each thread that loads or plans
KM_CONSTANT(CONSUMER_REGISTERS); // for each that computes
KM_CONSTANT(SHARED_BYTES);

constexpr bool SHORT_TILE = TILE_ROWS == 16;
constexpr int LOADER_THREADS = LOADERS * 128, THREADS = (LOADERS + CONSUMERS + PLANNERS) * 128;
// Short and medium tiles, the ones with a planner, hold all of a request's rows. Their keys should not push
// the partial results, the page table and the code out of L2.
constexpr bool READS_KEYS_ONCE = PLANNERS;
constexpr int KEY_CHUNKS = (HEAD_SIZE + 63) / 64, VALUE_CHUNKS = (VALUE_SIZE + 63) / 64;

// For wgmma, the loader widens an FP8 cache in shared memory. For mma.sync the stages keep the codes, 128 to
// a chunk, and the consumers widen them in registers.
constexpr bool WIDENS = CACHE_DTYPE != IN_DTYPE && !SHORT_TILE;
constexpr bool KEEPS_CODES = CACHE_DTYPE != IN_DTYPE && SHORT_TILE;

// Of every 16 columns, a lane has two pairs that lie 8 apart or, from FP8 codes, four columns side by side.
constexpr int PAIR_DISTANCE = KEEPS_CODES ? 2 : 8, LANE_DISTANCE = KEEPS_CODES ? 4 : 2;

// A warp that holds sums has 16 rows, and each of its threads has two of them. Warps with the same rows
// divide the columns: four in a short tile, and otherwise two in MLA.
constexpr int THREAD_ROWS = 2, ROW_WARPS = TILE_ROWS / 16;
constexpr int SUMMING_THREADS = SHORT_TILE ? 128 : CONSUMERS * 128;
constexpr int SUM_COLUMNS = VALUE_CHUNKS * 64 * ROW_WARPS / (SUMMING_THREADS / 32);

constexpr int QUERY_CHUNK_BYTES = TILE_ROWS * 128, STAGE_CHUNK_BYTES = BLOCK_KEYS * 128;
constexpr int STAGE_CHUNKS = KEY_CHUNKS > VALUE_CHUNKS ? KEY_CHUNKS : VALUE_CHUNKS;
constexpr int STAGE_BYTES = (KEEPS_CODES ? (STAGE_CHUNKS + 1) / 2 : STAGE_CHUNKS) * STAGE_CHUNK_BYTES;

// A short tile's keys and values go to different consumers, so the even stages are a ring of keys, and the
// odd ones a ring of values. Its queries take a stage among the keys, where other tiles have a buffer for
// them.
constexpr int RINGS = SHORT_TILE && !VALUES_IN_KEYS ? 2 : 1;
static_assert(STAGES % RINGS == 0);

// What one consumer hands to the other for each block, through a ring of its own: a short tile's weights in
// FP32 and their rows' maxima, or else MLA's rounded weights and softmax states.
constexpr int HANDOVERS = SHORT_TILE ? 2 : VALUES_IN_KEYS;
constexpr int HANDOVER_BYTES = SHORT_TILE ? 16 * (BLOCK_KEYS + 4) * 4 : (BLOCK_KEYS / 16 + 1) * 128 * 16;

// The loader is at most STAGES items ahead of the consumers. Up to three more are planned, and the consumers
// hold up to three, so no entry of a list this long is written while it is still needed.
constexpr int LISTED_ITEMS = STAGES + 6, LISTED_ITEM_BYTES = 80;

constexpr int QUERY_AT = STAGES * STAGE_BYTES;
constexpr int FOLDED_AT = QUERY_AT + (SHORT_TILE ? 0 : KEY_CHUNKS * QUERY_CHUNK_BYTES);
constexpr int FOLDED_FLOATS = TILE_ROWS * VALUE_CHUNKS * 64;
static_assert(SHORT_TILE || FOLDS_IN_SHARED || STAGE_CHUNKS * 64 > KM_WIDEST_SHARED_FOLD);
constexpr int HANDOVER_AT = FOLDED_AT + (FOLDS_IN_SHARED ? FOLDED_FLOATS * 4 : 0);
constexpr int ITEMS_AT = HANDOVER_AT + HANDOVERS * HANDOVER_BYTES;
constexpr int ITEM_BARRIERS_AT = ITEMS_AT + LISTED_ITEMS * LISTED_ITEM_BYTES;
constexpr int STAGE_BARRIERS_AT = ITEM_BARRIERS_AT + LISTED_ITEMS * 16;
constexpr int QUERY_BARRIERS_AT = STAGE_BARRIERS_AT + STAGES * 16;
constexpr int HANDOVER_BARRIERS_AT = QUERY_BARRIERS_AT + 16;
constexpr int SUSPECTS_AT = HANDOVER_BARRIERS_AT + HANDOVERS * 16;
static_assert(SUSPECTS_AT + 4 <= SHARED_BYTES);

using Stage = RingPosition<STAGE_BARRIERS_AT>;
using QueryBuffer = RingPosition<QUERY_BARRIERS_AT>; // a ring of one stage
using Handover = RingPosition<HANDOVER_BARRIERS_AT>;

template <typename Type> KM_DEVICE Type *shared_at(u32 offset) {
    return reinterpret_cast<Type *>(shared_memory() + offset);
}

KM_DEVICE u32 address_of(Stage stage) {
    return shared_address(shared_memory()) + stage.index * STAGE_BYTES;
}

KM_DEVICE u32 address_of(QueryBuffer) {
    return shared_address(shared_memory()) + QUERY_AT;
}

// The next stage of the same ring.
KM_DEVICE Stage after(Stage stage) {
#pragma unroll
    for (int ring = 0; ring < RINGS; ring++)
        stage.advance(STAGES);
    return stage;
}

// A consumer's wait for a stage. The loader widens FP8 with ordinary stores, but cannot run their proxy fence
// itself, as that would wait for all its copies in flight.
KM_DEVICE void acquire(Stage stage) {
    stage.wait_until_full();
    if constexpr (WIDENS)
        fence_async_proxy();
}

// Tells the loader that a stage or the query buffer has been read. wgmma reads for a whole warp, so one lane
// speaks for it. In a short tile, each lane answers for its own reads.
constexpr int STAGE_READERS = SHORT_TILE ? SUMMING_THREADS : SUMMING_THREADS / 32;

template <int OFFSET> KM_DEVICE void release(RingPosition<OFFSET> position, bool condition = true) {
    barrier_arrive_if(position.empty(), condition && (SHORT_TILE || threadIdx.x % 32 == 0));
}

KM_DEVICE int lane_index() {
    return threadIdx.x % 32;
}

// A consumer thread's row of the tile, for r below THREAD_ROWS.
KM_DEVICE int tile_row(int r) {
    const int thread = fresh(threadIdx.x) - LOADER_THREADS;
    return thread / 32 % ROW_WARPS * 16 + r * 8 + thread % 32 / 4;
}
