/* The host conversions that other tests take as their reference. */
#include "support/numbers.h"

#include "base/dtype.h"
#include "support/test.h"

#include <math.h>
#include <string.h>

Test(numbers, every_narrow_value_round_trips) {
    for (kmint_dtype dtype = KMINT_F16; dtype <= KMINT_E5M2FNUZ; dtype++)
        for (uint32_t bits = 0; bits < 1u << 8 * km_dtype_bytes(dtype); bits++) {
            const double value = km_decode(dtype, bits);
            if (isfinite(value) && km_encode(dtype, value) != bits)
                cr_assert_fail("%s %#x is %g", km_dtype_name(dtype), bits, value);
        }
}

Test(numbers, fp32_rounds_as_the_processor_does) {
    uint64_t seed = 1;
    for (int i = 0; i < 10000; i++) {
        const double value = ldexp(km_random_normal(&seed), (int)km_random_between(&seed, -155, 124));
        const float rounded = (float)value;
        uint32_t bits;
        memcpy(&bits, &rounded, sizeof bits);
        if (km_encode(KMINT_F32, value) != bits)
            cr_assert_fail("%a", value);
    }
}

Test(numbers, limits_and_ties) {
    cr_assert_eq(km_decode(KMINT_E4M3, km_encode(KMINT_E4M3, 1e9)), 448);
    cr_assert_eq(km_decode(KMINT_E5M2, km_encode(KMINT_E5M2, -1e9)), -57344);
    cr_assert_eq(km_decode(KMINT_E4M3FNUZ, km_encode(KMINT_E4M3FNUZ, 1e9)), 240);
    cr_assert(isnan(km_decode(KMINT_E4M3FNUZ, 0x80)));
    cr_assert_eq(km_encode(KMINT_F16, 65520), 0x7c00);
    cr_assert_eq(km_encode(KMINT_BF16, 1 + 0x1p-8), 0x3f80);
    cr_assert_eq(km_encode(KMINT_BF16, 1 + 0x3p-8), 0x3f82);
}
