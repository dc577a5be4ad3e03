// The mean of each row, summed in FP32.
//
// Constants: OUT_DTYPE.
#include "select/mail.cuh"
#include "select/row.cuh"

KM_KERNEL(1024, 1) kmint_row_mean_kernel(KM_PARAMS(km_select_params) p) {
    if (row_index() >= p.rows)
        return;
    RowOf<0> row(p);
    expect_mail(row.parts());
    row.start();
    float sum = 0.0f;
#pragma unroll 1
    for (u32 step = 0; step < p.steps && row.part(step) < row.parts(); step++) {
        sum = add_rn(sum, Values(row.take(step)).sum());
        if (row.ends_part(step)) {
            sum = wave_sum(sum);
            if (lane_index() == 0)
                send_mail(0, part_slots() + row.part(step), float_bits(sum));
            sum = 0.0f;
        }
    }
    if (blockIdx.x != 0)
        return;

    receive_mail();
    if (wave_index() != 0)
        return;
    for (u32 part = lane_index(); part < row.parts(); part += KM_WAVE)
        sum = add_rn(sum, bits_float(u32(part_slots()[part])));
    sum = wave_sum(sum);
    if (lane_index() == 0)
        *output_at<element<OUT_DTYPE>>(p.values, 0) = narrow<OUT_DTYPE>(div_rn(sum, float(row.columns)));
}
