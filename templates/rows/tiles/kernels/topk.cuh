// Top-k for k from 2 to 256, with or without probabilities. It reads the row once.
#include "rows/tiles/select/result.cuh"
#include "rows/tiles/select/running_topk.cuh"

KM_KERNEL(1024, 1) kmint_topk_kernel(KM_PARAMS(km_tiles_params) p) {
    if (row_index() >= p.rows)
        return;
    Row row(p);
    reduction_begin(row_blocks() * p.top.k + (SOFTMAX ? row.parts() : 0));
    row.start();
    Denominator softmax;
    if (SOFTMAX)
        softmax.read_temperature(p);
    const Candidates candidates = running_topk(row, p.top, [&](u32 step, const Values &values, u32 ordinal) {
        if (SOFTMAX)
            softmax.add(row, step, values, warp_max(ordinal), 1);
    });
    if (blockIdx.x != 0)
        return;

    if (SOFTMAX && warp_index() == p.warps - 1) // the warp with the least to rank
        softmax.share_total(row);
    const u64 *sorted = candidates.sort();
#pragma unroll 1
    for (u32 place = threadIdx.x; place < p.top.k; place += candidates.threads())
        write_result(row, place, sorted[place], softmax, SOFTMAX ? shared_total() : ExpSum{});
}
