#include "support/numbers.h"

#include "base/dtype.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

uint64_t km_random(uint64_t *state) {
    *state = XXH3_64bits(state, sizeof *state);
    return *state;
}

int64_t km_random_between(uint64_t *state, int64_t least, int64_t most) {
    return least + (int64_t)(km_random(state) % (uint64_t)(most - least + 1));
}

double km_random_normal(uint64_t *state) {
    const uint64_t bits = km_random(state);
    const double radius = ((double)(bits >> 32) + 1) * 0x1p-32, turn = (double)(uint32_t)bits * 0x1p-32;
    return sqrt(-2 * log(radius)) * cos(2 * M_PI * turn);
}

typedef struct format {
    int fraction_bits;
    int bias;
    uint32_t sign;
    uint32_t largest; /* the bits of the largest finite value */
    uint32_t nan;
    bool has_infinity;
} format;

static const format formats[] = {
    [KMINT_F32] = {23, 127, 0x80000000, 0x7f7fffff, 0x7fc00000, true},
    [KMINT_F16] = {10, 15, 0x8000, 0x7bff, 0x7e00, true},
    [KMINT_BF16] = {7, 127, 0x8000, 0x7f7f, 0x7fc0, true},
    [KMINT_E4M3] = {3, 7, 0x80, 0x7e, 0x7f, false},
    [KMINT_E5M2] = {2, 15, 0x80, 0x7b, 0x7f, true},
    [KMINT_E4M3FNUZ] = {3, 8, 0x80, 0x7f, 0x80, false},
    [KMINT_E5M2FNUZ] = {2, 16, 0x80, 0x7f, 0x80, false},
};

uint32_t km_encode(kmint_dtype dtype, double value) {
    const format *type = &formats[dtype];
    if (isnan(value))
        return type->nan;
    const double magnitude = fmin(fabs(value), 0x1p200);
    const int exponent = ilogb(fmax(magnitude, ldexp(1, 1 - type->bias)));
    /* The leading one, or a carry out of the fraction, adds itself to the exponent field. */
    uint64_t bits = ((uint64_t)(exponent + type->bias - 1) << type->fraction_bits) +
                    (uint64_t)rint(ldexp(magnitude, type->fraction_bits - exponent));
    if (bits > type->largest)
        bits = type->largest + !km_dtype_is_fp8(dtype);
    const bool negative = signbit(value) && (bits != 0 || !km_dtype_is_fnuz(dtype));
    return (uint32_t)bits | (negative ? type->sign : 0);
}

double km_decode(kmint_dtype dtype, uint32_t bits) {
    const format *type = &formats[dtype];
    const uint32_t magnitude = bits & (type->sign - 1), one = 1u << type->fraction_bits;
    const double sign = bits & type->sign ? -1 : 1;
    if (type->has_infinity && magnitude == type->largest + 1)
        return sign * INFINITY;
    if (magnitude > type->largest || bits == type->nan)
        return NAN;
    const int field = (int)(magnitude / one);
    return sign *
           ldexp(magnitude % one + (field ? one : 0), (field ? field : 1) - type->bias - type->fraction_bits);
}

void km_put(void *array, kmint_dtype dtype, size_t index, double value) {
    const size_t bytes = (size_t)km_dtype_bytes(dtype);
    const uint32_t bits = km_encode(dtype, value);
    memcpy((char *)array + index * bytes, &bits, bytes);
}

double km_get(const void *array, kmint_dtype dtype, size_t index) {
    const size_t bytes = (size_t)km_dtype_bytes(dtype);
    uint32_t bits = 0;
    memcpy(&bits, (const char *)array + index * bytes, bytes);
    return km_decode(dtype, bits);
}
