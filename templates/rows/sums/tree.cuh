// Sums along a row of any length and any strides, in one order: the balanced binary tree over the columns.
// Columns 0 and 1 are added, and 2 and 3, then those two sums, and so on, with zeros past the row's end. So
// the bits of a sum depend neither on how threads share the row nor on zeros that are appended to it.
//
// A *team* of threads shares each row and walks it in *steps*. In a step each thread takes a *run* of
// adjacent columns. Runs, teams and steps are all aligned powers of two, so each is a subtree.
#pragma once

#include "rows/sums/params.h"

KM_CONSTANT(IN_DTYPE);  // of the input
KM_CONSTANT(OUT_DTYPE); // of `out`: the same, or F32

constexpr int RUN = KM_SUMS_RUN;

// A thread's columns in one step.
struct Run {
    float at[RUN];

    template <int FIRST = 0, int COUNT = RUN> KM_METHOD float sum() const {
        if constexpr (COUNT == 1)
            return at[FIRST];
        else
            return add_rn(sum<FIRST, COUNT / 2>(), sum<FIRST + COUNT / 2, COUNT / 2>());
    }
};

// The sums of the steps taken so far, kept like the digits of a binary counter: while bit i of the step
// count is set, level i holds the sum of 2^i steps.
struct StepSums {
    static constexpr int LEVELS = KM_SUMS_STEP_BITS + 1;
    float level[LEVELS] = {};

    // Every index is a constant, which keeps the levels in registers.
    KM_METHOD void push(u32 step, float sum) {
        const u32 carries = step & ~(step + 1);
#pragma unroll
        for (int i = 0; i < LEVELS; i++) {
            sum = carries >> i & 1 ? add_rn(level[i], sum) : sum;
            level[i] = (carries + 1) >> i & 1 ? sum : level[i];
        }
    }

    // Visits the subtrees to the left of a step, nearest first.
    template <typename Visit> KM_METHOD void for_each_before(u32 step, Visit visit) const {
#pragma unroll
        for (int i = 0; i < LEVELS; i++)
            if (step >> i & 1)
                visit(level[i]);
    }
};

// One thread's place in its team. Every thread of a block must make the same calls, for their barriers.
struct Team {
    const km_sums_params &p;
    u32 member;
    u32 batch, row;
    u32 columns;    // 0 for a team beyond the last row
    u32 buffer = 0; // the half of shared memory that the next exchange uses

    // Where rows are adjacent in memory and columns are not, the host spaces a team's threads out, so that
    // adjacent threads take adjacent rows and their loads coalesce.
    KM_METHOD explicit Team(const km_sums_params &params) : p(params) {
        const u32 low = threadIdx.x & ((1u << p.spacing_shift) - 1), high = threadIdx.x >> p.spacing_shift;
        const u64 block = u64(blockIdx.y) * gridDim.x + blockIdx.x;
        const u64 index =
            block * (KM_SUMS_THREADS >> p.team_shift) + (high >> p.team_shift << p.spacing_shift | low);
        member = high & (size() - 1);
        batch = u32(index / p.rows);
        row = u32(index % p.rows);
        columns = index < u64(p.batch) * p.rows ? p.columns : 0;
    }

    KM_METHOD u32 size() const {
        return 1u << p.team_shift;
    }

    KM_METHOD u32 first_column(u32 step) const {
        return ((step << p.team_shift) + member) * RUN;
    }

    // How many columns of this thread's run are in the row. It may be negative, or more than RUN.
    KM_METHOD int columns_left(u32 step) const {
        return int(columns - first_column(step));
    }

    template <int DTYPE> KM_METHOD element<DTYPE> *address(const km_sums_view &view, u32 column) const {
        return static_cast<element<DTYPE> *>(view.data) + batch * view.batch_stride + row * view.row_stride +
               column * view.column_stride;
    }

    KM_METHOD bool moves_in_packets(const km_sums_view &view, const void *first, u32 step) const {
        return view.column_stride == 1 && u64(first) % sizeof(Packet) == 0 && columns_left(step) >= RUN;
    }

    // Columns past the row's end read as 0.
    KM_METHOD Run load(const km_sums_view &view, u32 step) const {
        using In = element<IN_DTYPE>;
        constexpr int PER_WORD = 4 / sizeof(In), PER_PACKET = 4 * PER_WORD;
        const In *from = address<IN_DTYPE>(view, first_column(step));
        Run run;
        if (moves_in_packets(view, from, step)) {
#pragma unroll
            for (int first = 0; first < RUN; first += PER_PACKET) {
                const Packet packet = *reinterpret_cast<const Packet *>(from + first);
#pragma unroll
                for (int i = 0; i < PER_PACKET; i++)
                    run.at[first + i] = widen<IN_DTYPE>(In(packet.word[i / PER_WORD] >> i % PER_WORD * 16));
            }
            return run;
        }
#pragma unroll
        for (int i = 0; i < RUN; i++, from += view.column_stride)
            run.at[i] = widen<IN_DTYPE>(i < columns_left(step) ? *from : In(0));
        return run;
    }

    KM_METHOD void store(u32 step, const Run &run) const {
        constexpr int PER_PACKET = sizeof(Packet) / sizeof(element<OUT_DTYPE>);
        element<OUT_DTYPE> *to = address<OUT_DTYPE>(p.out, first_column(step));
        if (moves_in_packets(p.out, to, step)) {
#pragma unroll
            for (int first = 0; first < RUN; first += PER_PACKET) {
                const float *from = run.at + first;
                Packet packet;
#pragma unroll
                for (int w = 0; w < 4; w++)
                    if constexpr (OUT_DTYPE == F32)
                        packet.word[w] = float_bits(from[w]);
                    else
                        packet.word[w] = narrow_pair<OUT_DTYPE>(from[2 * w], from[2 * w + 1]);
                *reinterpret_cast<Packet *>(to + first) = packet;
            }
            return;
        }
#pragma unroll
        for (int i = 0; i < RUN; i++, to += p.out.column_stride)
            if (i < columns_left(step))
                *to = narrow<OUT_DTYPE>(run.at[i]);
    }

    // Writes a value that belongs to the whole row.
    template <int DTYPE> KM_METHOD void store_one(const km_sums_view &view, float value) const {
        if (member == 0 && columns > 0 && view.data)
            *address<DTYPE>(view, 0) = narrow<DTYPE>(value);
    }

    // The value of the member whose number is this one's XOR `distance`. With two buffers one barrier is
    // enough: no thread writes a buffer again before all have passed the barrier that follows their reads.
    KM_METHOD float exchange(float value, u32 distance) {
        const u32 threads_apart = distance << p.spacing_shift;
        if (threads_apart < KM_WARP)
            return bits_float(shuffle_xor(float_bits(value), threads_apart));
        float *slots = reinterpret_cast<float *>(shared_memory()) + buffer * KM_SUMS_THREADS;
        buffer ^= 1;
        slots[threadIdx.x] = value;
        sync_block();
        return slots[threadIdx.x ^ threads_apart];
    }

    // The sum of a whole row, for every member. `terms(step)` gives this thread's run.
    template <typename Terms> KM_METHOD float sum_row(Terms terms) {
        StepSums sums;
#pragma unroll 1
        for (u32 step = 0; step < p.steps; step++) {
            float sum = terms(step).sum();
#pragma unroll 1
            for (u32 distance = 1; distance < size(); distance *= 2)
                sum = add_rn(sum, exchange(sum, distance));
            if (p.steps == 1)
                return add_rn(sum, 0.0f); // as below, a sum is never -0
            sums.push(step, sum);
        }
        float total = 0.0f;
        sums.for_each_before(p.steps, [&](float left) { total = add_rn(left, total); });
        return total;
    }
};
