// The only formulas for probabilities and their logarithms.
#pragma once

#include "rows/shared/order.cuh"

constexpr float LARGEST_FLOAT = 0x1.fffffep127f;
constexpr float SMALLEST_NORMAL = 0x1p-126f;
constexpr float LOG2_E = 0x1.715476p0f;

// The state of an online softmax: the sum of exp((x - max) / temperature) over some columns. `max` is their
// largest x, but never -inf, so that masked columns add 0. A NaN or +inf among them makes the sum NaN.
struct ExpSum {
    float max;
    float sum;
};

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

KM_DEVICE bool is_greedy(float temperature) {
    return temperature <= 0.0f;
}

// False for a row that holds NaN or +inf or only -inf, and for a temperature of NaN.
KM_DEVICE bool has_softmax(ExpSum all) {
    return all.sum >= 1.0f;
}

struct Softmax {
    float temperature = 1.0f;
    float rate = LOG2_E; // log2(e) / temperature

    // A greedy row keeps the temperature of 1.
    KM_METHOD void set_temperature(float given) {
        if (is_greedy(given))
            return;
        // A rate of 0 or infinity would turn the padding, or the largest value, into NaN.
        temperature =
            given > 0.0f ? smaller(larger(given, SMALLEST_NORMAL), LARGEST_FLOAT) : value_of(NAN_ORDINAL);
        rate = div_rn(LOG2_E, temperature);
    }

    // The base-2 logarithm of x's weight.
    KM_METHOD float exponent(float x, float max) const {
        return mul_rn(add_rn(x, -max), rate);
    }

    KM_METHOD float weight(float x, float max) const {
        return exp2_unit(exponent(x, max));
    }

    // Masked columns and padding have a weight of 0, for which the division would take its slow path.
    KM_METHOD float probability(float x, ExpSum all) const {
        const float own = weight(x, all.max), quotient = div_rn(own == 0.0f ? 1.0f : own, all.sum);
        return own == 0.0f ? mul_rn(own, quotient) : quotient;
    }

    KM_METHOD float log_probability(float x, float max, float log_sum) const {
        const float below = add_rn(x, -max);
        return add_rn(temperature == 1.0f ? below : div_rn(below, temperature), -log_sum);
    }
};
