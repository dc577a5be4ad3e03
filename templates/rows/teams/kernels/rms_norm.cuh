// RMSNorm, with an optional residual, and perhaps quantised. In FP32:
//     x = input + residual, rounded to IN_DTYPE
//     result = x / sqrt(mean(x^2) + epsilon) * (weight + offset)
//
// Each thread sums its squares in one chain, and the team then adds those sums in a fixed tree. The team's
// size depends on the column count alone, and therefore so does the order.
#include "primitives/pairs.cuh"
#include "rows/teams/results.cuh"

// With those of rows/teams/team.cuh:
KM_CONSTANT(WEIGHT_DTYPE);

struct Inputs {
    Run<IN_DTYPE> input, residual;
    Run<WEIGHT_DTYPE> weight;
};

// A layer's weight has usually left the L2 cache since its last use, so the first block asks for it while the
// previous kernel still runs.
KM_DEVICE void prefetch_weight(const km_team_params &p) {
    if (blockIdx.x != 0 || threadIdx.x != 0 || !p.held)
        return;
    if (p.weight.data)
        prefetch_range(p.weight.data, p.columns * sizeof(element<WEIGHT_DTYPE>));
    if (p.key_weight.data)
        prefetch_range(p.key_weight.data, p.columns * sizeof(element<WEIGHT_DTYPE>));
}

// An SM holds only a few wide rows, and has no loads in flight for those that are being reduced or stored.
// Asking for a later block's row keeps DRAM busy meanwhile. Such a launch has a block for each row.
KM_DEVICE void prefetch_later_row(const km_team_params &p) {
    const u32 later = blockIdx.x + p.rows_ahead, bytes = p.columns * sizeof(element<IN_DTYPE>);
    if (threadIdx.x != 0 || later >= p.rows)
        return;
    prefetch_range(static_cast<const u8 *>(p.input.data) + later * p.input.row_stride, bytes);
    if (p.second.data)
        prefetch_range(static_cast<const u8 *>(p.second.data) + later * p.second.row_stride, bytes);
}

template <int TYPE> KM_DEVICE Run<TYPE> add_runs(Run<TYPE> a, const Run<TYPE> &b) {
#pragma unroll
    for (int i = 0; i < KM_RUN / a.PER_WORD; i++) {
        if constexpr (TYPE == F32)
            a.word[i] = float_bits(add_rn(a[i], b[i]));
        else
            a.word[i] = add_pair<TYPE>(a.word[i], b.word[i]);
    }
    return a;
}

template <bool HELD> KM_DEVICE void normalize(const Segment<HELD> &segment) {
    const km_team_params &p = segment.p;
    const auto inputs = segment.template row_of<IN_DTYPE>(p.input);
    const auto residuals = segment.template optional_row_of<IN_DTYPE>(p.second);
    const km_team_view &weight = segment.row < p.first_key_row ? p.weight : p.key_weight;
    const auto weights =
        segment.template optional_row_of<WEIGHT_DTYPE>({weight.data, 0, 0, weight.column_stride});
    const auto sums = segment.template optional_row_of<IN_DTYPE>(p.sum_out);
    begin_after_previous_kernel();
    const auto loaded = kept(segment, [=](u32 column) {
        return Inputs{inputs.load(column), residuals.load(column), weights.load(column)};
    });
    const auto summed = [&](const Inputs &in) {
        return residuals.present ? add_runs(in.input, in.residual) : in.input;
    };

    Run<IN_DTYPE> x[HELD_STEPS];
    float squares = 0.0f;
    segment.walk([&](int slot, u32 column) {
        x[slot] = summed(loaded(slot, column));
        if (HELD)
            sums.store(column, x[slot]);
#pragma unroll
        for (int i = 0; i < KM_RUN; i++)
            squares = fma_rn(x[slot][i], x[slot][i], squares);
    });
    const auto add_bits = [](u32 a, u32 b) { return float_bits(add_rn(bits_float(a), bits_float(b))); };
    squares = bits_float(segment.reduce(0, float_bits(squares), add_bits));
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
    write_results(segment, normed, [&](int slot, u32 column) {
        if (!HELD)
            sums.store(column, x[slot]);
    });
}

KM_KERNEL(MOST_THREADS, 1) kmint_rms_norm_kernel(KM_PARAMS(km_team_params) p) {
    prefetch_weight(p);
    if (__builtin_expect(p.rows_ahead && p.held, 0))
        prefetch_later_row(p);
    take_segment(p, [](const auto &segment) { normalize(segment); });
}
