// LayerNorm of each row, in FP32 and in three passes: the mean, the variance about that mean, and the output.
// A row that takes one step is read once, and stays in registers.
#include "rows/sums/tree.cuh"

KM_KERNEL(KM_SUMS_THREADS, 1) kmint_layer_norm_kernel(KM_PARAMS(km_sums_params) p) {
    Team team(p);
    wait_for_previous_kernel();
    const float count = float(p.columns);
    Run run;
    const float mean = div_rn(team.sum_row([&](u32 step) { return run = team.load(p.input, step); }), count);

    const auto deviations = [&](u32 step) {
        if (p.steps > 1)
            run = team.load(p.input, step);
        Run deviation;
#pragma unroll
        for (int i = 0; i < RUN; i++)
            deviation.at[i] = i < team.columns_left(step) ? add_rn(run.at[i], -mean) : 0.0f;
        return deviation;
    };
    const float squares = team.sum_row([&](u32 step) {
        Run terms = deviations(step);
#pragma unroll
        for (float &value : terms.at)
            value = mul_rn(value, value);
        return terms;
    });
    const float rstd = div_rn(1.0f, sqrt_rn(add_rn(div_rn(squares, count), p.eps)));
    team.store_one<F32>(p.mean, mean);
    team.store_one<F32>(p.rstd, rstd);

#pragma unroll 1
    for (u32 step = 0; step < p.steps; step++) {
        Run normed = deviations(step);
#pragma unroll
        for (float &value : normed.at)
            value = mul_rn(value, rstd);
        if (p.weight.data) {
            const Run weight = team.load(p.weight, step);
#pragma unroll
            for (int i = 0; i < RUN; i++)
                normed.at[i] = mul_rn(normed.at[i], weight.at[i]);
        }
        if (p.bias.data) {
            const Run bias = team.load(p.bias, step);
#pragma unroll
            for (int i = 0; i < RUN; i++)
                normed.at[i] = add_rn(normed.at[i], bias.at[i]);
        }
        team.store(step, normed);
    }
}
