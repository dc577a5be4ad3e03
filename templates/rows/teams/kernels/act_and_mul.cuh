// The gate of a gated MLP as a kernel of its own: activation(gate) * up, rounded once, and perhaps quantised.
#include "rows/teams/branches.cuh"
#include "rows/teams/results.cuh"

KM_KERNEL(MOST_THREADS, 1) kmint_act_and_mul_kernel(KM_PARAMS(km_layer_params) p) {
    with_team(p.team, [&](const auto &team) {
        const BranchRow row(team, p.team.input, p.second);
        begin_after_previous_kernel();
        const auto inputs = hold_runs(team, [=](u32 column) { return row.load(column); });
        // The GEMM's epilogue clamps before it rounds, which comes to the same as this.
        const float limit = widen<IN_DTYPE>(narrow<IN_DTYPE>(p.limit));
        write_results(p, team, [&](int slot, u32 column) {
            const Branches in = inputs(slot, column);
            return rounded_run<IN_DTYPE>([&](int i) {
                float gate = in.get(i, 0), up = in.get(i, 1);
                clamp_branches<ACTIVATION>(gate, up, limit);
                return act_and_mul<ACTIVATION>(gate, up);
            });
        });
    });
}
