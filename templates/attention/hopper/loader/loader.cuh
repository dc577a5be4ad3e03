// The loader, of one or two warpgroups. It loads each item's queries, and fills the ring in the order in
// which the consumers read: each block's keys, and then the values of the block before, even if that was
// another item's.
//
// Copies arrive on a barrier once they have landed. The PTX ISA asks for a proxy fence between such writes
// and wgmma. None follows here, as in CUTLASS's cp.async main loop for sm_90.
#pragma once

#include "attention/hopper/items.cuh"
#include "attention/hopper/loader/stages.cuh"

KM_DEVICE void copy_queries(const km_attention_params &p, const PlannedItem &item, QueryBuffer buffer) {
#pragma unroll 1
    for (int first = 0; first < TILE_ROWS; first += PASS_ROWS) {
        const int row = first + threadIdx.x / 8;
        const QueryAndHead own = query_and_head(p, item.key_head, item.first_row + row);
        const int token = item.request.first_token + own.query;
        const u16 *front = row_in<u16>(p.query, item.request_index, own.head, token);
        const u16 *tail = row_in<u16>(p.query_tail, item.request_index, own.head, token) - p.query_columns;
        const bool exists = item.first_row + row < item.end_row;
        const int wgmma_row = THREAD_ROWS == 2 ? row : row / 8 * 16 + row % 8;
        const u32 to = address_of(buffer) + swizzled<128>(wgmma_row * 128 + threadIdx.x % 8 * 16);
#pragma unroll
        for (int chunk = 0; chunk < KEY_CHUNKS; chunk++) {
            const int column = chunk * 64 + threadIdx.x % 8 * 8;
            copy_or_zero_async(to + chunk * QUERY_CHUNK_BYTES,
                               (column < p.query_columns ? front : tail) + column,
                               exists && column < HEAD_SIZE);
        }
    }
}

// A block, and the one key in it that this thread looks up.
struct BlockToLoad {
    u32 item_index, starts_item;
    u32 key;   // NO_ROW if the item does not read it
    u32 batch; // as batch_of_key gave it
};

struct Loader {
    const km_attention_params &p;
    BlockCursor cursor;
    StageFiller stages;
    QueryBuffer query_buffer;

    // Starts the read of the page table for the cursor's block, and does not wait for it.
    KM_METHOD BlockToLoad look_up(bool starts_item) const {
        const PlannedItem &item = cursor.item();
        const int key = cursor.block * BLOCK_KEYS + row_to_look_up();
        const bool is_read = row_to_look_up() < BLOCK_KEYS & key >= item.keys.first & key < item.keys.end;
        return {cursor.position.index, starts_item, is_read ? key : NO_ROW,
                batch_of_key(p, item.request_index, is_read ? key : 0)};
    }

    KM_METHOD Rows rows_of(const BlockToLoad &block, const km_row_numbering &numbering) const {
        const PlannedItem &item = listed_item(block.item_index);
        const KeyPlace place = place_in_batch(p, block.batch, item.request.first_key, block.key);
        const u32 number = place.batch * numbering.batch_units + place.row * numbering.row_units;
        return {u32(item.key_head), block.key == NO_ROW ? NO_ROW : number};
    }

    KM_METHOD void load_queries(const PlannedItem &item) {
        // To free the buffer, the consumers may need stages that are still to be widened.
        if (WIDENS && !__all_sync(~0u, query_buffer.is_empty()))
            stages.flush();
        query_buffer.wait_until_empty();
        copy_queries(p, item, query_buffer);
        barrier_arrive_after_copies(query_buffer.full());
        query_buffer.advance(QUERY_BUFFERS);
    }

    // The loop is a pipeline of three steps: it looks up one block, loads the keys of the one before, and the
    // values of the one before that. The look-up comes first, or it would return only after those loads.
    KM_METHOD void run_pass(u32 suspects, int warp) {
        Planner planner = {suspects};
        BlockToLoad current = {};
        Rows values = {};
        // A bit for each step that has a block to work on, after a first for whether more blocks may come.
        enum { LOOK_UP = 1, KEYS = 2, VALUES = VALUES_IN_KEYS ? 0 : 4 };
#pragma unroll 1
        for (u32 steps = LOOK_UP; steps & (LOOK_UP | KEYS | VALUES); steps = steps << 1 | steps & LOOK_UP) {
            const bool starts_item = cursor.is_past_item();
            if (starts_item && steps & LOOK_UP) {
                if (warp == 0)
                    planner.plan_next(p, cursor.position);
                if (!cursor.take_next_item())
                    steps -= LOOK_UP;
            }
            const BlockToLoad next = look_up(starts_item);
            cursor.block++;
            if (steps & KEYS)
                stages.fill<HEAD_SIZE>(p.key, p.key_rows, rows_of(current, p.key_rows));
            if (steps & VALUES)
                stages.fill<VALUE_SIZE>(p.value, p.value_rows, values);
            if (current.starts_item && steps & KEYS)
                load_queries(listed_item(current.item_index));
            values = rows_of(current, p.value_rows);
            current = next;
        }
        stages.flush();
    }
};

KM_DEVICE void load(const km_attention_params &p, int warp) {
    Loader loader = {p};
    for_each_pass([&](u32 suspects) { loader.run_pass(suspects, warp); });
}
