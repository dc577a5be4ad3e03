// Constants that attention's definition shares with the kernels that read a mask.
#pragma once

constexpr float LOG2_E = 1.44269504088896341f;
constexpr float LN_2 = 0.693147180559945309f;
constexpr float LOWEST_FLOAT = -0x1.fffffep127f;

KM_DEVICE float minus_infinity() {
    return bits_float(0xff800000);
}
