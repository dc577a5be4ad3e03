// The softmax's denominator, and the only formulas for probabilities and their logarithms.
#pragma once

#include "rows/tiles/reduction.cuh"
#include "rows/tiles/walk.cuh"

constexpr float LARGEST_FLOAT = 0x1.fffffep127f;
constexpr float SMALLEST_NORMAL = 0x1p-126f;
constexpr float LOG2_E = 0x1.715476p0f;

// The state of an online softmax: the sum of exp((x - max) / temperature) over some columns. `max` is their
// largest x, but never -inf, so that masked columns add 0. A NaN or +inf among them makes the sum NaN.
struct ExpSum {
    float max;
    float sum;
};

KM_DEVICE u64 pack_sum(ExpSum partial) {
    return u64(float_bits(partial.sum)) << 32 | float_bits(partial.max);
}

KM_DEVICE ExpSum unpack_sum(u64 bits) {
    return {bits_float(u32(bits)), bits_float(u32(bits >> 32))};
}

KM_DEVICE ExpSum shared_total() {
    return unpack_sum(header().total);
}

// ln x for x >= 1, within 2 ulp; NaN otherwise. A compiler's own logf may change with its version.
KM_DEVICE float logarithm(float x) {
    const u32 exponent = (float_bits(x) - 0x3f3504f3u) >> 23;
    const float m = bits_float(float_bits(x) - (exponent << 23)); // from sqrt(1/2) to sqrt(2)
    const float s = div_rn(add_rn(m, -1.0f), add_rn(m, 1.0f));
    const float z = mul_rn(s, s);
    const float series = fma_rn(fma_rn(fma_rn(2.0f / 9, z, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
    const float ln_m = fma_rn(mul_rn(s, z), series, add_rn(s, s));
    return x >= 1.0f ? fma_rn(float(exponent), 0x1.62e43p-1f, ln_m) : value_of(NAN_ORDINAL);
}

KM_DEVICE float row_temperature(const km_tiles_params &p) {
    return p.temperature ? p.temperature[row_index() * p.temperature_stride] : 1.0f;
}

KM_DEVICE bool is_greedy(float temperature) {
    return temperature <= 0.0f;
}

// False for a row that holds NaN or +inf or only -inf, and for a temperature of NaN.
KM_DEVICE bool has_softmax(ExpSum all) {
    return all.sum >= 1.0f;
}

struct Softmax {
    u64 *slots = part_slots(); // where the parts' sums arrive
    float temperature = 1.0f;
    float rate = LOG2_E;
    ExpSum waiting = {-LARGEST_FLOAT, 0.0f}; // in a part of several tiles, lane i keeps the i-th one's sum

    // A greedy row keeps the temperature of 1.
    KM_METHOD void set_temperature(float given) {
        if (is_greedy(given))
            return;
        // A rate of 0 or infinity would turn the padding, or the largest value, into NaN.
        temperature =
            given > 0.0f ? smaller(larger(given, SMALLEST_NORMAL), LARGEST_FLOAT) : value_of(NAN_ORDINAL);
        rate = div_rn(LOG2_E, temperature);
    }

    KM_METHOD void read_temperature(const km_tiles_params &p) {
        if (p.temperature)
            set_temperature(row_temperature(p));
    }

    // The base-2 logarithm of x's weight.
    KM_METHOD float exponent(float x, float max) const {
        return mul_rn(add_rn(x, -max), rate);
    }

    KM_METHOD float weight(float x, float max) const {
        return exp2_unit(exponent(x, max));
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
                waiting = partial;
            if (!row.ends_part(step))
                return;
            partial.max = value_of(warp_max(ordinal_of(waiting.max)));
            partial.sum = warp_sum(mul_rn(waiting.sum, weight(waiting.max, partial.max)));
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

    // The first pass over a started row. Every block receives one result for each part, and shares their
    // total.
    KM_METHOD void sweep(Row &row) {
        row.sweep([&](u32 step, const Values &values) {
            add(row, step, values, warp_max(values.max_ordinal()), row_blocks());
        });
        reduction_wait();
        if (warp_index() == 0)
            share_total(row);
    }

    KM_METHOD float probability(float x, ExpSum all) const {
        return div_rn(weight(x, all.max), all.sum);
    }

    KM_METHOD float log_probability(float x, float max, float log_sum) const {
        const float below = add_rn(x, -max);
        return add_rn(temperature == 1.0f ? below : div_rn(below, temperature), -log_sum);
    }
};
