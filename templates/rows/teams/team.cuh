// A team's segment: where it lies, the walk over its runs, and reductions across the team.
//
// Widths and team sizes are run-time values, so one kernel serves many. Each kernel has two bodies, with the
// same bits. The HELD one loads each run once and keeps it in registers. The other takes any layout and
// length, and loads a run again in each pass.
#pragma once

#include "rows/shared/warp.cuh"
#include "rows/teams/run.cuh"

KM_CONSTANT(IN_DTYPE);   // of the input, and of the result before any quantising
KM_CONSTANT(FP8_DTYPE);  // of the codes; 0 for none
KM_CONSTANT(SCALE_KIND); // KM_SCALE_*
KM_CONSTANT(WHOLE_ROWS); // a segment is a row, not a slice
KM_CONSTANT(HELD_STEPS); // the most runs that a thread keeps in registers

// In a block. Most launches have fewer.
constexpr int MOST_THREADS = 1024;

// Combines a value across aligned groups of `lanes` lanes, or the whole warp if that is fewer. All get the
// same bits.
template <typename Combine> KM_DEVICE u32 reduce_lanes(u32 value, u32 lanes, Combine combine) {
#pragma unroll
    for (u32 distance = 1; distance < KM_WARP; distance *= 2)
        if (distance < lanes)
            value = combine(value, shuffle_xor(value, distance));
    return value;
}

template <bool HELD> struct Segment {
    const km_team_params &p;
    u32 size; // of the team
    u32 rank; // this thread's, in the team
    u32 batch, row;
    u32 first; // this thread's first column
    bool live; // teams past the last row touch no memory, but take part in their warp's shuffles

    KM_METHOD explicit Segment(const km_team_params &params) : p(params) {
        size = WHOLE_ROWS ? p.team_size : KM_SLICE_TEAM;
        const u32 team = WHOLE_ROWS ? threadIdx.x >> p.team_shift : threadIdx.x / KM_SLICE_TEAM;
        const u32 index = blockIdx.x * p.teams + team;
        const u32 line = WHOLE_ROWS ? index : index / p.segments;
        rank = threadIdx.x - team * size;
        live = line < p.lines;
        batch = p.rows == p.lines ? 0 : line / p.rows;
        row = line - batch * p.rows;
        first = ((WHOLE_ROWS ? 0 : index - line * p.segments) * HELD_STEPS * size + rank) * KM_RUN;
    }

    KM_METHOD u8 *start_of(const km_team_view &view) const {
        return static_cast<u8 *>(view.data) + batch * view.batch_stride + row * view.row_stride;
    }

    // With few rows, a launch takes as long as one SM needs to issue a row's instructions. So the held body
    // counts on strides of 32 bits.
    template <int TYPE>
    KM_METHOD Row<TYPE, HELD> row_of(const km_team_view &view, bool present = true) const {
        u8 *start = HELD ? static_cast<u8 *>(view.data) + u64(batch) * u32(view.batch_stride) +
                               u64(row) * u32(view.row_stride)
                         : start_of(view);
        return {start, view.column_stride, live ? p.columns : 0, present, p.aligned != 0};
    }

    template <int TYPE> KM_METHOD Row<TYPE, HELD> optional_row_of(const km_team_view &view) const {
        return row_of<TYPE>(view, view.data != nullptr);
    }

    // Calls visit(slot, column) for each of this thread's runs in order, those past the row's end too. A held
    // run's slot is a constant, which can index registers.
    template <typename Visit> KM_METHOD void walk(Visit visit) const {
        if constexpr (HELD) {
#pragma unroll
            for (int step = 0; step < HELD_STEPS; step++)
                visit(step, first + step * size * KM_RUN);
        } else {
#pragma unroll 1
            for (u32 step = 0; step < p.steps; step++)
                visit(0, first + step * size * KM_RUN);
        }
    }

    // Combines a value across the team, for which 0 must change nothing. A kernel's first reduction is number
    // 0 and its second number 1, so that neither needs a barrier to protect the other's shared memory.
    template <typename Combine> KM_METHOD u32 reduce(int number, u32 value, Combine combine) const {
        if (size <= KM_WARP)
            return reduce_lanes(value, size, combine);
        u32 *of_warp = reinterpret_cast<u32 *>(shared_memory()) + number * MOST_THREADS / KM_WARP;
        value = reduce_lanes(value, KM_WARP, combine);
        if (lane_index() == 0)
            of_warp[warp_index()] = value;
        sync_block();
        return reduce_lanes(lane_index() * KM_WARP < size ? of_warp[lane_index()] : 0, KM_WARP, combine);
    }
};

// The runs that make(column) gives: made once, here, if they are held, and otherwise whenever they are asked
// for.
template <bool HELD, typename Make> KM_DEVICE auto kept(const Segment<HELD> &segment, Make make) {
    if constexpr (HELD) {
        decltype(make(0)) runs[HELD_STEPS];
        segment.walk([&](int slot, u32 column) { runs[slot] = make(column); });
        return [=](int slot, u32) { return runs[slot]; };
    } else {
        return [=](int, u32 column) { return make(column); };
    }
}

// A kernel's body: calls work(segment), which must wait for the previous kernel.
template <typename Work> KM_DEVICE void take_segment(const km_team_params &p, Work work) {
    if (__builtin_expect(p.held, 1))
        work(Segment<true>(p));
    else
        work(Segment<false>(p));
}

// These kernels are short, and use few registers and hardly any shared memory. So the next one, usually a
// GEMM, may start to prefetch its weights even before the previous one has finished.
KM_DEVICE void begin_after_previous_kernel() {
    release_next_kernel();
    wait_for_previous_kernel();
}
