// Which rows a block has, and which of them walk the keys together.
//
// A matrix instruction takes the same 16 keys for all its rows, while each row counts its groups from its own
// first visible key. So a block makes passes over the keys, each for the rows whose groups line up. Without a
// mask, or with one that only pads, a single pass serves them all.
#pragma once

#include "attention/portable/layout.cuh"

// A row's state. One that waits ALONE gets a pass of its own, in which hidden values are loaded as zeros.
enum { DONE, WAITING, ALONE };

struct Tile {
    int batch, head; // the first of the packed heads
    int first_row;   // among the rows of those heads, in which the head varies fastest
};

// Later queries see more keys under a causal mask, so their tiles start first.
KM_DEVICE Tile tile_of_block(const km_attention_params &p) {
    const u32 packs = p.heads / p.packed_heads, rest = blockIdx.x / packs;
    return {int(rest / p.tiles), int(blockIdx.x % packs * p.packed_heads),
            int(p.tiles - 1 - rest % p.tiles) * TILE_ROWS};
}

KM_DEVICE void list_rows(const km_attention_params &p, const Tile &tile) {
    for (int slot = threadIdx.x; slot < TILE_ROWS; slot += THREADS) {
        const int index = tile.first_row + slot, head = tile.head + index % p.packed_heads;
        const bool exists = index / p.packed_heads < p.queries;
        int query = exists ? index / p.packed_heads : 0;
        km_attention_row &row = shared().rows[slot];
        if constexpr (HAS_MASK) {
            const int plane =
                (tile.batch % p.span_batch * p.span_heads + head % p.span_heads) * p.span_queries;
            if (p.order)
                query = p.order[plane + query];
            row.span = p.spans[plane + query % p.span_queries];
            row.mask = row_in<MaskElement>(p.mask, tile.batch, head, query);
        } else {
            row.span = {0, causal_end(p, query), 0.0f, true};
        }
        row.query = row_in<Element>(p.query, tile.batch, head, query);
        row.out = row_in<Element>(p.out, tile.batch, head, query);
        row.state = exists ? WAITING : DONE;
    }
}

// The least of the lanes' values, which are not negative.
KM_DEVICE int warp_min(int value) {
    return ~warp_max(~u32(value));
}

struct KeyRange {
    int first, end;
};

constexpr int PAST_ALL_KEYS = 0x7fffffff;

// All threads make the same pass from the rows' states, which must not change meanwhile.
struct Pass {
    int leader; // the first row that is not done, or TILE_ROWS
    bool alone;
    KeyRange keys;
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
        return shared().rows[slot].state == WAITING && (own.first - lead.first) % KM_KEY_GROUP == 0 &&
               own.first <= lead.end && lead.first <= own.end;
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
            all_plain &= span.plain != 0;
        }
        any = {warp_min(any.first), int(warp_max(any.end))};
        all = {int(warp_max(all.first)), warp_min(all.end)};
        all_plain = !HAS_MASK || !warp_max(!all_plain);
    }

    // The compiler would otherwise keep each answer in a register of its own throughout the pass.
    KM_METHOD bool has_lane_row(int r) const {
        return fresh(members) >> r & 1;
    }
};
