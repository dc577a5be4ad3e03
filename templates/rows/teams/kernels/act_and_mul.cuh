// The gate of a gated MLP as a kernel of its own: activation(gate) * up, rounded once, and perhaps quantised.
#include "gemm/epilogue/activation.cuh"
#include "rows/teams/results.cuh"

// In addition to the constants of rows/teams/results.cuh:
KM_CONSTANT(ACTIVATION); // a kmint_activation

constexpr bool ALTERNATING = ACTIVATION == ACTIVATION_GPT_OSS;

// The inputs of one run of results: a run of gates and one of ups, or two runs in which they alternate.
struct Inputs {
    Run<IN_DTYPE> first, second;

    KM_METHOD float get(int i, int branch) const {
        const int at = ALTERNATING ? 2 * i + branch : branch * RUN + i;
        return (at < RUN ? first : second)[at % RUN];
    }
};

KM_KERNEL(MOST_THREADS, 1) kmint_act_and_mul_kernel(KM_PARAMS(km_layer_params) p) {
    with_team(p.team, [&](const auto &team) {
        auto row = team.template row_of<IN_DTYPE>(p.team.input);
        row.length *= ALTERNATING ? 2 : 1;
        const auto ups = team.template row_of<IN_DTYPE>(p.second);
        begin_after_previous_kernel();
        const auto inputs = hold_runs(team, [=](u32 column) {
            return ALTERNATING ? Inputs{row.load(2 * column), row.load(2 * column + RUN)}
                               : Inputs{row.load(column), ups.load(column)};
        });
        // The GEMM's epilogue clamps before it rounds, which comes to the same as this.
        const float limit = widen<IN_DTYPE>(narrow<IN_DTYPE>(p.limit));
        write_results(p, team, [&](int slot, u32 column) {
            const Inputs in = inputs(slot, column);
            return rounded_run<IN_DTYPE>([&](int i) {
                float gate = in.get(i, 0), up = in.get(i, 1);
                clamp_branches<ACTIVATION>(gate, up, limit);
                return act_and_mul<ACTIVATION>(gate, up);
            });
        });
    });
}
