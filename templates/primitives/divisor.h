/* Division by a number that the host knows, as a multiplication. A GPU's own division takes a hundred cycles.
 * Both the host and the templates include this file. */
#pragma once

/* For x under 2^31, x / value is x * multiplier >> shift. */
typedef struct km_divisor {
    unsigned value, multiplier, shift;
} km_divisor;

#ifdef KM_DEVICE

// Returns the quotient, and leaves the remainder in x.
KM_DEVICE u32 divide(u32 &x, km_divisor by) {
    const u32 quotient = u32(u64(x) * by.multiplier >> by.shift);
    x -= quotient * by.value;
    return quotient;
}

#else

static inline km_divisor km_divisor_of(unsigned value) {
    if (value <= 1)
        return (km_divisor){1, 1, 0};
    const unsigned shift = 63 - (unsigned)__builtin_clz(value - 1);
    return (km_divisor){value, (unsigned)(((1ULL << shift) + value - 1) / value), shift};
}

#endif
