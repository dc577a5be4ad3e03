// The sum of each row, or of its squares, in FP32.
#include "rows/sums/tree.cuh"

KM_KERNEL(KM_SUMS_THREADS, 2) kmint_row_sum_kernel(KM_PARAMS(km_sums_params) p) {
    Team team(p);
    wait_for_previous_kernel();
    const float sum = team.sum_row([&](u32 step) {
        Run run = team.load(p.input, step);
        if (p.squares) {
#pragma unroll
            for (float &value : run.at)
                value = mul_rn(value, value);
        }
        return run;
    });
    team.store_one<OUT_DTYPE>(p.out, sum);
}
