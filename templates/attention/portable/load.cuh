// Copies queries, keys and values into shared memory, and widens those of an FP8 cache on the way.
#pragma once

#include "attention/portable/passes.cuh"
#include "primitives/fp8.cuh"
#if ASYNC_COPY
#include "primitives/async_copy.cuh"
#endif

// Where a row of a matrix comes from. One that is not wanted is filled with zeros, and is not read.
template <int DTYPE> struct Source {
    const element<DTYPE> *data;
    bool wanted;

    KM_METHOD const element<DTYPE> *at(int column, i64 stride) const {
        return data + column * stride;
    }
};

// A query, whose last columns may lie in another tensor.
struct QuerySource : Source<IN_DTYPE> {
    const km_attention_params &p;
    const Element *tail;

    KM_METHOD const Element *at(int column, i64 stride) const {
        return tail && column >= p.query_columns
                   ? tail + (column - p.query_columns) * p.query_tail.column_stride
                   : Source::at(column, stride);
    }
};

// Whether each row of `columns` is contiguous, and made of whole, aligned runs of RUN elements.
template <int DTYPE, int RUN> KM_DEVICE bool has_aligned_runs(const km_attention_view &view, int columns) {
    const u32 steps = u32(view.batch_stride | view.head_stride | view.row_stride) | columns;
    return view.column_stride == 1 && steps % RUN == 0 &&
           u64(view.data) % (RUN * sizeof(element<DTYPE>)) == 0;
}

template <int DTYPE> KM_DEVICE Element widened(element<DTYPE> bits) {
    if constexpr (DTYPE == IN_DTYPE)
        return bits;
    else
        return narrow<IN_DTYPE>(fp8_value<DTYPE>(bits));
}

template <int DTYPE> KM_DEVICE void copy_packet(u8 *to, const element<DTYPE> *from, bool wanted) {
    if constexpr (DTYPE != IN_DTYPE) {
        const u64 codes = wanted ? *reinterpret_cast<const u64 *>(from) : 0;
        Packet packet;
#pragma unroll
        for (int i = 0; i < 4; i++)
            packet.word[i] = widen_fp8_pair<DTYPE, IN_DTYPE>(u16(codes >> 16 * i));
        *reinterpret_cast<Packet *>(to) = packet;
    } else {
#if ASYNC_COPY
        copy_async(to, reinterpret_cast<const u8 *>(from), wanted ? sizeof(Packet) : 0);
#else
        using Words = u32 __attribute__((vector_size(sizeof(Packet))));
        *reinterpret_cast<Words *>(to) = wanted ? *reinterpret_cast<const Words *>(from) : Words{};
#endif
    }
}

KM_DEVICE void commit_loads() {
#if ASYNC_COPY
    group_copies();
#endif
}

// Waits for all of this thread's loads but those of the newest PENDING commits.
template <int PENDING> KM_DEVICE void wait_for_loads() {
#if ASYNC_COPY
    wait_for_copies<PENDING>();
#endif
}

// For aligned rows. Eight lanes take eight packets of a row at a time.
template <typename To, int ROWS, int DTYPE, typename SourceOf>
KM_DEVICE void copy_packets(u8 *to, SourceOf source_of) {
    constexpr int LANES = 8, ROW_STEP = THREADS / LANES, COLUMN_STEP = LANES * PER_PACKET;
    const int own_row = fresh(threadIdx.x) / LANES, own_column = fresh(threadIdx.x) % LANES * PER_PACKET;
    constexpr int UNROLLED = ROWS <= 2 * ROW_STEP ? 2 : 1;
#pragma unroll UNROLLED
    for (int step = 0; step < ROWS; step += ROW_STEP) {
        const int row = step + own_row;
        if (ROWS % ROW_STEP && row >= ROWS)
            break;
        const auto source = source_of(row);
#pragma unroll
        for (int column = 0; column < To::FILLED_COLUMNS; column += COLUMN_STEP) {
            const auto is_below = [&](int end) {
                return column + COLUMN_STEP <= end || column + own_column < end;
            };
            if (is_below(To::FILLED_COLUMNS))
                copy_packet<DTYPE>(to + To::offset_of(row, own_column + column),
                                   source.at(own_column + column, 1), source.wanted && is_below(To::COLUMNS));
        }
    }
}

// For any strides and addresses. A warp takes a row.
template <typename To, int ROWS, int DTYPE, typename SourceOf>
KM_DEVICE void copy_elements(u8 *to, i64 column_stride, SourceOf source_of) {
#pragma unroll 1
    for (int row = fresh(threadIdx.x) / KM_WARP; row < ROWS; row += WARPS) {
        const auto source = source_of(row);
#pragma unroll 2
        for (int column = fresh(lane_index()); column < To::FILLED_COLUMNS; column += KM_WARP)
            *reinterpret_cast<Element *>(to + To::offset_of(row, column)) =
                source.wanted && column < To::COLUMNS ? widened<DTYPE>(*source.at(column, column_stride)) : 0;
    }
}

KM_DEVICE void load_queries(const km_attention_params &p, const Item &item) {
    const bool has_tail = !HAS_MASK && p.query_tail.data;
    const auto query_of = [&](int slot) {
        const km_attention_row &row = shared().rows[slot];
        const auto row_of = [&](const km_attention_view &view) {
            return row_in<const Element>(view, item.request_index, row.head, row.token);
        };
        return QuerySource{
            {row_of(p.query), row.state != DONE}, p, has_tail ? row_of(p.query_tail) : nullptr};
    };
    if (has_aligned_runs<IN_DTYPE, PER_PACKET>(p.query, HEAD_SIZE) &&
        (!has_tail || has_aligned_runs<IN_DTYPE, PER_PACKET>(p.query_tail, p.query_columns)))
        copy_packets<Queries, TILE_ROWS, IN_DTYPE>(shared().queries, query_of);
    else
        copy_elements<Queries, TILE_ROWS, IN_DTYPE>(shared().queries, p.query.column_stride, query_of);
}

KM_DEVICE KeyOrigin origin_of(const km_attention_params &p, const Item &item) {
    const auto head_in = [&](const km_attention_view &view, int repeats) {
        return row_in<const element<CACHE_DTYPE>>(view, HAS_MASK ? item.request_index : 0,
                                                  u32(item.key_head) / greater(repeats, 1), 0);
    };
    return {head_in(p.key, p.key_repeats), head_in(p.value, p.value_repeats), item.request_index,
            item.request.first_key};
}

// A key or its value. Nothing outside a pass's range of keys is read.
KM_DEVICE Source<CACHE_DTYPE> source_of(const km_attention_params &p, const Pass &pass,
                                        const km_attention_view &view, const element<CACHE_DTYPE> *head,
                                        int key) {
    if (HAS_MASK)
        return {head + key * view.row_stride, key < pass.keys.end};
    if (key < pass.keys.first || key >= pass.keys.end)
        return {head, false};
    const KeyPlace place = place_of_key(p, shared().origin.request_index, shared().origin.first_key, key);
    return {head + place.batch * view.batch_stride + place.row * view.row_stride, true};
}

KM_DEVICE void load_keys(const km_attention_params &p, const Pass &pass, int first_key, u8 *to) {
    const auto *head = shared().origin.keys;
    const auto key_of = [&](int row) { return source_of(p, pass, p.key, head, first_key + row); };
    if (has_aligned_runs<CACHE_DTYPE, PER_PACKET>(p.key, HEAD_SIZE))
        copy_packets<Keys, STAGE_KEYS, CACHE_DTYPE>(to, key_of);
    else
        copy_elements<Keys, STAGE_KEYS, CACHE_DTYPE>(to, p.key.column_stride, key_of);
}

KM_DEVICE void load_values(const km_attention_params &p, const Pass &pass, int first_key, u8 *to) {
    const auto *head = shared().origin.values;
    const auto value_of = [&](int row) { return source_of(p, pass, p.value, head, first_key + row); };
    const bool drops_hidden = HAS_MASK && pass.alone;
    if (has_aligned_runs<CACHE_DTYPE, PER_PACKET>(p.value, VALUE_SIZE) && !drops_hidden) {
        copy_packets<Values, STAGE_KEYS, CACHE_DTYPE>(to, value_of);
        return;
    }
    copy_elements<Values, STAGE_KEYS, CACHE_DTYPE>(to, p.value.column_stride, [&](int row) {
        Source<CACHE_DTYPE> source = value_of(row);
        if (drops_hidden && source.wanted) {
            const km_attention_row &only = shared().rows[pass.leader];
            source.wanted = !hides(MaskRow(p, only.mask).bias(first_key + row), only.span.floor);
        }
        return source;
    });
}

// Fills the stage whose keys start at `first_key`, as far as the pass needs it.
KM_DEVICE void load_stage(const km_attention_params &p, const Pass &pass, int first_key, Stage &stage) {
    const auto is_needed = [&](int key) { return key < pass.keys.end && key + STAGE_KEYS > pass.keys.first; };
    if (is_needed(first_key))
        load_keys(fresh_params(p), pass, first_key, stage.keys);
    if (is_needed(first_key - BLOCK_KEYS))
        load_values(fresh_params(p), pass, first_key - BLOCK_KEYS, stage.values);
}
