// softmax or log_softmax of rows that fit in one tile of rows/tiles/, with any strides. A block takes many
// rows. A row that needs several steps has a team of a warp's size, and its runs are a tile's vectors. So the
// sum has the tile's order, and every bit is that of the kernel for long rows.
#include "rows/shared/softmax.cuh"
#include "rows/teams/team.cuh"

KM_CONSTANT(OUT_DTYPE); // of `out`: the input's, or F32

// For the STEPS runs in `x`, which start `pitch` columns apart. across(value, combine) combines a value
// across the team.
template <int STEPS, typename Across>
KM_DEVICE void write_softmax(const km_short_softmax_params &p, const Team<> &team, const Run<IN_DTYPE> *x,
                             u32 pitch, Across across) {
    const auto out = team.row_of<OUT_DTYPE>(p.team.out);
    const Softmax softmax;
    const auto logit = [&](u32 step, int i) {
        return team.first + step * pitch + i < out.length ? x[step][i] : value_of(MINUS_INFINITY_ORDINAL);
    };
    const auto for_each_run = [&](auto visit) {
#pragma unroll
        for (u32 step = 0; step < STEPS; step++)
            if (STEPS <= HELD_STEPS || team.first + step * pitch < out.length)
                visit(step);
    };

    float max = -LARGEST_FLOAT;
    for_each_run([&](u32 step) {
#pragma unroll
        for (int i = 0; i < RUN; i++)
            max = max_nan(max, logit(step, i));
    });
    max = add_rn(across(max, max_nan), 0.0f); // the maximum is never -0

    float sums[STEPS] = {};
    for_each_run([&](u32 step) {
        sums[step] = reduce_tree<RUN>(
            rounded_run<F32>([&](int i) { return softmax.weight(logit(step, i), max); }), add_rn);
    });
    const ExpSum all = {max, across(reduce_tree<STEPS>(sums, add_rn), add_rn)};

    const float log_sum = p.log_probabilities ? logarithm(all.sum) : 0.0f;
    for_each_run([&](u32 step) {
        out.store(team.first + step * pitch, rounded_run<OUT_DTYPE>([&](int i) {
                      return p.log_probabilities ? softmax.log_probability(logit(step, i), max, log_sum)
                                                 : softmax.probability(logit(step, i), all);
                  }));
    });
}

template <int STEPS>
KM_DEVICE void softmax_in_team(const km_short_softmax_params &p, Team<> &team, u32 pitch) {
    const auto input = team.row_of<IN_DTYPE>(p.team.input);
    Run<IN_DTYPE> x[STEPS] = {};
#pragma unroll
    for (u32 step = 0; step < STEPS; step++)
        if (team.first + step * pitch < input.length)
            x[step] = input.load(team.first + step * pitch);
    write_softmax<STEPS>(p, team, x, pitch,
                         [&](float value, auto combine) { return team.butterfly(value, combine); });
}

KM_KERNEL(KM_SPACED_THREADS, 2) kmint_short_softmax_kernel(KM_PARAMS(km_short_softmax_params) p) {
    begin_after_previous_kernel();
    if (HELD_STEPS == 1 && has_rows_per_thread(p.team))
        return for_each_own_row<RUN>(p.team, [&](const Team<> &team, const Run<IN_DTYPE> &x) {
            write_softmax<1>(p, team, &x, 0, [](float value, auto) { return value; });
        });
    Team<> team(p.team);
    // A row of one step is added in a balanced tree over its columns, of which a stretch is a subtree.
    if (HELD_STEPS == 1 && p.in_stretches) {
        team.first = team.rank * KM_SOFTMAX_STRETCH;
        return softmax_in_team<KM_SOFTMAX_STRETCH / RUN>(p, team, RUN);
    }
    softmax_in_team<HELD_STEPS>(p, team, team.size * RUN);
}
