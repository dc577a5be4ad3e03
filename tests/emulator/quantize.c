/* The FP8 quantiser on the emulator: every code and scale equals the host's. */
#include "emulator.h"

#include "base/util.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>

enum { ROWS = 5, ZERO_ROW = 1, NAN_ROW = 2 };

static bool same(double x, double y) {
    return x == y || (isnan(x) && isnan(y));
}

static int count_wrong(const kmint_quantize_args *args, size_t first, size_t end, float found_scale) {
    const kmint_dtype in = args->input.dtype, out = args->out.dtype;
    float peak = 0;
    for (size_t i = first; i < end; i++) {
        const float size = fabsf((float)km_get(args->input.data, in, i));
        peak = isnan(size) || size > peak ? size : peak;
    }
    const float largest = (float)km_decode(out, km_encode(out, 1e9));
    float scale = isnan(peak) ? peak : fmaxf(peak / largest, 0x1p-126F);
    if (args->ue8m0)
        scale = (float)exp2(ceil(log2((double)scale)));
    int wrong = !same(found_scale, scale);
    for (size_t i = first; i < end; i++) {
        const float quotient = (float)km_get(args->input.data, in, i) / scale;
        wrong += !same(km_get(args->out.data, out, i), km_decode(out, km_encode(out, quotient)));
    }
    return wrong;
}

static void check(const char *target, kmint_dtype in, kmint_dtype out, size_t columns, size_t segment) {
    const size_t segments = (columns + segment - 1) / segment;
    void *input = km_emulated_memory(ROWS * columns * (in == KMINT_F32 ? 4 : 2));
    uint64_t state = columns;
    for (size_t i = 0; i < ROWS * columns; i++)
        km_put(input, in, i, i / columns == ZERO_ROW ? 0 : km_random_normal(&state));
    km_put(input, in, NAN_ROW * columns + 3, NAN);

    for (int order = 0; order < 2; order++) {
        float *scales = km_emulated_memory(ROWS * segments * sizeof *scales);
        const kmint_quantize_args args = {
            .size = sizeof args,
            .input = kmint_matrix(input, in, ROWS, (int64_t)columns),
            .out = kmint_matrix(km_emulated_memory(ROWS * columns), out, ROWS, (int64_t)columns),
            .scales = kmint_matrix(scales, KMINT_F32, ROWS, (int64_t)segments),
            .ue8m0 = order};
        km_emulate(KM_OP_QUANTIZE_FP8, &args, (km_emulation){.target = target, .reversed = order});
        int wrong = 0;
        for (size_t i = 0; i < ROWS * segments; i++) {
            const size_t row = i / segments * columns, first = i % segments * segment;
            wrong += count_wrong(&args, row + first,
                                 row + (first + segment < columns ? first + segment : columns), scales[i]);
        }
        cr_expect_eq(wrong, 0, "%s, %zu columns: %d wrong", target, columns, wrong);
        free(args.out.data);
        free(scales);
    }
    free(input);
}

Test(emulated_quantizer, warp_32) {
    check("sm_80", KMINT_BF16, KMINT_E4M3, 7168, 7168);
    check("sm_80", KMINT_F16, KMINT_E5M2, 301, 128);
    check("sm_80", KMINT_F32, KMINT_E4M3, 1024, 128);
    check("sm_80", KMINT_F32, KMINT_E4M3, 1001, 1001);
}

Test(emulated_quantizer, warp_64) {
    check("gfx942", KMINT_F16, KMINT_E5M2FNUZ, 5003, 5003);
    check("gfx942", KMINT_BF16, KMINT_E4M3FNUZ, 328, 128);
}

Test(emulated_quantizer, a_static_scale_saturates) {
    enum { COLUMNS = 264 };
    const float scale = 0.0037F;
    uint16_t *input = km_emulated_memory(sizeof(uint16_t[COLUMNS]));
    uint8_t *out = km_emulated_memory(COLUMNS);
    uint64_t state = 1;
    for (size_t i = 0; i < COLUMNS; i++)
        km_put(input, KMINT_BF16, i, i == 0 ? -INFINITY : km_random_normal(&state));
    const kmint_quantize_args args = {.size = sizeof args,
                                      .input = kmint_matrix(input, KMINT_BF16, 1, COLUMNS),
                                      .out = kmint_matrix(out, KMINT_E4M3, 1, COLUMNS),
                                      .static_scale = kmint_vector(&scale, KMINT_F32, 1)};
    km_emulate(KM_OP_QUANTIZE_FP8, &args, (km_emulation){.target = "sm_80"});
    cr_expect_eq(km_get(out, KMINT_E4M3, 0), -448);
    for (size_t i = 0; i < COLUMNS; i++)
        cr_expect_eq(out[i], km_encode(KMINT_E4M3, (float)km_get(input, KMINT_BF16, i) / scale), "column %zu",
                     i);
    free(input);
    free(out);
}
