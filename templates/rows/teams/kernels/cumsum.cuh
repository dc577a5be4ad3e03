// The running sums of each row, in FP32: a Sklansky scan. On its way up the tree, each element adds every
// subtree that lies to its left. So element i has the bits of row_sum over columns 0 to i, and the running
// sums of values that are not negative never fall.
#include "rows/teams/tree.cuh"

// Gives StepSums the subtrees to the left of the block's slice. Each set bit of the slice's number stands for
// one, which is the sum of a power of two of earlier slices. The largest comes first, since adding one up
// overwrites the levels below its own.
KM_DEVICE void start_slice(const km_sum_params &p, Team<> &team) {
    const u32 slice_start = team.first - team.rank * RUN;
#pragma unroll 1
    for (u32 start = 0, count = 1 << 15; start < blockIdx.z; count /= 2) {
        if (!(blockIdx.z & count))
            continue;
        Row<F32, false> earlier = team.row_of<F32>(p.slice_sums);
        earlier.start += start * earlier.stride;
        earlier.length = team.live ? count : 0;
        const float sum = sum_row(team, (count - 1) / (team.size * RUN) + 1,
                                  [&](u32 column) { return earlier.load(column - slice_start); });
        StepSums::level(count_bits(count * p.team.steps - 1)) = sum;
        start += count;
    }
}

KM_DEVICE void scan_run(const Run<IN_DTYPE> &x, float (&running)[RUN]) {
#pragma unroll
    for (int i = 0; i < RUN; i++)
        running[i] = add_rn(0.0f, x[i]); // a sum is never -0
#pragma unroll
    for (int width = 1; width < RUN; width *= 2) {
#pragma unroll
        for (int i = 0; i < RUN; i++)
            if (i & width)
                running[i] = add_rn(running[i / width * width - 1], running[i]);
    }
}

KM_KERNEL(KM_SPACED_THREADS, 2) kmint_cumsum_kernel(KM_PARAMS(km_sum_params) p) {
    float running[RUN] = {};
    const auto result = [&] { return rounded_run<OUT_DTYPE>([&](int i) { return running[i]; }); };
    wait_for_previous_kernel();
    if (has_rows_per_thread(p.team))
        return for_each_own_row<KM_FEW_SUMMED_COLUMNS>(
            p.team, [&](const Team<> &team, const Run<IN_DTYPE> &x) {
                scan_run(x, running);
                team.row_of<OUT_DTYPE>(p.team.out).store<KM_FEW_SUMMED_COLUMNS>(0, result());
            });

    Team<> team(p.team);
    const auto input = team.row_of<IN_DTYPE>(p.team.input);
    const auto out = team.row_of<OUT_DTYPE>(p.team.out);
    start_slice(p, team);
#pragma unroll 1
    for (u32 step = 0; step < p.team.steps; step++) {
        scan_run(input.load_by_packets(team.column(step)), running);
        const auto add_to_all = [&](float left) {
#pragma unroll
            for (float &value : running)
                value = add_rn(left, value);
        };
        float sum = running[RUN - 1];
#pragma unroll 1
        for (u32 distance = 1; distance < team.size; distance *= 2) {
            const float sibling = team.exchange(sum, distance);
            if (team.rank & distance)
                add_to_all(sibling);
            sum = add_rn(sum, sibling);
        }
        if (p.team.steps > 1 || blockIdx.z > 0) {
            StepSums::for_each_before(blockIdx.z * p.team.steps + step, add_to_all);
            StepSums::push(blockIdx.z * p.team.steps + step, sum);
        }
        out.store(team.column(step), result());
    }
}
