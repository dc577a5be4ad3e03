// The gate of a gated MLP. The GEMM's epilogue and the op of its own both use this, and so agree in every
// bit.
#pragma once

// The values of kmint_activation.
enum { ACTIVATION_SILU = 1, ACTIVATION_GELU_TANH };

// activation(gate) * up in FP32. Both activations are gate * sigmoid(z): SiLU has z = gate, and GELU's tanh
// form has z = sqrt(8 / pi) * (gate + 0.044715 * gate^3).
template <int KIND> KM_DEVICE float act_and_mul(float gate, float up) {
    constexpr float MINUS_LOG2_E = -1.44269504f, GELU_LINEAR = -2.30220820f, GELU_CUBIC = -0.102943240f;
    const float slope =
        KIND == ACTIVATION_SILU ? MINUS_LOG2_E : fma_rn(mul_rn(gate, gate), GELU_CUBIC, GELU_LINEAR);
    const float sigmoid = reciprocal_unit(add_rn(1.0f, exp2_unit(mul_rn(gate, slope))));
    return mul_rn(mul_rn(gate, sigmoid), up);
}
