// The FP8 quantiser. Its constants are those of rows/teams/segment.cuh.
#include "rows/teams/results.cuh"

KM_KERNEL(MOST_THREADS, 1) kmint_quantize_fp8_kernel(KM_PARAMS(km_team_params) p) {
    take_segment(p, [&](const auto &segment) {
        const auto input = segment.template row_of<IN_DTYPE>(p.input);
        begin_after_previous_kernel();
        write_results(segment, kept(segment, [=](u32 column) { return input.load(column); }));
    });
}
