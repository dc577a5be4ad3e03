// Which rows a thread block has, and which of them walk the keys together.
//
// Under a mask, each row counts its keys from its own first visible one, while a stage has the same keys for
// all rows. So a thread block makes passes over the keys, each for the rows that start on a stage's first
// key. Without a mask, a single pass serves them all.
#pragma once

#include "attention/portable/layout.cuh"

// A row's state. One that waits ALONE gets a pass of its own, in which hidden values are loaded as zeros.
enum { DONE, WAITING, ALONE };

KM_DEVICE void list_rows(const km_attention_params &p, const Item &item) {
    for (int slot = fresh(threadIdx.x); slot < TILE_ROWS; slot += THREADS) {
        u32 index = item.first_row + slot;
        int query = divide(index, p.group);
        const bool exists = query < item.request.queries;
        query = exists ? query : 0;
        km_attention_row &row = shared().rows[slot];
        const int head = item.key_head * p.group.value + index;
        if constexpr (HAS_MASK) {
            const km_attention_mask &mask = p.mask;
            const int plane =
                (item.request_index % mask.batch * mask.heads + head % mask.heads) * mask.queries;
            if (mask.order)
                query = mask.order[plane + query];
            row.span = mask.spans[plane + query % mask.queries];
            row.mask = row_in<MaskElement>(mask.view, item.request_index, head, query);
        } else {
            const KeyRange keys = keys_of_item(p, item, query, query);
            row.span = {keys.first, keys.end, 0.0f, KM_SPAN_PLAIN};
            row.log_sum =
                row_in<float>(p.log_sums, item.request_index, head, item.request.first_token + query);
        }
        row.head = head;
        row.token = item.request.first_token + query;
        row.out = row_in<Element>(p.out, item.request_index, head, row.token);
        row.partial_row =
            item.partial_row == NOT_SPLIT ? NOT_SPLIT : item.partial_row + query * p.heads + head;
        row.state = exists ? WAITING : DONE;
    }
}

// The least of the lanes' values, which are not negative.
KM_DEVICE int warp_min(int value) {
    return ~warp_max(~u32(value));
}

constexpr int PAST_ALL_KEYS = 0x7fffffff;

// All threads make the same pass from the rows' states, which must not change meanwhile.
struct Pass {
    int leader; // the first row that is not done, or TILE_ROWS
    bool alone;
    KeyRange keys; // the only ones that are read
    // The rest is about this warp's rows in the pass.
    u32 members;    // bit r: this lane's r-th row is one
    KeyRange any;   // the keys that some of them may see
    KeyRange all;   // the keys that lie in all their spans
    bool all_plain; // none of them needs the mask

    // Rows whose spans lie apart could share a pass too, but it would load all the keys between them.
    KM_METHOD bool takes(int slot) const {
        const km_key_span &own = shared().rows[slot].span, &lead = shared().rows[leader].span;
        if (alone)
            return slot == leader;
        return shared().rows[slot].state == WAITING &&
               (!HAS_MASK || ((own.first - lead.first) % STAGE_KEYS == 0 && own.first <= lead.end &&
                              lead.first <= own.end));
    }

    // False when every row is done.
    KM_METHOD bool plan() {
        leader = TILE_ROWS;
        for (int slot = lane_index(); slot < TILE_ROWS; slot += KM_WARP)
            if (shared().rows[slot].state != DONE)
                leader = lesser(leader, slot);
        leader = warp_min(leader);
        if (leader == TILE_ROWS)
            return false;
        alone = shared().rows[leader].state == ALONE;

        keys = {PAST_ALL_KEYS, 0};
        for (int slot = lane_index(); slot < TILE_ROWS; slot += KM_WARP) {
            const km_key_span &span = shared().rows[slot].span;
            if (takes(slot))
                keys = {lesser(keys.first, span.first), greater(keys.end, span.end)};
        }
        keys = {warp_min(keys.first), int(warp_max(keys.end))};
        plan_warp();
        return true;
    }

    KM_METHOD void plan_warp() {
        members = 0;
        any = {PAST_ALL_KEYS, 0};
        all = {0, PAST_ALL_KEYS};
        all_plain = true;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            if (!takes(warp_first_row() + row_in_warp(r)))
                continue;
            const km_key_span &span = lane_row(r).span;
            members |= 1 << r;
            any = {lesser(any.first, span.first), greater(any.end, span.end)};
            all = {greater(all.first, span.first), lesser(all.end, span.end)};
            all_plain &= span.kind == KM_SPAN_PLAIN;
        }
        any = {warp_min(any.first), int(warp_max(any.end))};
        all = {int(warp_max(all.first)), warp_min(all.end)};
        all_plain = !HAS_MASK || !warp_max(!all_plain);
    }

    // Where the walk starts: at the earliest block of keys that a row needs.
    KM_METHOD int first_key() const {
        return HAS_MASK ? keys.first : keys.first & -BLOCK_KEYS;
    }

    // Whether some row of this warp may see a key of the stage that starts at `key`.
    KM_METHOD bool warp_sees(int key) const {
        return key < any.end && key + STAGE_KEYS > any.first;
    }

    // The compiler would otherwise keep each answer in a register of its own throughout the pass.
    KM_METHOD bool has_lane_row(int r) const {
        return fresh(members) >> r & 1;
    }

    // Whether one of the lane's r-th row's blocks, or segments, of KEYS keys starts at `key`.
    template <int KEYS> KM_METHOD bool row_starts(int r, int key) const {
        return HAS_MASK ? has_lane_row(r) && u32(key - lane_row(r).span.first) % KEYS == 0
                        : u32(key) % KEYS == 0;
    }
};
