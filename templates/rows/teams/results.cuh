// Writes a segment's results: as they are, as FP8 codes with their scales, or both.
#pragma once

#include "rows/teams/fp8.cuh"
#include "rows/teams/team.cuh"

// Magnitudes compare as their bits do, with NaN above infinity.
KM_DEVICE u32 peak_bits(const Run<IN_DTYPE> &run) {
    float peak = 0.0f;
#pragma unroll
    for (int i = 0; i < KM_RUN; i++)
        peak = max_nan(peak, magnitude_of(run[i]));
    return float_bits(peak);
}

template <typename Divide> KM_DEVICE Run<FP8_DTYPE> codes_of(const Run<IN_DTYPE> &run, Divide divide) {
    Run<FP8_DTYPE> codes = {};
#pragma unroll
    for (int i = 0; i < KM_RUN; i += 2)
        codes.word[i / 4] |= fp8_pair<FP8_DTYPE>(divide(run[i]), divide(run[i + 1])) << i % 4 * 8;
    return codes;
}

// result(slot, column) gives a run. It may be asked twice, so whatever overwrites an input is done by
// finished(slot, column), which follows the run's last use and precedes the stores here.
template <bool HELD, typename Result, typename Finished>
KM_DEVICE void write_results(const Segment<HELD> &segment, Result result, Finished finished) {
    const km_team_params &p = segment.p;
    const auto out = segment.template optional_row_of<IN_DTYPE>(p.out);
    const auto codes = segment.template row_of<FP8_DTYPE>(p.codes);
    const auto larger_bits = [](u32 x, u32 y) { return larger(x, y); };
    const auto scale_at = [&](u32 block) {
        return reinterpret_cast<float *>(segment.start_of(p.scales) + block * p.scales.column_stride);
    };

    float scale = 0.0f;
    if constexpr (FP8_DTYPE && SCALE_KIND == KM_SCALE_STATIC) {
        scale = *static_cast<const float *>(p.scales.data);
    } else if constexpr (FP8_DTYPE && SCALE_KIND == KM_SCALE_PER_ROW) {
        u32 peak = 0;
        segment.walk([&](int slot, u32 column) { peak = larger(peak, peak_bits(result(slot, column))); });
        scale = fp8_scale<FP8_DTYPE>(bits_float(segment.reduce(1, peak, larger_bits)), p.ue8m0);
        if (segment.live && segment.rank == 0)
            *scale_at(0) = scale;
    }

    segment.walk([&](int slot, u32 column) {
        const Run<IN_DTYPE> run = result(slot, column);
        finished(slot, column);
        out.store(column, run);
        if constexpr (FP8_DTYPE && SCALE_KIND == KM_SCALE_PER_BLOCK) {
            constexpr u32 BLOCK = KM_SLICE_TEAM * KM_RUN;
            const u32 peak = reduce_lanes(peak_bits(run), KM_SLICE_TEAM, larger_bits);
            scale = fp8_scale<FP8_DTYPE>(bits_float(peak), p.ue8m0);
            if (column % BLOCK == 0 && column < codes.length)
                *scale_at(column / BLOCK) = scale;
        }
        if constexpr (FP8_DTYPE && SCALE_KIND == KM_SCALE_STATIC)
            codes.store(column, codes_of(run, [&](float value) { return div_rn(value, scale); }));
        else if constexpr (FP8_DTYPE != 0)
            codes.store(column, codes_of(run, Divider(scale)));
    });
}

template <bool HELD, typename Result>
KM_DEVICE void write_results(const Segment<HELD> &segment, Result result) {
    write_results(segment, result, [](int, u32) {});
}
