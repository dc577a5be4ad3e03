// Sums along a row of any length and any strides, in one order: the balanced binary tree over the columns.
// Columns 0 and 1 are added, and 2 and 3, then those two sums, and so on, with zeros past the row's end. So
// the bits of a sum depend neither on how threads share the row nor on zeros that are appended to it.
//
// A spaced team takes the row. Its runs, steps and slices are aligned powers of two, so each is a subtree.
#pragma once

#include "rows/teams/team.cuh"

KM_CONSTANT(OUT_DTYPE); // of `out`

// The sums of the steps taken so far, stored like the digits of a binary counter: while bit i of the step
// count is set, level i holds the sum of 2^i steps. Each thread has its own levels, which follow the team's
// buffers in shared memory. In registers they would halve the blocks that an SM can hold.
struct StepSums {
    KM_DEVICE float &level(u32 i) {
        return reinterpret_cast<float *>(
            shared_memory())[(KM_TEAM_BUFFERS + i) * KM_SPACED_THREADS + threadIdx.x];
    }

    KM_DEVICE void push(u32 step, float sum) {
        u32 i = 0;
#pragma unroll 1
        for (; step >> i & 1; i++)
            sum = add_rn(level(i), sum);
        level(i) = sum;
    }

    // Visits the subtrees to the left of a step, nearest first.
    template <typename Visit> KM_DEVICE void for_each_before(u32 step, Visit visit) {
#pragma unroll 1
        for (u32 rest = step; rest != 0; rest &= rest - 1)
            visit(level(count_bits((rest & -rest) - 1)));
    }
};

// The sum of the team's first `steps` steps, for every thread of the team. terms(column) gives the run that
// starts there. Every thread of the block must call this, for its barriers.
template <typename Terms> KM_DEVICE float sum_row(Team<> &team, u32 steps, Terms terms) {
#pragma unroll 1
    for (u32 step = 0; step < steps; step++) {
        const float sum = team.butterfly(reduce_tree<RUN>(terms(team.column(step)), add_rn), add_rn);
        if (steps == 1)
            return add_rn(sum, 0.0f); // as below, a sum is never -0
        StepSums::push(step, sum);
    }
    float total = 0.0f;
    StepSums::for_each_before(steps, [&](float left) { total = add_rn(left, total); });
    return total;
}
