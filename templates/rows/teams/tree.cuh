// Sums along a row of any length and any strides, in one order: the balanced binary tree over the columns.
// Columns 0 and 1 are added, and 2 and 3, then those two sums, and so on, with zeros past the row's end. So
// the bits of a sum depend neither on how threads share the row nor on zeros that are appended to it.
//
// A spaced team takes the row. Its runs, steps and slices are aligned powers of two, so each is a subtree.
#pragma once

#include "rows/teams/team.cuh"

KM_CONSTANT(OUT_DTYPE); // of `out`

// The sums of the steps taken so far, stored like the digits of a binary counter: while bit i of the step
// count is set, level i holds the sum of 2^i steps.
template <int STEP_BITS> struct StepSums {
    static constexpr int LEVELS = STEP_BITS + 1;
    float level[LEVELS] = {};

    // Every index is a constant, which keeps the levels in registers. Few steps carry past the low levels.
    KM_METHOD void push(u32 step, float sum) {
        constexpr int LOW = 3;
        const u32 carries = step & ~(step + 1);
        const auto carry_through = [&](int i) {
            sum = carries >> i & 1 ? add_rn(level[i], sum) : sum;
            level[i] = (carries + 1) >> i & 1 ? sum : level[i];
        };
#pragma unroll
        for (int i = 0; i < LOW; i++)
            carry_through(i);
        if ((carries + 1) >> LOW == 0)
            return;
#pragma unroll
        for (int i = LOW; i < LEVELS; i++)
            carry_through(i);
    }

    KM_METHOD void set(u32 index, float sum) {
#pragma unroll
        for (u32 i = 0; i < LEVELS; i++)
            level[i] = i == index ? sum : level[i];
    }

    // Visits the subtrees to the left of a step, nearest first.
    template <typename Visit> KM_METHOD void for_each_before(u32 step, Visit visit) const {
#pragma unroll
        for (int i = 0; i < LEVELS; i++)
            if (step >> i & 1)
                visit(level[i]);
    }
};

// The sum of the team's first `steps` steps, for every thread of the team. terms(column) gives the run that
// starts there. Every thread of the block must call this, for its barriers.
//
// Levels for all the steps would take too many registers. So steps go in rounds, the thread of each rank
// keeps one round's sum, and the team adds those at the end.
template <typename Terms> KM_DEVICE float sum_row(Team<> &team, u32 steps, Terms terms) {
    constexpr u32 ROUND = 1 << KM_SUM_ROUND_BITS;
    float of_own_round = 0.0f;
#pragma unroll 1
    for (u32 first = 0; first < steps; first += ROUND) {
        StepSums<KM_SUM_ROUND_BITS> sums;
        const u32 count = smaller(steps - first, ROUND);
#pragma unroll 1
        for (u32 step = 0; step < count; step++) {
            const float sum =
                team.butterfly(reduce_tree<RUN>(terms(team.column(first + step)), add_rn), add_rn);
            if (steps == 1)
                return add_rn(sum, 0.0f); // as below, a sum is never -0
            sums.push(step, sum);
        }
        float total = 0.0f;
        sums.for_each_before(count, [&](float left) { total = add_rn(left, total); });
        if (steps <= ROUND)
            return total;
        of_own_round = team.rank == first / ROUND ? total : of_own_round;
    }
    return team.butterfly(of_own_round, add_rn);
}
