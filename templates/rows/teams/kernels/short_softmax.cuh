// softmax or log_softmax of rows that fit in one tile of rows/tiles/, with any strides. A block takes many
// rows. A row that needs several steps has a team of a warp's size, and its runs are a tile's vectors. So the
// sum has the tile's order, and every bit is that of the kernel for long rows.
#include "rows/shared/softmax.cuh"
#include "rows/teams/team.cuh"

KM_CONSTANT(OUT_DTYPE); // of `out`: the input's, or F32

// For the STEPS runs in `x`, of which only the first COUNT columns can lie in the row. across(value, combine)
// combines a value across the team.
template <int STEPS, int COUNT, typename Across>
KM_DEVICE void write_softmax(const km_short_softmax_params &p, const Team<> &team, const Run<IN_DTYPE> *x,
                             Across across) {
    const auto out = team.row_of<OUT_DTYPE>(p.team.out);
    const Softmax softmax;
    const auto logit = [&](u32 step, int i) {
        return team.column(step) + i < out.length ? x[step][i] : value_of(MINUS_INFINITY_ORDINAL);
    };

    float max = -LARGEST_FLOAT;
#pragma unroll
    for (u32 i = 0; i < STEPS * COUNT; i++)
        max = max_nan(max, logit(i / COUNT, i % COUNT));
    max = add_rn(across(max, max_nan), 0.0f); // the maximum is never -0

    float sums[STEPS];
#pragma unroll
    for (u32 step = 0; step < STEPS; step++)
        sums[step] = reduce_tree<COUNT>(
            rounded_run<F32>([&](int i) { return softmax.weight(logit(step, i), max); }), add_rn);
    const ExpSum all = {max, across(reduce_tree<STEPS>(sums, add_rn), add_rn)};

    const float log_sum = p.log_probabilities ? logarithm(all.sum) : 0.0f;
#pragma unroll
    for (u32 step = 0; step < STEPS; step++)
        out.template store<COUNT>(team.column(step), rounded_run<OUT_DTYPE>([&](int i) {
                                      return i >= COUNT ? 0.0f
                                             : p.log_probabilities
                                                 ? softmax.log_probability(logit(step, i), max, log_sum)
                                                 : softmax.probability(logit(step, i), all);
                                  }));
}

KM_KERNEL(KM_SPACED_THREADS, 2) kmint_short_softmax_kernel(KM_PARAMS(km_short_softmax_params) p) {
    begin_after_previous_kernel();
    if (HELD_STEPS == 1 && has_rows_per_thread(p.team))
        return for_each_own_row<KM_FEW_SOFTMAX_COLUMNS>(p.team, [&](const Team<> &team,
                                                                    const Run<IN_DTYPE> &x) {
            write_softmax<1, KM_FEW_SOFTMAX_COLUMNS>(p, team, &x, [](float value, auto) { return value; });
        });

    Team<> team(p.team);
    const auto input = team.row_of<IN_DTYPE>(p.team.input);
    Run<IN_DTYPE> x[HELD_STEPS];
#pragma unroll
    for (u32 step = 0; step < HELD_STEPS; step++)
        x[step] = input.load(team.column(step));
    write_softmax<HELD_STEPS, RUN>(p, team, x,
                                   [&](float value, auto combine) { return team.butterfly(value, combine); });
}
