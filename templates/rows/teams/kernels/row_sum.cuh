// The sum of each row, or of each of its slices, in FP32. With the options of kmint_sum_args it is also a
// mean, a variance, a norm or a dot product.
#include "rows/teams/tree.cuh"

KM_CONSTANT(HAS_FACTOR); // a second run takes more registers than two blocks on an SM would have

// The row's one element of an operand, or 0 if that is absent.
template <int TYPE> KM_DEVICE float load_per_row(const Team<> &team, const km_team_view &view) {
    return team.live && view.data ? widen<TYPE>(*team.row_of<TYPE>(view).element_at(0)) : 0.0f;
}

KM_DEVICE void finish_terms(const km_sum_params &p, const Team<> &team, u32 column, Run<F32> &terms) {
    if constexpr (HAS_FACTOR) {
        const Run<IN_DTYPE> factor = team.row_of<IN_DTYPE>(p.factor).load(column);
        terms = rounded_run<F32>([&](int i) { return mul_rn(terms[i], factor[i]); });
    }
    if (p.squares)
        terms = rounded_run<F32>([&](int i) { return mul_rn(terms[i], terms[i]); });
    else if (p.magnitudes)
        terms = rounded_run<F32>([&](int i) { return magnitude_of(terms[i]); });
}

// Writes the result of the team's row. add_up(terms) sums terms(column, run) over the row's runs.
template <typename AddUp>
KM_DEVICE void write_result(const km_sum_params &p, const Team<> &team, AddUp add_up) {
    auto *result = team.row_of<OUT_DTYPE>(p.team.out).element_at(blockIdx.z);
    result = team.live && team.rank == 0 ? result : nullptr;
    const float origin = load_per_row<IN_DTYPE>(team, p.origin);
    float center = load_per_row<F32>(team, p.center), sum;
    // With `about_mean`, a first pass finds the centre.
#pragma unroll 1
    for (bool is_last = !p.about_mean;; is_last = true) {
        sum = add_up([&](u32 column, const Run<IN_DTYPE> &x) {
            Run<F32> terms = rounded_run<F32>([&](int i) { return x[i]; });
            if (p.origin.data || p.center.data || p.about_mean) {
                const int left = int(fresh(p.team.columns - column));
                terms = rounded_run<F32>(
                    [&](int i) { return i < left ? add_rn(add_rn(x[i], -origin), -center) : 0.0f; });
            }
            if (is_last)
                finish_terms(p, team, column, terms);
            return terms;
        });
        if (is_last)
            break;
        center = div_rn(sum, float(p.team.columns));
    }
    if (!result)
        return;
    const float quotient = p.divisor == 1.0f ? sum : div_rn(sum, p.divisor);
    *result = narrow<OUT_DTYPE>(p.root ? sqrt_rn(quotient) : quotient);
}

KM_KERNEL(KM_SPACED_THREADS, HAS_FACTOR ? 1 : 2) kmint_row_sum_kernel(KM_PARAMS(km_sum_params) p) {
    begin_after_previous_kernel();
    if (has_rows_per_thread(p.team))
        return for_each_own_row<KM_FEW_SUMMED_COLUMNS>(
            p.team, [&](const Team<> &team, const Run<IN_DTYPE> &x) {
                write_result(fresh_params(p), team, [&](auto terms) {
                    const float sum = reduce_tree<KM_FEW_SUMMED_COLUMNS>(terms(0, x), add_rn);
                    return add_rn(sum, 0.0f); // a sum is never -0
                });
            });
    Team<> team(p.team);
    const auto input = team.row_of<IN_DTYPE>(p.team.input);
    write_result(p, team, [&](auto terms) {
        return sum_row(team, p.team.steps,
                       [&](u32 column) { return terms(column, input.load_by_packets(column)); });
    });
}
