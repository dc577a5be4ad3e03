// softmax or log_softmax of rows that fit in one tile of rows/tiles/, with any strides. A block takes many
// rows. A row that needs several steps has a team of a warp's size, and its runs are a tile's vectors. So the
// sum has the tile's order, and every bit is that of the kernel for long rows.
#include "rows/shared/softmax.cuh"
#include "rows/teams/team.cuh"

KM_CONSTANT(OUT_DTYPE); // of `out`: the input's, or F32

KM_KERNEL(KM_SPACED_THREADS, 2) kmint_short_softmax_kernel(KM_PARAMS(km_short_softmax_params) p) {
    Team<> team(p.team);
    const auto input = team.row_of<IN_DTYPE>(p.team.input);
    const auto out = team.row_of<OUT_DTYPE>(p.team.out);
    const Softmax softmax;
    begin_after_previous_kernel();

    Run<IN_DTYPE> x[HELD_STEPS];
#pragma unroll
    for (u32 step = 0; step < HELD_STEPS; step++)
        x[step] = input.load(team.column(step));
    const auto logit = [&](u32 step, int i) {
        return team.column(step) + i < input.length ? x[step][i] : value_of(MINUS_INFINITY_ORDINAL);
    };

    float max = -LARGEST_FLOAT;
#pragma unroll
    for (u32 i = 0; i < HELD_STEPS * RUN; i++)
        max = max_nan(max, logit(i / RUN, i % RUN));
    max = add_rn(team.butterfly(max, max_nan), 0.0f); // the maximum is never -0

    float sums[HELD_STEPS];
#pragma unroll
    for (u32 step = 0; step < HELD_STEPS; step++)
        sums[step] = reduce_tree<RUN>(
            rounded_run<F32>([&](int i) { return softmax.weight(logit(step, i), max); }), add_rn);
    const ExpSum all = {max, team.butterfly(reduce_tree<HELD_STEPS>(sums, add_rn), add_rn)};

    const float log_sum = p.log_probabilities ? logarithm(all.sum) : 0.0f;
#pragma unroll
    for (u32 step = 0; step < HELD_STEPS; step++)
        out.store(team.column(step), rounded_run<OUT_DTYPE>([&](int i) {
                      return p.log_probabilities ? softmax.log_probability(logit(step, i), max, log_sum)
                                                 : softmax.probability(logit(step, i), all);
                  }));
}
