// The constants of Hopper's attention kernel, and what it keeps in shared memory.
//
// Queries, keys and values lie there as wgmma reads them: in chunks of 64 columns, each with swizzled rows of
// 128 bytes. Columns past the width are zeros.
#pragma once

#include "attention/numerics.cuh"
#include "primitives/ring.cuh"

KM_CONSTANT(CACHE_DTYPE);      // of keys and values: IN_DTYPE, or an FP8 dtype
KM_CONSTANT(SOFTCAP);          // whether scores are capped
KM_CONSTANT(VALUES_IN_KEYS);   // MLA: the values are the keys' first columns, and are loaded with them
KM_CONSTANT(LOADERS);          // the warpgroups that load
KM_CONSTANT(CONSUMERS);        // the warpgroups that compute
KM_CONSTANT(THREAD_ROWS);      // wgmma gives each thread two rows. A short tile uses only the first
KM_CONSTANT(STAGES);           // of the ring. Each holds one block's keys, or its values
KM_CONSTANT(FOLDS_IN_SHARED);  // whether the folded sums are in shared memory, or in the workspace
KM_CONSTANT(LOADER_REGISTERS); // for each thread; 0 if all warpgroups keep what they start with
KM_CONSTANT(CONSUMER_REGISTERS);
KM_CONSTANT(SHARED_BYTES);

constexpr int LOADER_THREADS = LOADERS * 128, THREADS = (LOADERS + CONSUMERS) * 128;
constexpr bool WIDENS = CACHE_DTYPE != IN_DTYPE;
constexpr int KEY_CHUNKS = (HEAD_SIZE + 63) / 64, VALUE_CHUNKS = (VALUE_SIZE + 63) / 64;

// Consumers divide a tile's rows among them, except in MLA, where they divide its 512 columns of sums.
constexpr int ROW_GROUPS = VALUES_IN_KEYS ? 1 : CONSUMERS;
constexpr int CONSUMER_ROWS = 32 * THREAD_ROWS, TILE_ROWS = ROW_GROUPS * CONSUMER_ROWS;
constexpr int SUM_COLUMNS = VALUE_CHUNKS * 64 * ROW_GROUPS / CONSUMERS;

constexpr int QUERY_CHUNK_BYTES = ROW_GROUPS * 64 * 128, STAGE_CHUNK_BYTES = BLOCK_KEYS * 128;
constexpr int STAGE_CHUNKS = KEY_CHUNKS > VALUE_CHUNKS ? KEY_CHUNKS : VALUE_CHUNKS;
constexpr int STAGE_BYTES = STAGE_CHUNKS * STAGE_CHUNK_BYTES;

// A short tile fills every other group of eight rows, so the groups between can hold the next item's queries.
constexpr int QUERY_BUFFERS = 2 / THREAD_ROWS;

// What a thread of MLA's first consumer hands to the second for each block: its weights and softmax states.
constexpr int HANDOVER_PACKETS = VALUES_IN_KEYS ? BLOCK_KEYS / 16 + 1 : 0;

// The loader is at most STAGES items ahead of the consumers. It plans up to two more, and the consumers hold
// up to three, so no entry of a list this long is written while it is still needed.
constexpr int LISTED_ITEMS = STAGES + 5, LISTED_ITEM_BYTES = 80;

constexpr int QUERY_AT = STAGES * STAGE_BYTES;
constexpr int FOLDED_AT = QUERY_AT + KEY_CHUNKS * QUERY_CHUNK_BYTES;
constexpr int FOLDED_FLOATS = CONSUMERS * CONSUMER_ROWS * SUM_COLUMNS;
static_assert(FOLDS_IN_SHARED || HEAD_SIZE > KM_WIDEST_SHARED_FOLD || VALUE_SIZE > KM_WIDEST_SHARED_FOLD);
constexpr int HANDOVER_AT = FOLDED_AT + (FOLDS_IN_SHARED ? FOLDED_FLOATS * 4 : 0);
constexpr int ITEMS_AT = HANDOVER_AT + HANDOVER_PACKETS * 128 * 16;
constexpr int ITEM_BARRIERS_AT = ITEMS_AT + LISTED_ITEMS * LISTED_ITEM_BYTES;
constexpr int STAGE_BARRIERS_AT = ITEM_BARRIERS_AT + LISTED_ITEMS * 16;
constexpr int QUERY_BARRIERS_AT = STAGE_BARRIERS_AT + STAGES * 16;
constexpr int HANDOVER_BARRIERS_AT = QUERY_BARRIERS_AT + QUERY_BUFFERS * 16;
constexpr int SUSPECTS_AT = HANDOVER_BARRIERS_AT + 16;
static_assert(SUSPECTS_AT + 4 <= SHARED_BYTES);

using Stage = RingPosition<STAGE_BARRIERS_AT>;
using QueryBuffer = RingPosition<QUERY_BARRIERS_AT>;
using Handover = RingPosition<HANDOVER_BARRIERS_AT>; // a ring of one stage

template <typename Type> KM_DEVICE Type *shared_at(u32 offset) {
    return reinterpret_cast<Type *>(shared_memory() + offset);
}

KM_DEVICE u32 address_of(Stage stage) {
    return shared_address(shared_memory()) + stage.index * STAGE_BYTES;
}

KM_DEVICE u32 address_of(QueryBuffer buffer) {
    return shared_address(shared_memory()) + QUERY_AT + (QUERY_BUFFERS > 1 ? buffer.index * 8 * 128 : 0);
}

KM_DEVICE Stage after(Stage stage) {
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

// Tells the loader that this consumer warp has read a stage or the query buffer.
template <int OFFSET> KM_DEVICE void release(RingPosition<OFFSET> position, bool condition = true) {
    barrier_arrive_if(position.empty(), condition && threadIdx.x % 32 == 0);
}

// A consumer thread's row of the tile, for r below THREAD_ROWS.
KM_DEVICE int tile_row(int r) {
    const int thread = fresh(threadIdx.x) - LOADER_THREADS;
    return thread / 32 % (4 * ROW_GROUPS) * 8 * THREAD_ROWS + r * 8 + thread % 32 / 4;
}
