// LayerNorm of each row, in FP32 and in three passes: the mean, the variance about that mean, and the output.
// A 16-bit row that takes one step is read once, and stays in registers. An FP32 one would not fit beside the
// weights, and is read again from the cache.
#include "rows/teams/tree.cuh"

KM_KERNEL(KM_SPACED_THREADS, 2) kmint_layer_norm_kernel(KM_PARAMS(km_layer_norm_params) p) {
    Team<> team(p.team);
    const auto input = team.row_of<IN_DTYPE>(p.team.input);
    const float count = float(p.team.columns);
    const u32 steps = p.team.steps;
    wait_for_previous_kernel();
    Run<IN_DTYPE> x;
    const float mean =
        div_rn(sum_row(team, steps, [&](u32 column) { return x = input.load(column); }), count);

    const auto deviations = [&](u32 column) {
        if (steps > 1 || IN_DTYPE == F32)
            x = input.load(column);
        const int left = int(input.length - column);
        return rounded_run<F32>([&](int i) { return i < left ? add_rn(x[i], -mean) : 0.0f; });
    };
    const float squares = sum_row(team, steps, [&](u32 column) {
        const Run<F32> deviation = deviations(column);
        return rounded_run<F32>([&](int i) { return mul_rn(deviation[i], deviation[i]); });
    });
    const float rstd = div_rn(1.0f, sqrt_rn(add_rn(div_rn(squares, count), p.eps)));
    team.store_per_row<F32>(p.mean, mean);
    team.store_per_row<F32>(p.rstd, rstd);

#pragma unroll 1
    for (u32 step = 0; step < steps; step++) {
        const u32 column = team.column(step);
        const Run<F32> deviation = deviations(column);
        Run<F32> result = rounded_run<F32>([&](int i) { return mul_rn(deviation[i], rstd); });
        if (p.weight.data) {
            const Run<IN_DTYPE> weight = team.row_of<IN_DTYPE>(fresh_params(p).weight).load(column);
            result = rounded_run<F32>([&](int i) { return mul_rn(result[i], weight[i]); });
        }
        if (p.bias.data) {
            const Run<IN_DTYPE> bias = team.row_of<IN_DTYPE>(fresh_params(p).bias).load(column);
            result = rounded_run<F32>([&](int i) { return add_rn(result[i], bias[i]); });
        }
        const auto rounded = rounded_run<OUT_DTYPE>([&](int i) { return result[i]; });
        team.row_of<OUT_DTYPE>(p.team.out).store(column, rounded);
    }
}
