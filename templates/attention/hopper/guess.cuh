// Planning a thread block's first item and looking up its pages take two microseconds, in which the memory
// would stand idle. So a consumer guesses that item, as if all requests were as long as the first, and has L2
// fetch its first block. A wrong guess changes no result.
#pragma once

#include "attention/hopper/layout.cuh"
#include "attention/schedule.cuh"

template <int WIDTH> KM_DEVICE void prefetch_row(const km_attention_view &view, KeyPlace place, int head) {
    const element<CACHE_DTYPE> *row = row_in<element<CACHE_DTYPE>>(view, place.batch, head, place.row);
#pragma unroll
    for (int column = 0; column < WIDTH; column += 128 / sizeof *row)
        prefetch_line(row + column);
}

// `key` counts from the start of the block.
KM_DEVICE void prefetch_likely_item(const km_attention_params &p, int key) {
    if (key >= BLOCK_KEYS || p.window < p.bounds.keys)
        return;
    u32 head = blockIdx.x, request_index = divide(head, p.key_heads);
    if (p.split_queries && !p.even_requests) {
        const u32 segments = greater(segments_of(p, request_at(p, 0)).count, 1);
        key += request_index % segments * KM_SEGMENT_KEYS;
        request_index /= segments;
    }
    if (request_index >= p.batch || key >= p.bounds.keys)
        return;
    const KeyPlace place = place_of_key(p, request_index, 0, key);
    prefetch_row<HEAD_SIZE>(p.key, place, head);
    if (!VALUES_IN_KEYS)
        prefetch_row<VALUE_SIZE>(p.value, place, head);
}
