// Divides a call into items of work, on the GPU, since the host does not know the requests' lengths.
//
// A request's rows for one key head are its queries times the heads of the group, with the head varying
// fastest. An item is a tile of those rows with all their keys or, if the request is *split*, with one
// segment of them. A split request's items leave partial results in the workspace, which attention/merge.cuh
// folds. Neither choice changes a bit.
//
// Items are numbered request by request. Within one, the longest tiles come first, and the key head varies
// fastest, so that thread blocks which run together read neighbouring memory.
#pragma once

#include "attention/keys/requests.cuh"

constexpr u32 NOT_SPLIT = ~0u;

// The segments that hold a request's visible keys.
struct Segments {
    int first, count;
};

KM_DEVICE Segments segments_of(const km_attention_params &p, const km_request &request) {
    const KeyRange keys = visible_keys(p, request, 0, request.queries - 1);
    const int first = u32(keys.first) / KM_SEGMENT_KEYS;
    return {first, int((u32(keys.end) + KM_SEGMENT_KEYS - 1) / KM_SEGMENT_KEYS) - first};
}

// A count of partial rows. All that exceed the workspace are alike, which keeps their sums from overflowing.
KM_DEVICE u32 saturated(const km_attention_params &p, u64 partial_rows) {
    return partial_rows > p.partial_rows ? p.partial_rows + 1 : u32(partial_rows);
}

// The partial results that a request asks room for, as [segments, queries, heads]. 0 if it stays whole.
KM_DEVICE u32 partial_rows_of(const km_attention_params &p, const km_request &request, int whole_segments) {
    const int segments = segments_of(p, request).count;
    if (request.queries > p.split_queries || segments <= whole_segments)
        return 0;
    return saturated(p, u64(segments) * u32(request.queries * p.heads));
}

// Where a request's partial results start, given what all the requests before it asked for.
KM_DEVICE u32 first_partial_row(const km_attention_params &p, u32 rows_before, u32 own_rows) {
    return own_rows && rows_before + own_rows <= p.partial_rows ? rows_before : NOT_SPLIT;
}

// The sum of the values of this lane and all lower ones.
KM_DEVICE u32 warp_prefix_sum(u32 value) {
    const int lane = fresh(threadIdx.x) % KM_WARP;
#pragma unroll
    for (int distance = 1; distance < KM_WARP; distance *= 2) {
        const u32 lower = shuffle(value, (lane - distance) & (KM_WARP - 1));
        value += lane >= distance ? lower : 0;
    }
    return value;
}

// even_requests counts Hopper's SMs. Other GPUs do without it, and save the registers.
constexpr bool KEEPS_EVEN_BATCHES_WHOLE = KM_ARCH == 90;

// The most segments that a request may have and stay whole. All lanes call this together.
KM_DEVICE int whole_segments_of(const km_attention_params &p) {
    if (!KEEPS_EVEN_BATCHES_WHOLE || p.even_requests == 0)
        return p.whole_segments;
    u32 most = 0, all = 0;
#pragma unroll 1
    for (int index = fresh(threadIdx.x) % KM_WARP; index < p.batch; index += KM_WARP) {
        const u32 segments = segments_of(p, request_at(p, index)).count;
        most = greater(most, segments);
        all += segments;
    }
    most = warp_max(most);
    return shuffle(warp_prefix_sum(all), KM_WARP - 1) >= u64(most) * p.even_requests ? most
                                                                                     : p.whole_segments;
}

struct Item {
    km_request request;
    int request_index, key_head;
    int first_row;   // of the tile
    int segment;     // the only one that the item takes, if the request is split
    u32 partial_row; // where that segment's [queries, heads] results go, or NOT_SPLIT
};

// The keys that an item reads for some of its queries.
KM_DEVICE KeyRange keys_of_item(const km_attention_params &p, const Item &item, int first_query,
                                int last_query) {
    const KeyRange keys = visible_keys(p, item.request, first_query, last_query);
    if (item.partial_row == NOT_SPLIT)
        return keys;
    const int start = item.segment * KM_SEGMENT_KEYS, end = start + KM_SEGMENT_KEYS;
    return {clamped(keys.first, start, end), clamped(keys.end, start, end)};
}

// The item that a thread block takes in a round. Going back and forth evens out tiles that get shorter.
KM_DEVICE u32 item_in_round(u32 round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// A warp's position in the list of requests. Each lane looks at one request.
template <int ROWS> struct Schedule {
    int whole_segments = -1, first_request = 0;
    u32 items_before = 0, partial_rows_before = 0;

    // All lanes call this together, with indices that never fall. False past the last item.
    KM_METHOD bool find(const km_attention_params &p, u32 index, Item &item) {
        const int lane = fresh(threadIdx.x) % KM_WARP;
        if (!KEEPS_EVEN_BATCHES_WHOLE || whole_segments < 0)
            whole_segments = whole_segments_of(p);
        for (; first_request < p.batch; first_request += KM_WARP) {
            const km_request own =
                first_request + lane < p.batch ? request_at(p, first_request + lane) : km_request{};
            const u32 own_rows = partial_rows_of(p, own, whole_segments);
            const u32 rows_through = partial_rows_before + warp_prefix_sum(own_rows);
            const u32 partial_row = first_partial_row(p, rows_through - own_rows, own_rows);
            const u32 own_items = tiles_of(p, own) * p.key_heads.value *
                                  (partial_row == NOT_SPLIT ? 1 : segments_of(p, own).count);
            const u32 items_through = items_before + warp_prefix_sum(own_items);

            // The first lane whose request ends after the item.
            const int owner = KM_WARP - warp_max(index < items_through ? KM_WARP - lane : 0);
            if (owner < KM_WARP) {
                const auto of_owner = [&](u32 value) { return int(shuffle(value, owner)); };
                item.request_index = first_request + owner;
                item.request = {of_owner(own.first_token), of_owner(own.queries), of_owner(own.first_key),
                                of_owner(own.keys), of_owner(own.first_position)};
                item.partial_row = of_owner(partial_row);
                place_in_request(p, index - of_owner(items_through - own_items), item);
                return true;
            }
            items_before = shuffle(items_through, KM_WARP - 1);
            partial_rows_before = saturated(p, shuffle(rows_through, KM_WARP - 1));
        }
        return false;
    }

    KM_DEVICE u32 tiles_of(const km_attention_params &p, const km_request &request) {
        return (request.queries * p.group.value + ROWS - 1) / ROWS;
    }

    KM_DEVICE void place_in_request(const km_attention_params &p, u32 index, Item &item) {
        u32 tile = divide(index, p.key_heads);
        item.key_head = index;
        item.segment = 0;
        if (item.partial_row != NOT_SPLIT) {
            const Segments segments = segments_of(p, item.request);
            const u32 own_segment = tile % segments.count;
            tile /= segments.count;
            item.segment = segments.first + own_segment;
            item.partial_row += own_segment * item.request.queries * p.heads;
        }
        item.first_row = (tiles_of(p, item.request) - 1 - tile) * ROWS;
    }
};
