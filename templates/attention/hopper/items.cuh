// The list of a thread block's items. One warp plans them, and every warp walks their blocks.
//
// A tile's queries share its values, and a weight of zero does not cancel a NaN or an infinity in a value
// that only some of them see. So consumers mark as *suspect* an item of several queries whose sums are not
// finite. A second pass redoes those a query at a time, with zeros in place of all that the query does not
// see.
#pragma once

#include "attention/hopper/layout.cuh"
#include "attention/schedule.cuh"
#include "primitives/async_copy.cuh"

// An item without blocks ends a pass.
struct alignas(16) PlannedItem {
    int first_block, end_block;
    int first_plain_block, end_plain_block; // those in which every row sees every key, but never the last
    KeyRange keys;
    int request_index, key_head;
    km_request request;
    int first_row, end_row;
    u32 partial_row;
    u32 suspect_bit; // marks this item; 0 if it has a single query
};
static_assert(sizeof(PlannedItem) == LISTED_ITEM_BYTES);

using ListPosition = RingPosition<ITEM_BARRIERS_AT>;

KM_DEVICE ListPosition before_first_item() {
    return {LISTED_ITEMS - 1, 1};
}

KM_DEVICE PlannedItem &listed_item(u32 index) {
    return shared_at<PlannedItem>(ITEMS_AT)[index];
}

// Bit i stands for the items of rounds i, i + 32 and so on.
KM_DEVICE u32 &suspect_rounds() {
    return *shared_at<u32>(SUSPECTS_AT);
}

// Runs `pass(suspects)` over all items, with 0, and then over the suspect ones if there are any.
template <typename Pass> KM_DEVICE void for_each_pass(Pass pass) {
    for (u32 suspects = 0;;) {
        pass(suspects);
        if (suspects)
            return;
        sync_threads_anywhere<THREADS>();
        suspects = shuffle(suspect_rounds(), 0);
        if (!suspects)
            return;
    }
}

struct QueryAndHead {
    int query, head;
};

KM_DEVICE QueryAndHead query_and_head(const km_attention_params &p, int key_head, u32 row) {
    const int query = divide(row, p.group);
    return {query, int(key_head * p.group.value + row)};
}

// A warp's position in the blocks of the listed items. It starts at the end of an item before the first.
struct BlockCursor {
    ListPosition position = before_first_item();
    int block = 0, end_block = 0, first_plain_block, end_plain_block;

    KM_METHOD bool is_past_item() const {
        return block >= end_block;
    }

    // False at the end of a pass.
    KM_METHOD bool take_next_item() {
        position.advance(LISTED_ITEMS);
        position.wait_until_full();
        block = shuffle(item().first_block, 0);
        end_block = shuffle(item().end_block, 0);
        first_plain_block = shuffle(item().first_plain_block, 0);
        end_plain_block = shuffle(item().end_plain_block, 0);
        return !is_past_item();
    }

    KM_METHOD const PlannedItem &item() const {
        return listed_item(position.index);
    }
    KM_METHOD bool is_plain() const {
        return block >= first_plain_block & block < end_plain_block;
    }
    KM_METHOD bool ends_item() const {
        return block + 1 == end_block;
    }
    KM_METHOD bool ends_segment() const {
        return ends_item() | u32(block + 1) % SEGMENT_BLOCKS == 0;
    }
};
