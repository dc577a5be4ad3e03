// A thread's place in its team, the walk over its runs, and reductions across the team. rows/teams/params.h
// defines these words. Widths and team sizes are run-time values, so one kernel serves many.
//
// A Team<true> *holds* its row: it loads each run once, with vector accesses, and keeps it in registers. A
// Team<false> takes any strides and length, and loads a run again in each pass. Both give the same bits.
#pragma once

#include "rows/shared/warp.cuh"
#include "rows/teams/params.h"
#include "rows/teams/run.cuh"

KM_CONSTANT(IN_DTYPE);   // of the input
KM_CONSTANT(TEAM_KIND);  // KM_TEAM_*
KM_CONSTANT(HELD_STEPS); // the most runs that a thread keeps in registers

// In a block. Most launches have fewer.
constexpr int MOST_THREADS = 1024;

// Combines a value across aligned groups of `lanes` lanes, or the whole warp if that is fewer. All get the
// same bits.
template <typename Combine> KM_DEVICE float reduce_lanes(float value, u32 lanes, Combine combine) {
#pragma unroll
    for (u32 distance = 1; distance < KM_WARP; distance *= 2)
        if (distance < lanes)
            value = combine(value, shuffle_xor_float(value, distance));
    return value;
}

template <bool HELD = false> struct Team {
    const km_team_params &p;
    u32 size; // of the team
    u32 rank; // this thread's, in the team
    u32 batch, row;
    u32 first;      // this thread's first column
    bool live;      // teams past the last row touch no memory, but take part in shuffles and barriers
    u32 buffer = 0; // the half of shared memory that a spaced team used last

    // Where rows are adjacent in memory and columns are not, the host spaces a team's threads out, so that
    // adjacent threads take adjacent rows and their loads coalesce.
    KM_METHOD explicit Team(const km_team_params &params) : p(params) {
        constexpr bool SLICED = TEAM_KIND == KM_TEAM_PER_SLICE, SPACED = TEAM_KIND == KM_TEAM_SPACED;
        const u32 spacing_shift = SPACED ? p.spacing_shift : 0, place = threadIdx.x >> spacing_shift;
        const u32 team = SLICED ? place / KM_SLICE_TEAM : place >> p.team_shift;
        const u32 in_block = (team << spacing_shift) + threadIdx.x % (1u << spacing_shift);
        size = SLICED ? KM_SLICE_TEAM : p.team_size;
        rank = place - team * size;
        first = rank * RUN;
        if constexpr (SPACED) {
            take_row((u64(blockIdx.y) * gridDim.x + blockIdx.x) * p.teams + in_block);
            first += blockIdx.z * p.steps * size * RUN;
        } else {
            const u32 index = blockIdx.x * p.teams + in_block;
            take_row(SLICED ? index / p.slices : index);
            first += SLICED ? index % p.slices * HELD_STEPS * size * RUN : 0;
        }
    }

    // `index` counts through the batch.
    template <typename Index> KM_METHOD void take_row(Index index) {
        live = index < Index(p.all_rows);
        batch = p.rows == Index(p.all_rows) ? 0 : u32(index / p.rows);
        row = u32(index) - batch * p.rows;
    }

    KM_METHOD u32 column(u32 step) const {
        return first + step * size * RUN;
    }

    KM_METHOD u8 *start_of(const km_team_view &view) const {
        return static_cast<u8 *>(view.data) + batch * view.batch_stride + row * view.row_stride;
    }

    // With few rows, a launch takes as long as one SM needs to issue a row's instructions. So a team that
    // holds its row uses the cheaper 32-bit strides.
    template <int TYPE>
    KM_METHOD Row<TYPE, HELD> row_of(const km_team_view &view, bool present = true) const {
        u8 *start = HELD ? static_cast<u8 *>(view.data) + u64(batch) * u32(view.batch_stride) +
                               u64(row) * u32(view.row_stride)
                         : start_of(view);
        return {start, view.column_stride, live ? p.columns : 0, present};
    }

    template <int TYPE> KM_METHOD Row<TYPE, HELD> optional_row_of(const km_team_view &view) const {
        return row_of<TYPE>(view, view.data != nullptr);
    }

    // Writes the row's one element of an output, if that output is present.
    template <int TYPE> KM_METHOD void store_per_row(const km_team_view &view, float value) const {
        if (live && rank == 0 && view.data)
            *reinterpret_cast<element<TYPE> *>(start_of(view)) = narrow<TYPE>(value);
    }

    // Calls visit(slot, column) for each of this thread's runs in order, those past the row's end too. A held
    // run's slot is a constant, which can index registers.
    template <typename Visit> KM_METHOD void walk(Visit visit) const {
        if constexpr (HELD) {
#pragma unroll
            for (int step = 0; step < HELD_STEPS; step++)
                visit(step, column(step));
        } else {
#pragma unroll 1
            for (u32 step = 0; step < p.steps; step++)
                visit(0, column(step));
        }
    }

    // For a team of adjacent threads: combines a value across it, for which 0 must change nothing. A kernel's
    // first reduction is number 0 and its second number 1, so that they use different shared memory.
    template <typename Combine> KM_METHOD float reduce(int number, float value, Combine combine) const {
        if (size <= KM_WARP)
            return reduce_lanes(value, size, combine);
        float *of_warp = reinterpret_cast<float *>(shared_memory()) + number * MOST_THREADS / KM_WARP;
        value = reduce_lanes(value, KM_WARP, combine);
        if (lane_index() == 0)
            of_warp[warp_index()] = value;
        sync_block();
        return reduce_lanes(lane_index() * KM_WARP < size ? of_warp[lane_index()] : 0.0f, KM_WARP, combine);
    }

    // For a spaced team: shared memory with a slot for each thread. Two buffers in turn need only one barrier
    // each, since no thread writes a buffer again until all have passed the barrier after their reads.
    KM_METHOD float *next_buffer() {
        buffer ^= 1;
        return reinterpret_cast<float *>(shared_memory()) + buffer * KM_SPACED_THREADS;
    }

    // For a spaced team: the value of the thread whose rank is this one's XOR `distance`.
    KM_METHOD float exchange(float value, u32 distance) {
        const u32 threads_apart = distance << p.spacing_shift;
        if (threads_apart < KM_WARP)
            return shuffle_xor_float(value, threads_apart);
        float *slots = next_buffer();
        slots[threadIdx.x] = value;
        sync_block();
        return slots[threadIdx.x ^ threads_apart];
    }

    // For a spaced team: combines a value across it, in a balanced binary tree over the ranks.
    template <typename Combine> KM_METHOD float butterfly(float value, Combine combine) {
        if (p.spacing_shift > 0) {
#pragma unroll 1
            for (u32 distance = 1; distance < size; distance *= 2)
                value = combine(value, exchange(value, distance));
            return value;
        }
        // Adjacent threads need one barrier at most: each warp combines the results of all its team's warps.
        value = reduce_lanes(value, size, combine);
        if (size <= KM_WARP)
            return value;
        float *of_warp = next_buffer();
        const u32 thread = fresh(threadIdx.x);
        if (thread % KM_WARP == 0)
            of_warp[thread / KM_WARP] = value;
        sync_block();
        const u32 warps = size / KM_WARP;
        value = of_warp[(thread / KM_WARP) ^ (thread & (warps - 1))];
#pragma unroll 1
        for (u32 distance = 1; distance < warps; distance *= 2)
            value = combine(value, shuffle_xor_float(value, distance));
        return value;
    }
};

// Returns a function (slot, column) that gives the run make(column). A team that holds its row makes every
// run now. Any other makes a run each time that it is asked for.
template <bool HELD, typename Make> KM_DEVICE auto hold_runs(const Team<HELD> &team, Make make) {
    if constexpr (HELD) {
        decltype(make(0)) runs[HELD_STEPS];
        team.walk([&](int slot, u32 column) { runs[slot] = make(column); });
        return [=](int slot, u32) { return runs[slot]; };
    } else {
        return [=](int, u32 column) { return make(column); };
    }
}

// Calls work(team) with a team that holds its row where it can. `work` must wait for the previous kernel.
template <typename Work> KM_DEVICE void with_team(const km_team_params &p, Work work) {
    if (__builtin_expect(p.held, 1))
        work(Team<true>(p));
    else
        work(Team<false>(p));
}

// For spaced teams: whether the host has given each thread KM_ROWS_PER_THREAD rows.
KM_DEVICE bool has_rows_per_thread(const km_team_params &p) {
    return p.teams > KM_SPACED_THREADS;
}

// Calls work(team, run) for each of those rows, which have at most COLUMNS columns. A row is loaded while the
// one before it is worked on.
template <int COLUMNS, typename Work> KM_DEVICE void for_each_own_row(const km_team_params &p, Work work) {
    Team<> next(p);
    next.size = 1;
    next.rank = next.first = 0;
    u64 index = (u64(blockIdx.y) * gridDim.x + blockIdx.x) * p.teams + threadIdx.x;
    next.take_row(index);
    Run<IN_DTYPE> next_run = next.row_of<IN_DTYPE>(p.input).template load<COLUMNS>(0);
#pragma unroll 1
    for (int left = KM_ROWS_PER_THREAD; left > 0 && next.live; left--) {
        const Team<> team = next;
        const Run<IN_DTYPE> run = next_run;
        index += KM_SPACED_THREADS;
        next.row += KM_SPACED_THREADS;
        if (next.row >= p.rows)
            next.take_row(index);
        if (left > 1)
            next_run = next.row_of<IN_DTYPE>(p.input).template load<COLUMNS>(0);
        work(team, run);
    }
}

// These kernels are short, and use few registers and hardly any shared memory. So the next one, usually a
// GEMM, may start to prefetch its weights even before the previous one has finished.
KM_DEVICE void begin_after_previous_kernel() {
    release_next_kernel();
    wait_for_previous_kernel();
}
