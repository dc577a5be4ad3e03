// The gate of a gated MLP. The GEMM's epilogue and the op of its own both use this, and so agree in every
// bit.
#pragma once

// The values of kmint_activation.
enum {
    ACTIVATION_SILU = 1,
    ACTIVATION_GELU_TANH,
    ACTIVATION_GELU,
    ACTIVATION_CLAMPED_SILU,
    ACTIVATION_GPT_OSS
};

// The clamped kinds limit the gate from above, and up on both sides. NaN stays NaN.
template <int KIND> KM_DEVICE void clamp_branches(float &gate, float &up, float limit) {
    if constexpr (KIND == ACTIVATION_CLAMPED_SILU || KIND == ACTIVATION_GPT_OSS) {
        gate = min_nan(gate, limit);
        up = max_nan(min_nan(up, limit), -limit);
    }
}

// The normal distribution function. Its tail is t * 2^(polynomial(t) - x^2 * log2(e) / 2), with t = 1 / (1 +
// |x| / 4), where the polynomial is a least-squares fit with a relative error of 2.2e-7 up to |x| = 14.
KM_DEVICE float normal_cdf(float x) {
    constexpr float COEFFICIENTS[] = {-0.337011546f, 1.8621428f,   -3.90890789f, 3.87623167f, -2.23914456f,
                                      1.1713953f,    0.435190439f, 1.46714687f,  -3.32704282f};
    const float t = reciprocal_unit(fma_rn(bits_float(float_bits(x) & 0x7fffffff), 0.25f, 1.0f));
    float exponent = COEFFICIENTS[0];
#pragma unroll
    for (int i = 1; i < 9; i++)
        exponent = fma_rn(exponent, t, COEFFICIENTS[i]);
    const float tail = mul_rn(t, exp2_unit(fma_rn(mul_rn(x, x), -0.721347520f, exponent)));
    return x > 0.0f ? add_rn(1.0f, -tail) : tail;
}

// sigmoid(z), where SiLU has z = gate, gpt-oss 1.702 * gate, and GELU's tanh form sqrt(8 / pi) * (gate +
// 0.044715 * gate^3). Each slope includes the factor -log2(e).
template <int KIND> KM_DEVICE float sigmoid_of_gate(float gate) {
    constexpr float SILU = -1.44269504f, GPT_OSS = -2.45546696f;
    constexpr float GELU_LINEAR = -2.30220820f, GELU_CUBIC = -0.102943240f;
    const float slope = KIND == ACTIVATION_GELU_TANH ? fma_rn(mul_rn(gate, gate), GELU_CUBIC, GELU_LINEAR)
                        : KIND == ACTIVATION_GPT_OSS ? GPT_OSS
                                                     : SILU;
    return reciprocal_unit(add_rn(1.0f, exp2_unit(mul_rn(gate, slope))));
}

// Every activation is the gate times this.
template <int KIND> KM_DEVICE float share_of_gate(float gate) {
    return KIND == ACTIVATION_GELU ? normal_cdf(gate) : sigmoid_of_gate<KIND>(gate);
}

// gpt-oss adds 1 to up.
template <int KIND> KM_DEVICE float up_factor(float up) {
    return KIND == ACTIVATION_GPT_OSS ? add_rn(up, 1.0f) : up;
}

// activation(gate) * up in FP32, after any clamping.
template <int KIND> KM_DEVICE float act_and_mul(float gate, float up) {
    return mul_rn(mul_rn(gate, share_of_gate<KIND>(gate)), up_factor<KIND>(up));
}
