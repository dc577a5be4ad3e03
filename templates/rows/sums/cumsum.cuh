// The running sums of each row, in FP32: a Sklansky scan. On its way up the tree, each element adds every
// subtree that lies to its left. So element i has the bits of row_sum over columns 0 to i, and the running
// sums of values that are not negative never fall.
#include "rows/sums/tree.cuh"

KM_KERNEL(KM_SUMS_THREADS, 1) kmint_cumsum_kernel(KM_PARAMS(km_sums_params) p) {
    Team team(p);
    StepSums sums;
    wait_for_previous_kernel();
#pragma unroll 1
    for (u32 step = 0; step < p.steps; step++) {
        Run run = team.load(p.input, step);
        const auto add_to_all = [&](float left) {
#pragma unroll
            for (float &value : run.at)
                value = add_rn(left, value);
        };
        add_to_all(0.0f); // a sum is never -0
#pragma unroll
        for (int width = 1; width < RUN; width *= 2) {
#pragma unroll
            for (int i = 0; i < RUN; i++)
                if (i & width)
                    run.at[i] = add_rn(run.at[i / width * width - 1], run.at[i]);
        }

        float sum = run.at[RUN - 1];
#pragma unroll 1
        for (u32 distance = 1; distance < team.size(); distance *= 2) {
            const float sibling = team.exchange(sum, distance);
            if (team.member & distance)
                add_to_all(sibling);
            sum = add_rn(sum, sibling);
        }
        if (p.steps > 1) {
            sums.for_each_before(step, add_to_all);
            sums.push(step, sum);
        }
        team.store(step, run);
    }
}
