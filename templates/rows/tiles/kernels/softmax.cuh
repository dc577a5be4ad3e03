// Row-wise softmax or log_softmax, in two passes. Every block of the row receives the softmax's denominator,
// and then writes the tiles that it read. As many as fit are saved in shared memory between the passes, and
// the others are read again.
#include "rows/tiles/denominator.cuh"

KM_CONSTANT(OUT_DTYPE); // of the result

KM_DEVICE Vector<IN_DTYPE> &saved_vector(const km_tiles_params &p, u32 step, int vector) {
    return shared_at<Vector<IN_DTYPE>>(
        p.offsets.fragments)[(step * VECTORS + vector) * p.warps * KM_WARP + threadIdx.x];
}

KM_DEVICE void write_tile(const Row &row, u32 step, const Values &values) {
    using Out = element<OUT_DTYPE>;
    const km_tiles_output &out = row.params.values;
    const u32 first = row.lane_column(step);
    Out *to = row.output<Out>(out, first);
    if (out.column_stride == 1 && u64(to) % sizeof(Vector<OUT_DTYPE>) == 0 &&
        row.tile_column(step) + TILE_COLUMNS <= row.columns) {
#pragma unroll
        for (int r = 0; r < VECTORS; r++) {
            const float *from = values.at + r * VECTOR_WIDTH;
            Vector<OUT_DTYPE> vector;
#pragma unroll
            for (u32 w = 0; w < sizeof(Out); w++)
                if constexpr (sizeof(Out) == 4)
                    vector.word[w] = float_bits(from[w]);
                else
                    vector.word[w] = narrow_pair<OUT_DTYPE>(from[2 * w], from[2 * w + 1]);
            *reinterpret_cast<Vector<OUT_DTYPE> *>(to + column_offset(r * VECTOR_WIDTH)) = vector;
        }
        return;
    }
#pragma unroll
    for (int i = 0; i < KM_LANE_VALUES; i++)
        if (first + column_offset(i) < row.columns)
            to[column_offset(i) * out.column_stride] = narrow<OUT_DTYPE>(values.at[i]);
}

KM_KERNEL(1024, 1) kmint_softmax_kernel(KM_PARAMS(km_tiles_params) p) {
    if (row_index() >= p.rows)
        return;
    Row row(p);
    reduction_begin(row.parts());
    row.start();
    Denominator softmax;
#pragma unroll 1
    for (u32 step = 0; step < p.steps && row.part(step) < row.parts(); step++) {
        const Fragment fragment = row.take(step);
        if (step < p.saved_steps) {
#pragma unroll
            for (int r = 0; r < VECTORS; r++)
                saved_vector(p, step, r) = fragment.vector[r];
        }
        const Values values(fragment);
        softmax.add(row, step, values, warp_max(values.max_ordinal()), row_blocks());
    }
    reduction_wait();
    if (warp_index() == 0)
        softmax.share_total(row);
    sync_block();
    const ExpSum all = shared_total();
    const float log_sum = logarithm(all.sum);

    // Backwards: the last tile is still in registers, and those before it are the likeliest to be in L2.
#pragma unroll 1
    for (u32 step = p.steps; step-- > 0;) {
        Values values(row.next);
        if (step > p.saved_steps) {
            row.load(step - 1);
        } else if (step > 0) {
#pragma unroll
            for (int r = 0; r < VECTORS; r++)
                row.next.vector[r] = saved_vector(p, step - 1, r);
        }
        if (row.tile_column(step) >= row.columns)
            continue;
        if (p.log_probabilities) {
#pragma unroll
            for (float &value : values.at)
                value = softmax.log_probability(value, all.max, log_sum);
        } else {
#pragma unroll
            for (float &value : values.at)
                value = softmax.probability(value, all);
        }
        write_tile(row, step, values);
    }
}
