// Gathers an item's queries with cp.async. Each warp takes successive rows, and eight threads copy 128 bytes.
#pragma once

#include "attention/hopper/items.cuh"

KM_DEVICE const u16 *pointer_of_lane(const u16 *pointer, int lane) {
    return reinterpret_cast<const u16 *>(__shfl_sync(~0u, reinterpret_cast<u64>(pointer), lane));
}

// `place` is a stage or the query buffer. The consumers free that only after an item's last scores, and soon
// stand idle, so each lane works out where one row lies before the wait.
template <typename Place>
KM_DEVICE void load_queries(const km_attention_params &p, const PlannedItem &item, Place place) {
    constexpr int ROWS = TILE_ROWS / (LOADERS * 4), AT_ONCE = ROWS > 32 ? ROWS / 2 : ROWS;
#pragma unroll 1
    for (int done = 0; done < ROWS; done += AT_ONCE) {
        const int first = threadIdx.x / 32 * ROWS + done, rows_left = item.end_row - item.first_row - first;
        const QueryAndHead own = query_and_head(p, item.key_head, item.first_row + first + lane_index());
        const int token = item.request.first_token + own.query;
        const u16 *own_front = row_in<u16>(p.query, item.request_index, own.head, token);
        const u16 *own_tail =
            row_in<u16>(p.query_tail, item.request_index, own.head, token) - p.query_columns;
        place.wait_until_empty();
#pragma unroll(KEY_CHUNKS > 2 ? 1 : 4)
        for (int pass = 0; pass < AT_ONCE / 4; pass++) {
            const int row = pass * 4 + lane_index() / 8;
            const u16 *front = pointer_of_lane(own_front, row), *tail = pointer_of_lane(own_tail, row);
            const u32 to = address_of(place) + swizzled<128>((first + row) * 128 + threadIdx.x % 8 * 16);
#pragma unroll
            for (int chunk = 0; chunk < KEY_CHUNKS; chunk++) {
                const int column = chunk * 64 + threadIdx.x % 8 * 8;
                copy_or_zero_async(to + chunk * QUERY_CHUNK_BYTES,
                                   (column < p.query_columns ? front : tail) + column,
                                   row < rows_left && column < HEAD_SIZE);
            }
        }
    }
    barrier_arrive_after_copies(place.full());
}
