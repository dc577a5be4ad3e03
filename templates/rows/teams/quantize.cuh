// A block's work in the FP8 quantiser.
#pragma once

#include "rows/teams/results.cuh"

KM_DEVICE void quantize_rows(const km_layer_params &p) {
    with_team(p.team, [&](const auto &team) {
        const auto input = team.template row_of<IN_DTYPE>(p.team.input);
        begin_after_previous_kernel();
        write_results(p, team, hold_runs(team, [=](u32 column) { return input.load(column); }));
    });
}
