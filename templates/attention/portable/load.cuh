// Copies queries, keys and values into shared memory. The block's first team does this.
#pragma once

#include "attention/portable/passes.cuh"
#if ASYNC_COPY
#include "primitives/async_copy.cuh"
#endif

// Where a row of a matrix comes from. One that is not wanted is filled with zeros, and is not read.
struct Source {
    const Element *data;
    bool wanted;
};

KM_DEVICE void copy_packet(u8 *to, const Element *from, bool wanted) {
#if ASYNC_COPY
    copy_async(to, reinterpret_cast<const u8 *>(from), wanted ? sizeof(Packet) : 0);
#else
    using Words = u32 __attribute__((vector_size(sizeof(Packet))));
    *reinterpret_cast<Words *>(to) = wanted ? *reinterpret_cast<const Words *>(from) : Words{};
#endif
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

// For aligned rows. Eight lanes take each 128 bytes.
template <typename To, int ROWS, typename SourceOf> KM_DEVICE void copy_packets(u8 *to, SourceOf source_of) {
    constexpr int LANES = 8, ROW_STEP = TEAM_THREADS / LANES, COLUMN_STEP = LANES * PER_PACKET;
    const int own_row = threadIdx.x / LANES, own_column = threadIdx.x % LANES * PER_PACKET;
    to += To::offset_of(own_row, own_column);
#pragma unroll
    for (int row = 0; row < ROWS; row += ROW_STEP) {
        if (ROWS % ROW_STEP && row + own_row >= ROWS)
            break;
        const Source source = source_of(row + own_row);
#pragma unroll
        for (int column = 0; column < To::FILLED_COLUMNS; column += COLUMN_STEP) {
            const auto is_below = [&](int end) {
                return column + COLUMN_STEP <= end || column + own_column < end;
            };
            if (is_below(To::FILLED_COLUMNS))
                copy_packet(to + To::offset_of(row, column), source.data + own_column + column,
                            source.wanted && is_below(To::COLUMNS));
        }
    }
}

// For any strides and addresses. A warp takes a row.
template <typename To, int ROWS, typename SourceOf>
KM_DEVICE void copy_elements(u8 *to, i64 column_stride, SourceOf source_of) {
#pragma unroll 1
    for (int row = fresh(threadIdx.x) / KM_WARP; row < ROWS; row += WARPS) {
        const Source source = source_of(row);
#pragma unroll
        for (int step = 0; step < To::FILLED_COLUMNS; step += KM_WARP) {
            const int column = step + fresh(lane_index());
            if (column < To::FILLED_COLUMNS)
                *reinterpret_cast<Element *>(to + To::offset_of(row, column)) =
                    source.wanted && column < To::COLUMNS ? source.data[column * column_stride] : 0;
        }
    }
}

KM_DEVICE void load_queries(const km_attention_params &p) {
    const auto query_of = [&](int slot) {
        const km_attention_row &row = shared().rows[slot];
        return Source{static_cast<const Element *>(row.query), row.state != DONE};
    };
    if (p.query_aligned)
        copy_packets<Queries, TILE_ROWS>(shared().queries, query_of);
    else
        copy_elements<Queries, TILE_ROWS>(shared().queries, p.query.column_stride, query_of);
}

// The keys and values of a tile's heads. Nothing outside a pass's range of keys is read.
struct KeyLoader {
    const Element *keys, *values;

    KM_METHOD KeyLoader(const km_attention_params &p, const Tile &tile)
        : keys(row_in<const Element>(p.key, tile.batch, tile.head / p.key_group, 0)),
          values(row_in<const Element>(p.value, tile.batch, tile.head / p.value_group, 0)) {}

    KM_METHOD void load_keys(const km_attention_params &p, const Pass &pass, int first_key, u8 *to) const {
        const auto key_of = [&](int row) {
            return Source{keys + (first_key + row) * p.key.row_stride, first_key + row < pass.keys.end};
        };
        if (p.key_aligned)
            copy_packets<Keys, TILE_KEYS>(to, key_of);
        else
            copy_elements<Keys, TILE_KEYS>(to, p.key.column_stride, key_of);
    }

    KM_METHOD void load_values(const km_attention_params &p, const Pass &pass, int first_key, u8 *to) const {
        const auto value_of = [&](int row) {
            return Source{values + (first_key + row) * p.value.row_stride, first_key + row < pass.keys.end};
        };
        const bool drops_hidden = HAS_MASK && pass.alone;
        if (p.value_aligned && !drops_hidden) {
            copy_packets<Values, TILE_KEYS>(to, value_of);
            return;
        }
        copy_elements<Values, TILE_KEYS>(to, p.value.column_stride, [&](int row) {
            Source source = value_of(row);
            if (drops_hidden && source.wanted) {
                const km_attention_row &only = shared().rows[pass.leader];
                source.wanted = !hides(MaskRow(p, only.mask).bias(first_key + row), only.span.floor);
            }
            return source;
        });
    }

    // A stage gets the keys from `first_key` on, and the values that are summed while those are scored.
    KM_METHOD void load(const km_attention_params &p, const Pass &pass, int first_key, Stage &stage) const {
        if (first_key < pass.keys.end)
            load_keys(p, pass, first_key, stage.keys);
        if (first_key - SUMS_LAG < pass.keys.end && (SUMS_LAG == 0 || first_key > pass.keys.first))
            load_values(p, pass, first_key - SUMS_LAG, stage.values);
    }
};
