// The softmax's denominator, and the only formulas for probabilities and their logarithms.
#pragma once

#include "rows/mail.cuh"
#include "rows/row.cuh"

constexpr float LARGEST_FLOAT = 0x1.fffffep127f;
constexpr float SMALLEST_NORMAL = 0x1p-126f;
constexpr float LOG2_E = 0x1.715476p0f;

// The sum of exp((x - peak) / temperature) over some columns. The peak is their largest x, but never -inf, so
// that masked columns add 0. A NaN or +inf among them makes the sum NaN.
struct Mass {
    float peak;
    float sum;
};

KM_DEVICE u64 mass_message(Mass mass) {
    return u64(float_bits(mass.sum)) << 32 | float_bits(mass.peak);
}

KM_DEVICE Mass message_mass(u64 message) {
    return {bits_float(u32(message)), bits_float(u32(message >> 32))};
}

KM_DEVICE Mass shared_total() {
    return message_mass(header().total);
}

// ln x for x >= 1, within 2 ulp; NaN otherwise. A compiler's own logf may change with its version.
KM_DEVICE float logarithm(float x) {
    const u32 exponent = (float_bits(x) - 0x3f3504f3u) >> 23;
    const float m = bits_float(float_bits(x) - (exponent << 23)); // from sqrt(1/2) to sqrt(2)
    const float s = div_rn(add_rn(m, -1.0f), add_rn(m, 1.0f));
    const float z = mul_rn(s, s);
    const float series = fma_rn(fma_rn(fma_rn(2.0f / 9, z, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
    const float ln_m = fma_rn(mul_rn(s, z), series, add_rn(s, s));
    return x >= 1.0f ? fma_rn(float(exponent), 0x1.62e43p-1f, ln_m) : value_of(NAN_GRADE);
}

struct Softmax {
    float temperature = 1.0f;
    float rate = LOG2_E;
    Mass waiting = {-LARGEST_FLOAT, 0.0f}; // in a part of several tiles, lane i keeps the i-th one's mass

    KM_METHOD void read_temperature(const km_select_params &p) {
        if (!p.temperature)
            return;
        const float given = p.temperature[row_index() * p.temperature_stride];
        // A rate of 0 or infinity would turn the padding, or the peak itself, into NaN.
        temperature =
            given > 0.0f ? smaller(larger(given, SMALLEST_NORMAL), LARGEST_FLOAT) : value_of(NAN_GRADE);
        rate = div_rn(LOG2_E, temperature);
    }

    KM_METHOD float weight(float x, float peak) const {
        return exp2_unit(mul_rn(add_rn(x, -peak), rate));
    }

    // Adds a step's tile, whose highest grade is `top`, to its part. The last one sends the part's mass to
    // the row's first `receivers` blocks.
    KM_METHOD void add(const Row &row, u32 step, Values values, u32 top, u32 receivers) {
        Mass mass = {max_nan(value_of(top), -LARGEST_FLOAT), 0.0f};
#pragma unroll
        for (float &value : values.at)
            value = weight(value, mass.peak);
        mass.sum = warp_sum(values.sum());
        if (row.part_shift) {
            if (lane_index() == row.place_in_part(step))
                waiting = mass;
            if (!row.ends_part(step))
                return;
            mass.peak = value_of(warp_max(grade_of(waiting.peak)));
            mass.sum = warp_sum(mul_rn(waiting.sum, weight(waiting.peak, mass.peak)));
        }
        if (lane_index() < receivers)
            send_mail(lane_index(), part_slots() + row.part(step), mass_message(mass));
    }

    // The whole row's mass, from one warp of a block that has received every part's.
    KM_METHOD Mass total(const Row &row) const {
        constexpr u32 MOST_TURNS = KM_MOST_PARTS / KM_WARP;
        constexpr u32 TURNS = COLUMNS ? (COLUMNS - 1) / TILE_COLUMNS / KM_WARP + 1 : MOST_TURNS;
        const u32 turns = COLUMNS && TURNS <= MOST_TURNS ? TURNS : (row.parts() - 1) / KM_WARP + 1;
        const auto own = [&](u32 turn) {
            const u32 part = turn * KM_WARP + lane_index();
            return part < row.parts() ? message_mass(part_slots()[part]) : Mass{-LARGEST_FLOAT, 0.0f};
        };
        Mass all = {-LARGEST_FLOAT, 0.0f};
#pragma unroll 16
        for (u32 turn = 0; turn < turns; turn++)
            all.peak = max_nan(all.peak, own(turn).peak);
        all.peak = value_of(warp_max(grade_of(all.peak)));
#pragma unroll 16
        for (u32 turn = 0; turn < turns; turn++)
            all.sum = fma_rn(own(turn).sum, weight(own(turn).peak, all.peak), all.sum);
        all.sum = warp_sum(all.sum);
        return all;
    }

    // The same, for the block to read with shared_total after its next barrier.
    KM_METHOD void share_total(const Row &row) const {
        const Mass all = total(row);
        if (lane_index() == 0)
            header().total = mass_message(all);
    }

    KM_METHOD float probability(float x, Mass all) const {
        return div_rn(weight(x, all.peak), all.sum);
    }

    KM_METHOD float log_probability(float x, float peak, float log_sum) const {
        const float below = add_rn(x, -peak);
        return add_rn(temperature == 1.0f ? below : div_rn(below, temperature), -log_sum);
    }
};
