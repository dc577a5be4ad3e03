// The mean of each row, summed in FP32.

KM_CONSTANT(IN_DTYPE);  // the dtype of the input
KM_CONSTANT(COLUMNS);   // the row's length, or 0 for a kernel that takes it at run time
KM_CONSTANT(OUT_DTYPE); // the dtype of the result

#include "rows/tiles/reduction.cuh"
#include "rows/tiles/walk.cuh"

using Addends = RowOf<0>;

KM_DEVICE void write_mean(const Addends &row, float lane_sum) {
    const float sum = warp_sum(lane_sum);
    if (lane_index() == 0)
        *row.output<element<OUT_DTYPE>>(row.params.values, 0) =
            narrow<OUT_DTYPE>(div_rn(sum, float(row.columns)));
}

// A norm over each attention head has many short rows, and a block for each would take longer to start than
// to run. This has the bits of the general path, which would only add zeros to it.
KM_DEVICE void mean_by_one_warp(const km_tiles_params &p, u32 index) {
    if (index >= p.rows)
        return;
    Addends row(p, index, 0, 1);
    row.start();
    write_mean(row, add_rn(0.0f, Values(row.next).sum()));
}

KM_KERNEL(1024, 1) kmint_row_mean_kernel(KM_PARAMS(km_tiles_params) p) {
    if (p.row_per_warp)
        return mean_by_one_warp(p, row_index() * p.warps + warp_index());
    if (row_index() >= p.rows)
        return;
    Addends row(p);
    reduction_begin(row.parts());
    row.start();
    float sum = 0.0f;
#pragma unroll 1
    for (u32 step = 0; step < p.steps && row.part(step) < row.parts(); step++) {
        sum = add_rn(sum, Values(row.take(step)).sum());
        if (row.ends_part(step)) {
            sum = warp_sum(sum);
            if (lane_index() == 0)
                reduction_send(0, part_slots() + row.part(step), float_bits(sum));
            sum = 0.0f;
        }
    }
    if (blockIdx.x != 0)
        return;

    reduction_wait();
    if (warp_index() != 0)
        return;
    for (u32 part = lane_index(); part < row.parts(); part += KM_WARP)
        sum = add_rn(sum, bits_float(u32(part_slots()[part])));
    write_mean(row, sum);
}
