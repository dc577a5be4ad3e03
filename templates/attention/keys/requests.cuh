// The requests of a call, which keys their queries see, and where those keys lie.
//
//   Layout   Queries of request r                 Its keys
//   paged    rows starts[r] to starts[r + 1]      lengths[r] slots, in the pages of its row of the table
//   packed   the same                             the same rows of key and value
//   dense    entry r of the batch                 entry r of key and value
//
// Every number that is read from device memory is clamped, so none can lead outside a tensor.
#pragma once

#include "attention/params.h"

KM_DEVICE int lesser(int a, int b) {
    return a < b ? a : b;
}

KM_DEVICE int greater(int a, int b) {
    return a > b ? a : b;
}

KM_DEVICE int clamped(int x, int least, int most) {
    return lesser(greater(x, least), most);
}

KM_DEVICE km_request request_at(const km_attention_params &p, int index) {
    if (!p.starts.data)
        return p.requests ? p.requests[index] : p.bounds;
    const int *start = p.starts.data + index * p.starts.stride;
    const int length = p.lengths.data ? p.lengths.data[index * p.lengths.stride] : 0;
    const int first = clamped(start[0], 0, p.bounds.queries);
    const int queries = clamped(start[p.starts.stride], first, p.bounds.queries) - first;
    if (!p.lengths.data)
        return {first, queries, first, queries, 0};
    const int keys = clamped(length, 0, p.bounds.keys);
    return {first, queries, 0, keys, keys - queries};
}

struct KeyRange {
    int first, end;
};

// The keys that some query from `first_query` to `last_query` sees.
KM_DEVICE KeyRange visible_keys(const km_attention_params &p, const km_request &request, int first_query,
                                int last_query) {
    const int end = clamped(request.first_position + last_query + 1, 0, request.keys);
    return {clamped(greater(request.first_position + first_query + 1, 0) - p.window, 0, end), end};
}

// Where a key and its value lie in their views.
struct KeyPlace {
    u32 batch, row;
};

// The first half of place_of_key, which reads the page table. Nothing here waits for that read.
KM_DEVICE u32 batch_of_key(const km_attention_params &p, int request_index, u32 key) {
    if (!p.lengths.data)
        return request_index;
    const u32 entry = divide(key, p.page_size);
    return p.page_table.data[request_index * p.page_table_row_stride + entry * p.page_table.stride];
}

KM_DEVICE KeyPlace place_in_batch(const km_attention_params &p, u32 batch, int first_key, u32 key) {
    if (!p.lengths.data)
        return {batch, first_key + key};
    divide(key, p.page_size);
    return {batch < p.last_page ? batch : p.last_page, key};
}

// Only for a key that the request has.
KM_DEVICE KeyPlace place_of_key(const km_attention_params &p, int request_index, int first_key, u32 key) {
    return place_in_batch(p, batch_of_key(p, request_index, key), first_key, key);
}

template <typename Element>
KM_DEVICE Element *row_in(const km_attention_view &view, int batch, int head, int row) {
    return static_cast<Element *>(view.data) + batch * view.batch_stride + head * view.head_stride +
           row * view.row_stride;
}
