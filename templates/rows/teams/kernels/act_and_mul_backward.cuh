// The gradients of the gate and of up, given that of activation(gate) * up. Each is computed in FP32 and
// rounded once.
#include "rows/teams/branches.cuh"

// The derivative of gate * share, where share is the sigmoid or the normal distribution function that
// gemm/epilogue/activation.cuh gives for this gate.
KM_DEVICE float slope_of_activation(float gate, float share) {
    const float square = mul_rn(gate, gate);
    if (ACTIVATION == ACTIVATION_GELU) // the normal density is 2^(-x^2 * log2(e) / 2) / sqrt(2 pi)
        return fma_rn(gate, mul_rn(exp2_unit(mul_rn(square, -0.721347520f)), 0.398942280f), share);
    const float slope_of_argument = ACTIVATION == ACTIVATION_GELU_TANH
                                        ? fma_rn(square, 0.214064449f, 1.59576912f)
                                    : ACTIVATION == ACTIVATION_GPT_OSS ? 1.702f
                                                                       : 1.0f;
    return fma_rn(mul_rn(mul_rn(gate, share), add_rn(1.0f, -share)), slope_of_argument, share);
}

struct Inputs {
    Branches branches;
    Run<IN_DTYPE> gradient;
};

KM_KERNEL(MOST_THREADS, 1) kmint_act_and_mul_backward_kernel(KM_PARAMS(km_gate_backward_params) p) {
    with_team(p.layer.team, [&](const auto &team) {
        const BranchRow row(team, p.layer.team.input, p.layer.second), out(team, p.layer.team.out, p.up_out);
        const auto gradients = team.template row_of<IN_DTYPE>(p.gradient);
        begin_after_previous_kernel();
        const auto inputs = hold_runs(team, [=](u32 column) {
            return Inputs{row.load(column), gradients.load(column)};
        });
        const float limit = widen<IN_DTYPE>(narrow<IN_DTYPE>(p.layer.limit));
        team.walk([&](int slot, u32 column) {
            const Inputs in = inputs(slot, column);
            const auto gradient_of = [&](int i, int branch) {
                float gate = in.branches.get(i, 0), up = in.branches.get(i, 1);
                clamp_branches<ACTIVATION>(gate, up, limit);
                const float given = in.branches.get(i, branch), clamped = branch ? up : gate;
                if (given < clamped || given > clamped) // and so not for NaN, which must stay NaN
                    return 0.0f;
                const float share = share_of_gate<ACTIVATION>(gate);
                const float slope = branch
                                        ? mul_rn(gate, share)
                                        : mul_rn(slope_of_activation(gate, share), up_factor<ACTIVATION>(up));
                return mul_rn(in.gradient[i], slope);
            };
            out.store(column, rounded_branches(gradient_of));
        });
    });
}
