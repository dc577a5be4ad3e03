// LayerNorm of each row, in FP32 and in three passes: the mean, the variance about that mean, and the output.
// A row that takes one step is read once, and stays in registers.
#include "rows/teams/tree.cuh"

KM_KERNEL(KM_SPACED_THREADS, 2) kmint_layer_norm_kernel(KM_PARAMS(km_layer_norm_params) p) {
    Team<> team(p.team);
    const auto input = team.row_of<IN_DTYPE>(p.team.input);
    const float count = float(p.team.columns);
    wait_for_previous_kernel();
    Run<IN_DTYPE> x;
    const float mean =
        div_rn(sum_row(team, p.team.steps, [&](u32 column) { return x = input.load(column); }), count);

    const auto deviations = [&](u32 column) {
        if (p.team.steps > 1)
            x = input.load(column);
        return rounded_run<F32>(
            [&](int i) { return column + i < input.length ? add_rn(x[i], -mean) : 0.0f; });
    };
    const float squares = sum_row(team, p.team.steps, [&](u32 column) {
        const Run<F32> deviation = deviations(column);
        return rounded_run<F32>([&](int i) { return mul_rn(deviation[i], deviation[i]); });
    });
    const float rstd = div_rn(1.0f, sqrt_rn(add_rn(div_rn(squares, count), p.eps)));
    team.store_per_row<F32>(p.mean, mean);
    team.store_per_row<F32>(p.rstd, rstd);

    team.walk([&](int, u32 column) {
        const Run<F32> deviation = deviations(column);
        const Run<IN_DTYPE> weight = team.optional_row_of<IN_DTYPE>(p.weight).load(column);
        const Run<IN_DTYPE> bias = team.optional_row_of<IN_DTYPE>(p.bias).load(column);
        const Run<OUT_DTYPE> result = rounded_run<OUT_DTYPE>([&](int i) {
            const float normed = mul_rn(deviation[i], rstd);
            const float scaled = p.weight.data ? mul_rn(normed, weight[i]) : normed;
            return p.bias.data ? add_rn(scaled, bias[i]) : scaled;
        });
        team.row_of<OUT_DTYPE>(p.team.out).store(column, result);
    });
}
