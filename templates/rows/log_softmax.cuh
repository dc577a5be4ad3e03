// Row-wise log_softmax. Every block of the row learns its mass, and then writes the tiles that it read. These
// wait in shared memory as far as they fit, and are otherwise read again.
//
// Constants: OUT_DTYPE.
#include "rows/softmax.cuh"

KM_DEVICE Run<IN_DTYPE> &kept_run(const km_select_params &p, u32 step, int run) {
    return shared_at<Run<IN_DTYPE>>(p.runs_at)[(step * RUNS + run) * p.warps * KM_WARP + threadIdx.x];
}

KM_DEVICE void write_tile(const Row &row, u32 step, const Values &values) {
    using Out = element<OUT_DTYPE>;
    const km_select_output &out = row.params.values;
    const u32 first = row.lane_column(step);
    Out *to = row.output<Out>(out, first);
    if (out.column_stride == 1 && u64(to) % sizeof(Run<OUT_DTYPE>) == 0 &&
        row.tile_column(step) + TILE_COLUMNS <= row.columns) {
#pragma unroll
        for (int r = 0; r < RUNS; r++) {
            const float *from = values.at + r * RUN;
            Run<OUT_DTYPE> run;
#pragma unroll
            for (u32 w = 0; w < sizeof(Out); w++)
                if constexpr (sizeof(Out) == 4)
                    run.word[w] = float_bits(from[w]);
                else
                    run.word[w] = narrow_pair<OUT_DTYPE>(from[2 * w], from[2 * w + 1]);
            *reinterpret_cast<Run<OUT_DTYPE> *>(to + column_offset(r * RUN)) = run;
        }
        return;
    }
#pragma unroll
    for (int i = 0; i < KM_LANE_VALUES; i++)
        if (first + column_offset(i) < row.columns)
            to[column_offset(i) * out.column_stride] = narrow<OUT_DTYPE>(values.at[i]);
}

KM_KERNEL(1024, 1) kmint_log_softmax_kernel(KM_PARAMS(km_select_params) p) {
    if (row_index() >= p.rows)
        return;
    Row row(p);
    expect_mail(row.parts());
    row.start();
    Softmax softmax;
#pragma unroll 1
    for (u32 step = 0; step < p.steps && row.part(step) < row.parts(); step++) {
        const Stored stored = row.take(step);
        if (step < p.kept_steps) {
#pragma unroll
            for (int r = 0; r < RUNS; r++)
                kept_run(p, step, r) = stored.run[r];
        }
        const Values values(stored);
        softmax.add(row, step, values, warp_max(values.top_grade()), row_blocks());
    }
    receive_mail();
    if (warp_index() == 0)
        softmax.share_total(row);
    sync_block();
    const Mass all = shared_total();
    const float log_sum = logarithm(all.sum);

    // Backwards: the last tile is still in registers, and those before it are the likeliest to be in L2.
#pragma unroll 1
    for (u32 step = p.steps; step-- > 0;) {
        Values values(row.next);
        if (step > p.kept_steps) {
            row.load(step - 1);
        } else if (step > 0) {
#pragma unroll
            for (int r = 0; r < RUNS; r++)
                row.next.run[r] = kept_run(p, step - 1, r);
        }
        if (row.tile_column(step) >= row.columns)
            continue;
#pragma unroll
        for (float &value : values.at)
            value = softmax.log_probability(value, all.peak, log_sum);
        write_tile(row, step, values);
    }
}
