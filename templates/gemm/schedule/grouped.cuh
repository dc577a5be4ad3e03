// The schedule of a product per group, where only the device knows how many rows each group has.
//
// A group is one index of the batch. With offsets, the groups' rows follow one another in the same a and out,
// whose batch strides are 0. With counts, each group has the first rows of its own matrix. Every block works
// out the same table from these, so the host never needs them.
//
// With choices, the rows need not be sorted: each is a row of tiles by itself, and names its own group.
#pragma once

#include "gemm/problem.cuh"

struct alignas(16) Tile {
    int batch, m, n;
    int rows; // at least 1

    KM_METHOD int rows_end(const km_gemm_params &) const {
        return m + rows;
    }
};

// Where each group starts, counted in rows and in rows of tiles. An entry past the last group holds the
// totals.
using GroupTable = km_group_start[MAX_GROUPS + 1];

// The sum or the maximum of `value` over the lanes below this one, or 0 in the first.
template <bool SUM> KM_DEVICE u32 over_lower_lanes(u32 value) {
    const int lane = threadIdx.x;
    value = shuffle(value, lane ? lane - 1 : 0);
    value = lane ? value : 0;
#pragma unroll
    for (int distance = 1; distance < KM_WARP; distance *= 2) {
        const u32 lower = shuffle(value, lane < distance ? 0 : lane - distance);
        value = SUM ? value + lower : lower > value ? lower : value;
    }
    return value;
}

// The groups that a lane takes at a time. The unaligned kernel has room for far more than most calls have.
constexpr int PER_LANE = UNALIGNED ? 8 : (MAX_GROUPS + KM_WARP - 1) / KM_WARP;

// Run by the first warp, for the groups from `first` on, which begin at `start`. Returns where the lane's own
// groups end. A count or an offset is clamped to the range from 0 to M, and an offset that is below an
// earlier one gives an empty group, so no value leads outside the operands.
KM_DEVICE km_group_start fill_table(const km_gemm_params &p, GroupTable &table, u32 height, int first,
                                    km_group_start start) {
    first += threadIdx.x * PER_LANE;
    u32 rows[PER_LANE], largest = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        // Volatile, so that the value comes from L2 even where this runs ahead of wait_for_previous_kernel.
        const volatile int *from = p.group_rows + (first + i) * p.group_rows_stride;
        const int given = first + i < p.batch ? *from : 0;
        rows[i] = given < 0 ? 0 : smaller(given, p.m);
        largest = rows[i] > largest ? rows[i] : largest;
    }
    if (p.groups_have_offsets) {
        u32 end = over_lower_lanes<false>(largest);
        end = end > start.row ? end : start.row;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            rows[i] = rows[i] > end ? rows[i] - end : 0;
            end += rows[i];
        }
    }

    km_group_start own = {0, 0};
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        own = {own.row + rows[i], own.tile_row + (rows[i] + height - 1) / height};
    km_group_start next = {start.row + over_lower_lanes<true>(own.row),
                           start.tile_row + over_lower_lanes<true>(own.tile_row)};
    if (first == 0)
        table[0] = next;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        next = {next.row + rows[i], next.tile_row + (rows[i] + height - 1) / height};
        if (first + i < MAX_GROUPS)
            table[first + i + 1] = next;
    }
    return next;
}

// Run by the first warp, in place of fill_table. The table lists the rows that have a group, each with that
// group in place of its row of tiles, and its last entry counts them.
KM_DEVICE void list_choices(const km_gemm_params &p, GroupTable &table) {
    const int group = threadIdx.x < p.m ? chosen_expert(p.choices, threadIdx.x) : -1;
    const u32 place = over_lower_lanes<true>(group >= 0);
    if (group >= 0)
        table[place] = {threadIdx.x, u32(group)};
    if (threadIdx.x == KM_WARP - 1)
        table[MAX_GROUPS].tile_row = place + (group >= 0);
}

KM_DEVICE void prepare_schedule(const km_gemm_params &p, u8 *table, int height) {
    if (threadIdx.x < KM_WARP) {
        if (!p.groups_are_ready)
            wait_for_previous_kernel();
        if (has_choices(p))
            return list_choices(p, *reinterpret_cast<GroupTable *>(table));
        km_group_start start = {0, 0};
#pragma unroll 1
        for (int first = 0; first < MAX_GROUPS; first += PER_LANE * KM_WARP) {
            const km_group_start end =
                fill_table(p, *reinterpret_cast<GroupTable *>(table), height, first, start);
            if constexpr (PER_LANE * KM_WARP < MAX_GROUPS)
                start = {shuffle(end.row, KM_WARP - 1), shuffle(end.tile_row, KM_WARP - 1)};
        }
    }
}

KM_DEVICE u32 tile_count(const km_gemm_params &p, const u8 *table) {
    return reinterpret_cast<const km_group_start *>(table)[MAX_GROUPS].tile_row * p.tiles_n;
}

// A group's tiles run down a band before they move right, so that those which share weights run together.
KM_DEVICE Tile tile_at(const km_gemm_params &p, const u8 *table, u32 index, int height, int width) {
    constexpr u32 BAND = 16, ROW_UNIT = 16, ROUGH_WAVE = 128;
    const km_group_start *starts = reinterpret_cast<const km_group_start *>(table);
    const u32 tiles_n = p.tiles_n, tile_row = index / tiles_n;
    const int first_n = int(index - tile_row * tiles_n) * width;
    if (has_choices(p))
        return {int(starts[tile_row].tile_row), int(starts[tile_row].row), first_n, 1};

    int group = 0;
#pragma unroll
    for (int step = MAX_GROUPS / 2; step > 0; step /= 2)
        group += starts[group + step].tile_row <= tile_row ? step : 0;
    const km_group_start start = starts[group], end = starts[group + 1];
    const u32 rows = end.row - start.row, tile_rows = end.tile_row - start.tile_row;
    const int first_row = p.groups_have_offsets ? start.row : 0;
    if (tile_rows == 1)
        return {group, first_row, first_n, int(rows)};

    const u32 above = (tile_row - start.tile_row) / BAND * BAND;
    const u32 band = smaller(tile_rows - above, BAND), in_band = index - (start.tile_row + above) * tiles_n;
    // With even_tiles, a group's rows are shared equally among its tiles, in multiples of ROW_UNIT. The last
    // tile still gets a row, because tile_rows - 1 tiles of the full height cannot hold them all.
    const u32 even = ((rows - 1) / tile_rows / ROW_UNIT + 1) * ROW_UNIT;
    const int pitch = p.even_tiles ? smaller(even, height) : height;
    // A group's last tile is often short, and a persistent block, which takes one tile of each wave, could
    // always get that one or never. So the order within a column of tiles rotates by one place in each wave.
    const u32 turn = (index - in_band % band) / ROUGH_WAVE;
    const int m = (above + (in_band + turn) % band) * pitch;
    return {group, first_row + m, int(in_band / band) * width, smaller(pitch, rows - m)};
}
