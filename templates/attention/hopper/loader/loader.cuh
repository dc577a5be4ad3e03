// The loader, of one or two warpgroups. It loads each item's queries, and fills the ring in the order in
// which the consumers read: each block's keys, and then the values of the block before, even if that was
// another item's.
//
// cp.async's copies arrive on a barrier once they have landed. The PTX ISA asks for a proxy fence between
// such writes and wgmma. None follows here, as in CUTLASS's cp.async main loop for sm_90.
#pragma once

#include "attention/hopper/loader/queries.cuh"
#include "attention/hopper/loader/stages.cuh"
#include "attention/hopper/planner.cuh"

// A block, and the one key in it that this thread looks up.
struct BlockToLoad {
    u32 item_index, starts_item;
    u32 key;   // NO_ROW if the item does not read it
    u32 batch; // as batch_of_key gave it
};

struct Loader {
    const km_hopper_attention_params &params;
    const km_attention_params &p = params.call;
    BlockCursor cursor;
    StageFiller stages;
    QueryBuffer query_buffer;

    // Starts the read of the page table for the cursor's block, and does not wait for it.
    KM_METHOD BlockToLoad look_up(bool starts_item) const {
        const PlannedItem &item = cursor.item();
        const int key = cursor.block * BLOCK_KEYS + first_row_of_warp() + lane_index();
        const bool is_read = lane_index() < WARP_ROWS & key >= item.keys.first & key < item.keys.end;
        return {cursor.position.index, starts_item, is_read ? key : NO_ROW,
                batch_of_key(p, item.request_index, is_read ? key : 0)};
    }

    KM_METHOD Rows rows_of(const BlockToLoad &block, const km_row_numbering &numbering) const {
        const PlannedItem &item = listed_item(block.item_index);
        const KeyPlace place = place_in_batch(p, block.batch, item.request.first_key, block.key);
        const u32 number = place.batch * numbering.batch_units + place.row * numbering.row_units;
        return {u32(item.key_head), block.key == NO_ROW ? NO_ROW : number};
    }

    KM_METHOD void fill_query_buffer(const PlannedItem &item) {
        // To free the buffer, the consumers may need stages that are still to be widened.
        if (WIDENS && !__all_sync(~0u, query_buffer.is_empty()))
            stages.flush();
        load_queries(p, item, query_buffer);
        query_buffer.advance(1);
    }

    // False at the end of a pass.
    KM_METHOD bool take_next_item(Planner &planner, int warp) {
        if (!PLANNERS && warp == 0)
            list_after(cursor.position, planner.next_item(p));
        const bool exists = cursor.take_next_item();
        if constexpr (PLANNERS)
            barrier_arrive_if(cursor.position.empty(), threadIdx.x == 0);
        return exists;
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
            if (starts_item && steps & LOOK_UP && !take_next_item(planner, warp))
                steps -= LOOK_UP;
            const BlockToLoad next = look_up(starts_item);
            cursor.block++;
            if (steps & KEYS)
                stages.fill<HEAD_SIZE>(stages.take<KEY_RING>(), p.key, p.key_rows, params.key_map,
                                       rows_of(current, p.key_rows));
            if (steps & VALUES)
                stages.fill<VALUE_SIZE>(stages.take<VALUE_RING>(), p.value, p.value_rows, params.value_map,
                                        values);
            if (SHORT_TILE && starts_item && steps & LOOK_UP)
                load_queries(p, cursor.item(), stages.take<KEY_RING>());
            if (!SHORT_TILE && current.starts_item && steps & KEYS)
                fill_query_buffer(listed_item(current.item_index));
            values = rows_of(current, p.value_rows);
            current = next;
        }
        stages.flush();
    }
};

KM_DEVICE void load(const km_hopper_attention_params &params, int warp) {
    Loader loader = {params};
    for_each_pass([&](u32 suspects) { loader.run_pass(suspects, warp); });
}
