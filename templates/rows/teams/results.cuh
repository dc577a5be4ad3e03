// Writes a team's results: as they are, as FP8 codes with their scales, or both.
#pragma once

#include "rows/teams/fp8.cuh"
#include "rows/teams/team.cuh"

KM_CONSTANT(FP8_DTYPE);  // of the codes; 0 for none
KM_CONSTANT(SCALE_KIND); // KM_SCALE_*

// The largest magnitude, or NaN.
KM_DEVICE float peak_of(const Run<IN_DTYPE> &run) {
    float peak = 0.0f;
#pragma unroll
    for (int i = 0; i < RUN; i++)
        peak = max_nan(peak, magnitude_of(run[i]));
    return peak;
}

template <typename Divide> KM_DEVICE Run<FP8_DTYPE> codes_of(const Run<IN_DTYPE> &run, Divide divide) {
    Run<FP8_DTYPE> codes = {};
#pragma unroll
    for (int i = 0; i < RUN; i += 2)
        codes.word[i / 4] |= fp8_pair<FP8_DTYPE>(divide(run[i]), divide(run[i + 1])) << i % 4 * 8;
    return codes;
}

// result(slot, column) computes a run, and may be called twice for it. So a store that may overwrite an input
// belongs in finished(slot, column), which is called after the last `result` and before the stores here.
template <bool HELD, typename Result, typename Finished>
KM_DEVICE void write_results(const km_layer_params &p, const Team<HELD> &team, Result result,
                             Finished finished) {
    const auto out = team.template optional_row_of<IN_DTYPE>(p.team.out);
    const auto codes = team.template row_of<FP8_DTYPE>(p.codes);

    float scale = 0.0f;
    if constexpr (FP8_DTYPE && SCALE_KIND == KM_SCALE_STATIC) {
        scale = *static_cast<const float *>(p.scales.data);
    } else if constexpr (FP8_DTYPE && SCALE_KIND == KM_SCALE_PER_ROW) {
        float peak = 0.0f;
        team.walk([&](int slot, u32 column) { peak = max_nan(peak, peak_of(result(slot, column))); });
        scale = fp8_scale<FP8_DTYPE>(team.reduce(1, peak, max_nan), p.ue8m0);
        team.template store_per_row<F32>(p.scales, scale);
    }

    team.walk([&](int slot, u32 column) {
        const Run<IN_DTYPE> run = result(slot, column);
        finished(slot, column);
        out.store(column, run);
        if constexpr (FP8_DTYPE && SCALE_KIND == KM_SCALE_PER_BLOCK) {
            constexpr u32 BLOCK = KM_SLICE_TEAM * RUN;
            const float peak = reduce_lanes(peak_of(run), KM_SLICE_TEAM, max_nan);
            scale = fp8_scale<FP8_DTYPE>(peak, p.ue8m0);
            if (column % BLOCK == 0 && column < codes.length)
                *reinterpret_cast<float *>(team.start_of(p.scales) +
                                           column / BLOCK * p.scales.column_stride) = scale;
        }
        if constexpr (FP8_DTYPE && (SCALE_KIND == KM_SCALE_STATIC || IN_DTYPE == F32))
            codes.store(column, codes_of(run, [&](float value) { return div_rn(value, scale); }));
        else if constexpr (FP8_DTYPE != 0)
            codes.store(column, codes_of(run, Divider(scale)));
    });
}

template <bool HELD, typename Result>
KM_DEVICE void write_results(const km_layer_params &p, const Team<HELD> &team, Result result) {
    write_results(p, team, result, [](int, u32) {});
}
