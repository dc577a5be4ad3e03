// Folds the segments of split requests, whose partial results the kernel before this one left in the
// workspace, and writes their outputs. A warp takes a run of columns of one row.
//
// The grid has warps for at least split_queries queries of every request, and most of them may find nothing
// to do. A request's rows go to its blocks in turn.
#include "attention/numerics.cuh"
#include "attention/schedule.cuh"

KM_CONSTANT(THREADS);            // in a block
KM_CONSTANT(LANE_COLUMNS);       // the adjacent columns that a lane folds
KM_CONSTANT(SEGMENTS_IN_FLIGHT); // how many are loaded before the first is folded

constexpr int WARP_COLUMNS = KM_WARP * LANE_COLUMNS;
constexpr int ROW_WARPS = (VALUE_SIZE + WARP_COLUMNS - 1) / WARP_COLUMNS;
constexpr int PITCH = KM_PARTIAL_PITCH(VALUE_SIZE);

static_assert(SEGMENTS_IN_FLIGHT <= KM_WARP);

template <int COUNT> struct alignas(COUNT * sizeof(float)) Floats { float at[COUNT]; };

// What Schedule::find gives this request's items.
KM_DEVICE u32 first_partial_row_of(const km_attention_params &p, int request_index,
                                   const km_request &request) {
    const int whole_segments = whole_segments_of(p);
    const u32 own_rows = partial_rows_of(p, request, whole_segments);
    if (own_rows == 0)
        return NOT_SPLIT;
    u32 before = 0;
#pragma unroll 1
    for (int earlier = threadIdx.x % KM_WARP; earlier < request_index; earlier += KM_WARP)
        before = saturated(p, before + partial_rows_of(p, request_at(p, earlier), whole_segments));
    return first_partial_row(p, shuffle(warp_prefix_sum(before), KM_WARP - 1), own_rows);
}

KM_DEVICE float of_lane(float value, int lane) {
    return bits_float(shuffle(float_bits(value), lane));
}

// The largest of `start` and the values of all lower lanes.
KM_DEVICE float largest_before(float start, float value) {
    const int lane = threadIdx.x % KM_WARP;
#pragma unroll
    for (int distance = 1; distance < SEGMENTS_IN_FLIGHT; distance *= 2)
        value = max_nan(value, of_lane(value, greater(lane - distance, 0)));
    const float lower = of_lane(value, greater(lane - 1, 0));
    return lane ? max_nan(start, lower) : start;
}

// Folds up to SEGMENTS_IN_FLIGHT segments of a row, whose partial rows are `step` apart. Each lane works out
// the factors of one segment, and then all lanes apply them in order.
KM_DEVICE void fold_segments(const km_attention_params &p, u32 first, u32 step, int count, int column,
                             FoldedSoftmax &softmax, Floats<LANE_COLUMNS> &sums) {
    const int lane = threadIdx.x % KM_WARP;
    Floats<2> state = {{LOWEST_FLOAT, 0.0f}}; // a segment without keys, which changes nothing
    if (lane < count)
        state = reinterpret_cast<const Floats<2> *>(p.partial_states)[first + lane * step];
    Floats<LANE_COLUMNS> added[SEGMENTS_IN_FLIGHT] = {};
    const float *from = p.partial_sums + first * PITCH + column % PITCH;
#pragma unroll
    for (int i = 0; i < SEGMENTS_IN_FLIGHT; i++)
        if (i < count)
            added[i] = *reinterpret_cast<const Floats<LANE_COLUMNS> *>(from + i * step * PITCH);

    FoldedSoftmax own = {largest_before(softmax.reference, state.at[0])};
    const FoldFactors own_factors = own.add_segment(state.at[0], 0.0f);
    softmax.reference = of_lane(own.reference, SEGMENTS_IN_FLIGHT - 1);
#pragma unroll
    for (int i = 0; i < SEGMENTS_IN_FLIGHT; i++) {
        if (i % 8 == 0 && i >= count)
            break;
        const FoldFactors factors = {of_lane(own_factors.earlier, i), of_lane(own_factors.added, i)};
        softmax.total = factors.fold(softmax.total, of_lane(state.at[1], i));
#pragma unroll
        for (int c = 0; c < LANE_COLUMNS; c++)
            sums.at[c] = factors.fold(sums.at[c], added[i].at[c]);
    }
}

KM_KERNEL(THREADS, 1) attention_merge(KM_PARAMS(km_attention_params) p) {
    // The previous kernel releases this one only after its own wait, so the lengths may be read already.
    release_next_kernel();
    const u32 request_blocks = gridDim.x / p.batch;
    const int request_index = blockIdx.x / request_blocks;
    const u32 warp = shuffle(threadIdx.x / KM_WARP * request_blocks + blockIdx.x % request_blocks, 0);
    const int row = warp / ROW_WARPS, query = row / p.heads, head = row % p.heads;
    const int column = warp % ROW_WARPS * WARP_COLUMNS + threadIdx.x % KM_WARP * LANE_COLUMNS;

    const km_request request = request_at(p, request_index);
    const u32 first = query < request.queries ? first_partial_row_of(p, request_index, request) : NOT_SPLIT;
    // If no thread waited, this kernel could end, and the next one start, before the previous one had.
    if (first != NOT_SPLIT || blockIdx.x == 0)
        wait_for_previous_kernel();
    if (first == NOT_SPLIT)
        return;

    const int segments = segments_of(p, request).count;
    const u32 step = request.queries * p.heads;
    FoldedSoftmax softmax;
    Floats<LANE_COLUMNS> sums = {};
#pragma unroll 1
    for (int start = 0; start < segments; start += SEGMENTS_IN_FLIGHT)
        fold_segments(p, first + row + start * step, step, lesser(segments - start, SEGMENTS_IN_FLIGHT),
                      column, softmax, sums);

    if (p.log_sums.data && column == 0)
        *row_in<float>(p.log_sums, request_index, head, request.first_token + query) =
            softmax.log_sum(p, head);
    const float factor = softmax.output_factor(p, head);
    element<IN_DTYPE> *out =
        row_in<element<IN_DTYPE>>(p.out, request_index, head, request.first_token + query);
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; c++)
        if (column + c < VALUE_SIZE)
            out[(column + c) * p.out.column_stride] = narrow<IN_DTYPE>(output_of(sums.at[c], factor));
}
