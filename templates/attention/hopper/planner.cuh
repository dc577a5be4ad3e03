// Turns the schedule into a thread block's list of items.
#pragma once

#include "attention/hopper/items.cuh"

// One warp's walk through the schedule, for one pass.
struct Planner {
    u32 suspects;
    u32 round = 0;
    int rows_done = 0; // of an item that is being redone
    Schedule<TILE_ROWS> schedule;

    KM_METHOD PlannedItem next_item(const km_attention_params &p) {
        while (suspects && !(suspects >> round % 32 & 1))
            round++;
        Item item;
        return schedule.find(p, item_in_round(round), item) ? plan(p, item) : PlannedItem{};
    }

    KM_METHOD PlannedItem plan(const km_attention_params &p, const Item &item) {
        const int first_row = item.first_row + rows_done;
        const int tile_end = lesser(item.first_row + TILE_ROWS, item.request.queries * p.group.value);
        const int first_query = query_and_head(p, 0, first_row).query;
        const int end_row = suspects ? lesser((first_query + 1) * p.group.value, tile_end) : tile_end;
        const int last_query = query_and_head(p, 0, end_row - 1).query;
        const u32 suspect_bit = u32(last_query > first_query) << round % 32;
        rows_done = end_row < tile_end ? end_row - item.first_row : 0;
        round += rows_done == 0;

        const auto blocks_up_to = [](u32 key) { return int((key + BLOCK_KEYS - 1) / BLOCK_KEYS); };
        const KeyRange keys = keys_of_item(p, item, first_query, last_query);
        const int first_block = u32(keys.first) / BLOCK_KEYS;
        const int end_block = greater(blocks_up_to(keys.end), first_block + 1); // rows without keys get zeros
        const int shared_first = visible_keys(p, item.request, last_query, last_query).first;
        const u32 shared_end = visible_keys(p, item.request, first_query, first_query).end;
        return {first_block,
                end_block,
                blocks_up_to(shared_first),
                lesser(shared_end / BLOCK_KEYS, end_block - 1),
                keys,
                item.request_index,
                item.key_head,
                item.request,
                first_row,
                end_row,
                item.partial_row,
                suspect_bit};
    }
};

KM_DEVICE void list_after(ListPosition position, const PlannedItem &item) {
    position.advance(LISTED_ITEMS);
    if (elect_one()) {
        listed_item(position.index) = item;
        barrier_arrive(position.full());
    }
}

// For a warpgroup that only plans. Planning an item takes about a microsecond, in which a loader would issue
// no copy. An item is listed once the loader has taken the one before, and arrived on that entry's empty
// barrier.
KM_DEVICE void plan_ahead(const km_attention_params &p, int warp) {
    ListPosition position = before_first_item();
    for_each_pass([&](u32 suspects) {
        Planner planner = {suspects};
        for (bool has_more = warp == 0; has_more; position.advance(LISTED_ITEMS)) {
            const PlannedItem item = planner.next_item(p);
            barrier_wait(position.empty(), position.parity);
            list_after(position, item);
            has_more = item.first_block < item.end_block;
        }
    });
}
