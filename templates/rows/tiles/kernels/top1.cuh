// Argmax, and top-1 with or without its probability. Each warp keeps its best column, and one warp picks
// among those.
#include "rows/tiles/select/result.cuh"

// The column offset of the lane's first value whose ordinal is `top`, or TILE_COLUMNS if it has none.
KM_DEVICE u32 find_top(const Values &values, u32 top) {
    const float sought = value_of(top);
    u32 offset = TILE_COLUMNS;
#pragma unroll
    for (int i = KM_LANE_VALUES - 1; i >= 0; i--)
        offset = values.at[i] == sought ? column_offset(i) : offset;
    if (top == NAN_ORDINAL) {
#pragma unroll
        for (int i = KM_LANE_VALUES - 1; i >= 0; i--)
            offset = values.at[i] != values.at[i] ? column_offset(i) : offset;
    }
    return offset;
}

KM_KERNEL(1024, 1) kmint_top1_kernel(KM_PARAMS(km_tiles_params) p) {
    if (row_index() >= p.rows)
        return;
    Row row(p);
    reduction_begin(row.warps + (SOFTMAX ? row.parts() : 0));
    row.start();
    Denominator softmax;
    if (SOFTMAX)
        softmax.read_temperature(p);

    u32 best = 0;
    u32 column = 0;
#pragma unroll 1
    for (u32 step = 0; step < p.steps && row.part(step) < row.parts(); step++) {
        const Values values(row.take(step));
        const u32 top = warp_max(values.max_ordinal());
        if (SOFTMAX)
            softmax.add(row, step, values, top, 1);
        if (top > best) { // a warp visits columns in rising order, so the first of equals stays
            best = top;
            column = row.lane_column(step) + find_top(values, top);
        }
    }
    u64 *warp_keys = shared_at<u64>(p.offsets.gathered);
    const u64 key = key_of(best, warp_min(column));
    if (lane_index() == 0)
        reduction_send(0, warp_keys + row.warp, key);
    if (blockIdx.x != 0)
        return;

    reduction_wait();
    if (warp_index() != 0)
        return;
    u64 winner = 0;
#pragma unroll 4
    for (u32 i = lane_index(); i < row.warps; i += KM_WARP)
        winner = larger(winner, warp_keys[i]);
    winner = warp_max_key(winner);
    const ExpSum all = SOFTMAX ? softmax.total(row) : ExpSum{};
    if (lane_index() == 0)
        write_result(row, 0, winner, softmax, all);
}
