// The gate of a gated MLP as a kernel of its own: activation(gate) * up, rounded once, and perhaps quantised.
#include "gemm/epilogue/activation.cuh"
#include "rows/teams/results.cuh"

// In addition to the constants of rows/teams/results.cuh:
KM_CONSTANT(ACTIVATION); // a kmint_activation

struct Halves {
    Run<IN_DTYPE> gate, up;
};

KM_KERNEL(MOST_THREADS, 1) kmint_act_and_mul_kernel(KM_PARAMS(km_layer_params) p) {
    with_team(p.team, [&](const auto &team) {
        const auto gates = team.template row_of<IN_DTYPE>(p.team.input);
        const auto ups = team.template row_of<IN_DTYPE>(p.second);
        begin_after_previous_kernel();
        const auto halves = hold_runs(team, [=](u32 column) {
            return Halves{gates.load(column), ups.load(column)};
        });
        write_results(p, team, [&](int slot, u32 column) {
            const Halves in = halves(slot, column);
            return rounded_run<IN_DTYPE>(
                [&](int i) { return act_and_mul<ACTIVATION>(in.gate[i], in.up[i]); });
        });
    });
}
