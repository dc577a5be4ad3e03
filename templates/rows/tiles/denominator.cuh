// The softmax's denominator of a row that is cut into tiles.
#pragma once

#include "rows/shared/softmax.cuh"
#include "rows/tiles/reduction.cuh"
#include "rows/tiles/walk.cuh"

KM_DEVICE u64 pack_sum(ExpSum partial) {
    return u64(float_bits(partial.sum)) << 32 | float_bits(partial.max);
}

KM_DEVICE ExpSum unpack_sum(u64 bits) {
    return {bits_float(u32(bits)), bits_float(u32(bits >> 32))};
}

KM_DEVICE ExpSum shared_total() {
    return unpack_sum(header().total);
}

KM_DEVICE float row_temperature(const km_tiles_params &p) {
    return p.temperature ? p.temperature[row_index() * p.temperature_stride] : 1.0f;
}

struct Denominator : Softmax {
    u64 *slots = part_slots();               // where the parts' sums arrive
    ExpSum of_tile = {-LARGEST_FLOAT, 0.0f}; // in a part of several tiles, lane i keeps the i-th one's sum

    KM_METHOD void read_temperature(const km_tiles_params &p) {
        if (p.temperature)
            set_temperature(row_temperature(p));
    }

    // Adds a step's tile, whose highest ordinal is `top`, to its part. The part's last tile sends the part's
    // sum to the row's first `receivers` blocks.
    KM_METHOD void add(const Row &row, u32 step, Values values, u32 top, u32 receivers) {
        ExpSum partial = {max_nan(value_of(top), -LARGEST_FLOAT), 0.0f};
#pragma unroll
        for (float &value : values.at)
            value = weight(value, partial.max);
        partial.sum = warp_sum(values.sum());
        if (row.part_shift) {
            if (lane_index() == row.tile_in_part(step))
                of_tile = partial;
            if (!row.ends_part(step))
                return;
            partial.max = value_of(warp_max(ordinal_of(of_tile.max)));
            partial.sum = warp_sum(mul_rn(of_tile.sum, weight(of_tile.max, partial.max)));
        }
        if (lane_index() < receivers)
            reduction_send(lane_index(), slots + row.part(step), pack_sum(partial));
    }

    // The whole row's sum, from one warp of a block that has received every part's.
    KM_METHOD ExpSum total(const Row &row) const {
        constexpr u32 MOST_TURNS = KM_MOST_PARTS / KM_WARP;
        constexpr u32 TURNS = COLUMNS ? (COLUMNS - 1) / TILE_COLUMNS / KM_WARP + 1 : MOST_TURNS;
        const u32 turns = COLUMNS && TURNS <= MOST_TURNS ? TURNS : (row.parts() - 1) / KM_WARP + 1;
        const auto own = [&](u32 turn) {
            const u32 part = turn * KM_WARP + lane_index();
            return part < row.parts() ? unpack_sum(slots[part]) : ExpSum{-LARGEST_FLOAT, 0.0f};
        };
        ExpSum all = {-LARGEST_FLOAT, 0.0f};
#pragma unroll 16
        for (u32 turn = 0; turn < turns; turn++)
            all.max = max_nan(all.max, own(turn).max);
        all.max = value_of(warp_max(ordinal_of(all.max)));
#pragma unroll 16
        for (u32 turn = 0; turn < turns; turn++)
            all.sum = fma_rn(own(turn).sum, weight(own(turn).max, all.max), all.sum);
        all.sum = warp_sum(all.sum);
        return all;
    }

    // The same, for the block to read with shared_total after its next barrier.
    KM_METHOD void share_total(const Row &row) const {
        const ExpSum all = total(row);
        if (lane_index() == 0)
            header().total = pack_sum(all);
    }

    // A pass over the row, after Row::start. Every block receives each part's sum, and shares their total.
    KM_METHOD void sweep(Row &row) {
        row.sweep([&](u32 step, const Values &values) {
            add(row, step, values, warp_max(values.max_ordinal()), row_blocks());
        });
        reduction_wait();
        if (warp_index() == 0)
            share_total(row);
    }
};
