// The walk along a row. The warps that share the row take its parts (see rows/tiles/params.h) round-robin. In
// each *step* a warp works on one tile in registers, while its next tile is being loaded.
#pragma once

#include "rows/shared/order.cuh"
#include "rows/tiles/params.h"

KM_CONSTANT(IN_DTYPE); // of the input
KM_CONSTANT(COLUMNS);  // the row's length, or 0 for a kernel that takes it at run time

// A lane holds VECTORS vectors of adjacent columns, and a warp's access to each vector is coalesced. Every
// dtype and alignment has this same assignment of columns to lanes, and therefore the same order of
// summation.
constexpr int VECTOR_WIDTH = KM_LANE_VECTOR;
constexpr int VECTORS = KM_LANE_VALUES / VECTOR_WIDTH;
constexpr u32 TILE_COLUMNS = KM_WARP * KM_LANE_VALUES;

constexpr u32 MINUS_INFINITY = IN_DTYPE == F32 ? 0xff800000u : IN_DTYPE == BF16 ? 0xff80u : 0xfc00u;

// The distance from a lane's first column in a tile to the column of its i-th value.
KM_DEVICE u32 column_offset(int i) {
    return i / VECTOR_WIDTH * VECTOR_WIDTH * KM_WARP + i % VECTOR_WIDTH;
}

// The grid may overshoot the last row.
KM_DEVICE u32 row_index() {
    return blockIdx.z * gridDim.y + blockIdx.y;
}

template <int TYPE> struct alignas(VECTOR_WIDTH * sizeof(element<TYPE>)) Vector {
    u32 word[sizeof(element<TYPE>)];
};

KM_DEVICE float vector_value(const Vector<IN_DTYPE> &vector, int i) {
    return widen<IN_DTYPE>(
        element<IN_DTYPE>(IN_DTYPE == F32 ? vector.word[i] : vector.word[i / 2] >> i % 2 * 16));
}

// A lane's share of a tile, as it lies in memory.
struct Fragment {
    Vector<IN_DTYPE> vector[VECTORS];
};

// A lane's share of a tile, widened to FP32.
struct Values {
    float at[KM_LANE_VALUES];

    KM_METHOD explicit Values(const Fragment &fragment) {
#pragma unroll
        for (int i = 0; i < KM_LANE_VALUES; i++)
            at[i] = vector_value(fragment.vector[i / VECTOR_WIDTH], i % VECTOR_WIDTH);
    }

    KM_METHOD u32 max_ordinal() const {
        return ordinal_of(reduce_tree<KM_LANE_VALUES>(at, max_nan));
    }

    KM_METHOD float sum() const {
        return reduce_tree<KM_LANE_VALUES>(at, add_rn);
    }
};

// The block's row as one warp sees it. All warps of all blocks along the grid's x share it. Columns past its
// end read as -inf: that *padding* ranks after every column, and adds nothing to a softmax.
struct Row {
    const km_tiles_params &params;
    u32 index;
    const element<IN_DTYPE> *data;
    u32 columns;
    u32 part_shift;
    u32 warp, warps;     // among all that share the row
    bool at_end = false; // whether `sweep` has left `next` at the last step, and not the first
    Fragment next;       // the tile of the next step

    KM_METHOD explicit Row(const km_tiles_params &p)
        : params(p), index(row_index()),
          data(static_cast<const element<IN_DTYPE> *>(p.input) + index * p.input_stride),
          columns(COLUMNS ? COLUMNS : p.columns),
          part_shift(COLUMNS && COLUMNS <= KM_MOST_PARTS * TILE_COLUMNS ? 0 : p.part_shift),
          warp(blockIdx.x * p.warps + converged_warp_index()), warps(gridDim.x * p.warps) {
#pragma unroll 1
        for (u32 step = 0; step < p.early_steps; step++)
            prefetch(step);
    }

    template <typename T> KM_METHOD T *output(const km_tiles_output &to, u32 column) const {
        return static_cast<T *>(to.data) + index * to.row_stride + column * to.column_stride;
    }

    KM_METHOD void write_index(u32 place, u32 column) const {
        if (params.int32_indices)
            *output<u32>(params.indices, place) = column;
        else
            *output<i64>(params.indices, place) = column;
    }

    KM_METHOD u32 parts() const {
        return ((columns - 1) / TILE_COLUMNS >> part_shift) + 1;
    }

    KM_METHOD u32 part(u32 step) const {
        return (step >> part_shift) * warps + warp;
    }

    KM_METHOD u32 tile_in_part(u32 step) const {
        return step & ((1u << part_shift) - 1);
    }

    KM_METHOD bool ends_part(u32 step) const {
        return tile_in_part(step + 1) == 0;
    }

    KM_METHOD u32 tile_column(u32 step) const {
        return ((part(step) << part_shift) + tile_in_part(step)) * TILE_COLUMNS;
    }

    KM_METHOD u32 lane_column(u32 step) const {
        return tile_column(step) + lane_index() * VECTOR_WIDTH;
    }

    KM_METHOD void prefetch(u32 step) const {
        const u32 first = tile_column(step);
        if (lane_index() != 0 || first >= columns)
            return;
        const u64 begin = (u64(data + first) + 15) / 16 * 16;
        const u64 end = u64(data + smaller(first + TILE_COLUMNS, columns)) / 16 * 16;
        if (begin < end)
            prefetch_range(reinterpret_cast<const void *>(begin), u32(end - begin));
    }

    // Starts to load a step's tile into `next`.
    KM_METHOD void load(u32 step) {
        const u32 first = lane_column(step);
        const element<IN_DTYPE> *from = data + first;
        if (u64(data) % sizeof(Vector<IN_DTYPE>) == 0 && tile_column(step) + TILE_COLUMNS <= columns) {
#pragma unroll
            for (int r = 0; r < VECTORS; r++)
                next.vector[r] =
                    *reinterpret_cast<const Vector<IN_DTYPE> *>(from + column_offset(r * VECTOR_WIDTH));
            return;
        }
        const int left = int(columns - first);
#pragma unroll
        for (int i = 0; i < KM_LANE_VALUES; i++) {
            const u32 bits = int(column_offset(i)) < left ? from[column_offset(i)] : MINUS_INFINITY;
            u32 &word =
                next.vector[i / VECTOR_WIDTH].word[IN_DTYPE == F32 ? i % VECTOR_WIDTH : i % VECTOR_WIDTH / 2];
            word = IN_DTYPE == F32 || i % 2 == 0 ? bits : word | bits << 16;
        }
    }

    // Calls visit(key) for the lane's values in a step's tile whose bits are set in a sparse mask, but not
    // for the padding. They are read again from the cache, since registers cannot be indexed at run time.
    template <typename Visit> KM_METHOD void for_each_key(u32 step, u32 mask, Visit visit) const {
#pragma unroll 1
        for (; mask; mask &= mask - 1) {
            const u32 column = lane_column(step) + column_offset(int(count_bits(~mask & (mask - 1))));
            if (column < columns)
                visit(key_of(ordinal_of(widen<IN_DTYPE>(data[column])), column));
        }
    }

    KM_METHOD void start() {
        wait_for_previous_kernel();
        load(0);
        if (params.steps == 1)
            release_next_kernel();
    }

    // Returns a step's tile and starts to load the next. Call it after `start`, for each step in order.
    KM_METHOD Fragment take(u32 step) {
        const Fragment taken = next;
        if (step + 1 < params.steps)
            load(step + 1);
        else // not sooner, or the next kernel's blocks would all land on the few SMs that are idle
            release_next_kernel();
        return taken;
    }

    // For a kernel of several passes, in place of `take`: calls visit(step, values) for each of the warp's
    // tiles. Passes run forwards and backwards in turn, so that each starts with the tile that is still in
    // registers, and goes on with those that are likeliest to be in L2.
    template <typename Visit> KM_METHOD void sweep(Visit visit) {
#pragma unroll 1
        for (u32 done = 0; done < params.steps; done++) {
            const u32 step = at_end ? params.steps - 1 - done : done;
            const Values values(next);
            if (done + 1 < params.steps)
                load(at_end ? step - 1 : step + 1);
            if (part(step) < parts())
                visit(step, values);
        }
        at_end = !at_end;
    }
};
