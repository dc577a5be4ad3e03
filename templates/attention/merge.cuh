// Folds the segments of split requests, whose partial results the kernel before this one left in the
// workspace, and writes their outputs. A warp takes a run of columns of one row.
//
// The grid has blocks for split_queries queries of every request, and most of them may find nothing to do.
#include "attention/numerics.cuh"
#include "attention/schedule.cuh"

KM_CONSTANT(THREADS);            // in a block
KM_CONSTANT(LANE_COLUMNS);       // the adjacent columns that a lane folds
KM_CONSTANT(SEGMENTS_IN_FLIGHT); // how many are loaded before the first is folded

constexpr int WARP_COLUMNS = KM_WARP * LANE_COLUMNS;
constexpr int ROW_WARPS = (VALUE_SIZE + WARP_COLUMNS - 1) / WARP_COLUMNS;
constexpr int PITCH = KM_PARTIAL_PITCH(VALUE_SIZE);

template <int COUNT> struct alignas(COUNT * sizeof(float)) Floats { float at[COUNT]; };

// What Schedule::find gives this request's items.
KM_DEVICE u32 first_partial_row_of(const km_attention_params &p, int request_index, u32 own_rows) {
    u32 before = 0;
#pragma unroll 4
    for (int earlier = threadIdx.x % KM_WARP; earlier < request_index; earlier += KM_WARP)
        before = saturated(p, before + partial_rows_of(p, request_at(p, earlier)));
    return first_partial_row(p, shuffle(warp_prefix_sum(before), KM_WARP - 1), own_rows);
}

KM_KERNEL(THREADS, 1) attention_merge(KM_PARAMS(km_attention_params) p) {
    // The previous kernel releases this one only after its own wait, so the lengths may be read already.
    release_next_kernel();
    const u32 request_blocks = gridDim.x / p.batch;
    const int request_index = blockIdx.x / request_blocks;
    const u32 warp = (blockIdx.x % request_blocks * THREADS + threadIdx.x) / KM_WARP;
    const int row = warp / ROW_WARPS, query = row / p.heads, head = row % p.heads;
    const int column = warp % ROW_WARPS * WARP_COLUMNS + threadIdx.x % KM_WARP * LANE_COLUMNS;

    const km_request request = request_at(p, request_index);
    const u32 own_rows = query < request.queries ? partial_rows_of(p, request) : 0;
    const u32 first = own_rows ? first_partial_row_of(p, request_index, own_rows) : NOT_SPLIT;
    const bool has_work = first != NOT_SPLIT && column < VALUE_SIZE;
    // If no thread waited, this kernel could end, and the next one start, before the previous one had.
    if (has_work || blockIdx.x == 0)
        wait_for_previous_kernel();
    if (!has_work)
        return;

    const int segments = segments_of(p, request).count;
    const u32 step = request.queries * p.heads;
    const auto *states = reinterpret_cast<const Floats<2> *>(p.partial_states);
    FoldedSoftmax softmax;
    Floats<LANE_COLUMNS> sums = {};
    for (int start = 0; start < segments; start += SEGMENTS_IN_FLIGHT) {
        Floats<2> state[SEGMENTS_IN_FLIGHT];
        Floats<LANE_COLUMNS> added[SEGMENTS_IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < SEGMENTS_IN_FLIGHT; i++) {
            const u32 partial = first + row + (start + i) * step;
            state[i] = {{LOWEST_FLOAT, 0.0f}}; // a segment without keys, which changes nothing
            added[i] = {};
            if (start + i < segments) {
                state[i] = states[partial];
                added[i] = *reinterpret_cast<const Floats<LANE_COLUMNS> *>(p.partial_sums + partial * PITCH +
                                                                           column);
            }
        }
#pragma unroll
        for (int i = 0; i < SEGMENTS_IN_FLIGHT; i++) {
            const FoldFactors factors = softmax.add_segment(state[i].at[0], state[i].at[1]);
#pragma unroll
            for (int c = 0; c < LANE_COLUMNS; c++)
                sums.at[c] = factors.fold(sums.at[c], added[i].at[c]);
        }
    }

    const float factor = softmax.output_factor(p, head);
    element<IN_DTYPE> *out =
        row_in<element<IN_DTYPE>>(p.out, request_index, head, request.first_token + query);
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; c++)
        if (column + c < VALUE_SIZE)
            out[(column + c) * p.out.column_stride] = narrow<IN_DTYPE>(output_of(sums.at[c], factor));
}
