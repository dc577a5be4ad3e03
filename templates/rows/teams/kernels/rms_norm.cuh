// RMSNorm, with an optional residual, and perhaps quantised. In FP32:
//     x = input + residual, rounded to IN_DTYPE
//     result = x / sqrt(mean(x^2) + epsilon) * (weight + offset)
//
// Each thread sums its squares in one chain, and the team then adds those sums in a fixed tree. The team's
// size depends on the column count alone, and therefore so does the order.
#include "primitives/pairs.cuh"
#include "rows/teams/results.cuh"

// In addition to the constants of rows/teams/results.cuh:
KM_CONSTANT(WEIGHT_DTYPE);

struct Inputs {
    Run<IN_DTYPE> input, residual;
    Run<WEIGHT_DTYPE> weight;
};

// A layer's weight has usually left the L2 cache since its last use, so the first block asks for it while the
// previous kernel still runs.
KM_DEVICE void prefetch_weight(const km_layer_params &p) {
    if (blockIdx.x != 0 || threadIdx.x != 0 || !p.team.held)
        return;
    if (p.weight.data)
        prefetch_range(p.weight.data, p.team.columns * sizeof(element<WEIGHT_DTYPE>));
    if (p.key_weight.data)
        prefetch_range(p.key_weight.data, p.team.columns * sizeof(element<WEIGHT_DTYPE>));
}

// An SM holds only a few wide rows, and has no loads in flight while it reduces or stores them. Prefetching a
// later block's row keeps DRAM busy during that time. The host asks for this only with one block per row.
KM_DEVICE void prefetch_later_row(const km_layer_params &p) {
    const u32 later = blockIdx.x + p.rows_ahead, bytes = p.team.columns * sizeof(element<IN_DTYPE>);
    if (threadIdx.x != 0 || later >= p.team.rows)
        return;
    prefetch_range(static_cast<const u8 *>(p.team.input.data) + later * p.team.input.row_stride, bytes);
    if (p.second.data)
        prefetch_range(static_cast<const u8 *>(p.second.data) + later * p.second.row_stride, bytes);
}

template <int TYPE> KM_DEVICE Run<TYPE> add_runs(Run<TYPE> a, const Run<TYPE> &b) {
#pragma unroll
    for (int i = 0; i < RUN / a.PER_WORD; i++) {
        if constexpr (TYPE == F32)
            a.word[i] = float_bits(add_rn(a[i], b[i]));
        else
            a.word[i] = add_pair<TYPE>(a.word[i], b.word[i]);
    }
    return a;
}

template <bool HELD> KM_DEVICE void normalize(const km_layer_params &p, const Team<HELD> &team) {
    const auto inputs = team.template row_of<IN_DTYPE>(p.team.input);
    const auto residuals = team.template optional_row_of<IN_DTYPE>(p.second);
    const km_team_view &weight = team.row < p.first_key_row ? p.weight : p.key_weight;
    const auto weights =
        team.template optional_row_of<WEIGHT_DTYPE>({weight.data, 0, 0, weight.column_stride});
    const auto sums = team.template optional_row_of<IN_DTYPE>(p.sum_out);
    begin_after_previous_kernel();
    const auto loaded = hold_runs(team, [=](u32 column) {
        return Inputs{inputs.load(column), residuals.load(column), weights.load(column)};
    });
    const auto summed = [&](const Inputs &in) {
        return residuals.present ? add_runs(in.input, in.residual) : in.input;
    };

    Run<IN_DTYPE> x[HELD_STEPS];
    float squares = 0.0f;
    team.walk([&](int slot, u32 column) {
        x[slot] = summed(loaded(slot, column));
        if (HELD)
            sums.store(column, x[slot]);
#pragma unroll
        for (int i = 0; i < RUN; i++)
            squares = fma_rn(x[slot][i], x[slot][i], squares);
    });
    squares = team.reduce(0, squares, add_rn);
    const float factor = div_rn(1.0f, sqrt_rn(fma_rn(squares, p.inverse_columns, p.epsilon)));

    // An absent weight reads as zero, and has an offset of 1.
    const auto normed = [&](int slot, u32 column) {
        const Inputs in = loaded(slot, column);
        if (!HELD)
            x[slot] = summed(in);
        return rounded_run<IN_DTYPE>(
            [&](int i) { return mul_rn(mul_rn(x[slot][i], factor), add_rn(in.weight[i], p.weight_offset)); });
    };
    // Where runs are loaded again in each pass, the sum may overwrite the residual only in the last.
    write_results(p, team, normed, [&](int slot, u32 column) {
        if (!HELD)
            sums.store(column, x[slot]);
    });
}

KM_KERNEL(MOST_THREADS, 1) kmint_rms_norm_kernel(KM_PARAMS(km_layer_params) p) {
    prefetch_weight(p);
    if (__builtin_expect(p.rows_ahead && p.team.held, 0))
        prefetch_later_row(p);
    with_team(p.team, [&](const auto &team) { normalize(fresh_params(p), team); });
}
