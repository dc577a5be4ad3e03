// A block's work in the FP8 quantiser.
#pragma once

#include "rows/teams/results.cuh"

KM_DEVICE void quantize_segment(const km_team_params &p) {
    take_segment(p, [&](const auto &segment) {
        const auto input = segment.template row_of<IN_DTYPE>(p.input);
        begin_after_previous_kernel();
        write_results(segment, kept(segment, [=](u32 column) { return input.load(column); }));
    });
}
