// The sum of each row, or of its squares, in FP32. A mean is that sum over the column count.
#include "rows/teams/tree.cuh"

KM_KERNEL(KM_SPACED_THREADS, 2) kmint_row_sum_kernel(KM_PARAMS(km_sum_params) p) {
    Team<> team(p.team);
    const auto input = team.row_of<IN_DTYPE>(p.team.input);
    begin_after_previous_kernel();
    const float sum = sum_row(team, [&](u32 column) {
        const Run<IN_DTYPE> x = input.load(column);
        return rounded_run<F32>([&](int i) { return p.squares ? mul_rn(x[i], x[i]) : x[i]; });
    });
    team.store_per_row<OUT_DTYPE>(p.team.out, div_rn(sum, p.divisor));
}
