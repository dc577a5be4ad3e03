/* RMSNorm and the gate on the emulator: near FP64, and with the same bits in any layout and fused with FP8.
 */
#include "emulator.h"

#include "base/util.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS = 3 };

static const float epsilon = 1e-5F;

static size_t bytes_of(kmint_tensor matrix) {
    return (size_t)(matrix.shape[0] * matrix.shape[1] * km_dtype_bytes(matrix.dtype));
}

static kmint_tensor poisoned(kmint_dtype dtype, int64_t rows, int64_t columns) {
    kmint_tensor matrix = kmint_matrix(NULL, dtype, rows, columns);
    matrix.data = km_emulated_memory(bytes_of(matrix));
    return matrix;
}

static kmint_tensor random_matrix(kmint_dtype dtype, int64_t rows, int64_t columns, uint64_t seed) {
    const kmint_tensor matrix = poisoned(dtype, rows, columns);
    for (size_t i = 0; i < (size_t)(rows * columns); i++)
        km_put(matrix.data, dtype, i, 3 * km_random_normal(&seed));
    return matrix;
}

static double at(kmint_tensor matrix, int64_t row, int64_t column) {
    return km_get(matrix.data, matrix.dtype, (size_t)(row * matrix.strides[0] + column * matrix.strides[1]));
}

/* The same values, where a kernel must load them one by one. */
static kmint_tensor column_major(kmint_tensor matrix) {
    const kmint_tensor copy = poisoned(matrix.dtype, matrix.shape[1], matrix.shape[0]);
    for (int64_t i = 0; i < matrix.shape[0] * matrix.shape[1]; i++)
        km_put(copy.data, copy.dtype, (size_t)i, at(matrix, i % matrix.shape[0], i / matrix.shape[0]));
    return kmint_transposed(copy);
}

static void free_all(const kmint_tensor *tensors, size_t count) {
    for (size_t i = 0; i < count; i++)
        free(tensors[i].data);
}

static bool same_bits(kmint_tensor x, kmint_tensor y) {
    return memcmp(x.data, y.data, bytes_of(x)) == 0;
}

/* Within the type's rounding, and FP32's error. */
static bool is_near(kmint_dtype dtype, double found, double exact) {
    const double rounding = dtype == KMINT_BF16 ? 0x1p-8 : dtype == KMINT_F16 ? 0x1p-11 : 0;
    return fabs(found - exact) <= (rounding + 0x1p-18) * fabs(exact) + 0x1p-24;
}

static int count_wrong_norms(const kmint_rms_norm_args *args, kmint_tensor weight, int64_t row) {
    const kmint_dtype dtype = args->input.dtype;
    const int64_t columns = args->input.shape[1];
    double squares = 0;
    int wrong = 0;
    for (int64_t i = 0; i < columns; i++) {
        const float sum = (float)at(args->input, row, i) + (float)at(args->residual, row, i);
        wrong += at(args->residual_out, row, i) != km_decode(dtype, km_encode(dtype, sum));
        squares += pow(at(args->residual_out, row, i), 2);
    }
    for (int64_t i = 0; i < columns; i++) {
        const double unit = at(args->residual_out, row, i) / sqrt(squares / (double)columns + epsilon);
        wrong += !is_near(dtype, at(args->out, row, i), unit * (at(weight, 0, i) + args->weight_offset));
    }
    return wrong;
}

static void check_norm(const char *target, kmint_dtype dtype, kmint_dtype weight_dtype, int64_t columns) {
    const kmint_tensor weight = random_matrix(weight_dtype, 1, columns, 1);
    const kmint_rms_norm_args args = {.size = sizeof args,
                                      .input = random_matrix(dtype, ROWS, columns, 2),
                                      .residual = random_matrix(dtype, ROWS, columns, 3),
                                      .weight = kmint_vector(weight.data, weight_dtype, columns),
                                      .out = poisoned(dtype, ROWS, columns),
                                      .residual_out = poisoned(dtype, ROWS, columns),
                                      .epsilon = epsilon,
                                      .weight_offset = 1};
    km_emulate(KM_OP_RMS_NORM, &args, (km_emulation){.target = target});
    for (int64_t row = 0; row < ROWS; row++)
        cr_expect_eq(count_wrong_norms(&args, weight, row), 0, "%s, %ld columns", target, columns);

    kmint_rms_norm_args in_place = args;
    in_place.input = column_major(args.input);
    in_place.out = args.input;
    in_place.residual_out = args.residual;
    km_emulate(KM_OP_RMS_NORM, &in_place, (km_emulation){.target = target, .reversed = true});
    cr_expect(same_bits(args.input, args.out) && same_bits(args.residual, args.residual_out),
              "%s, %ld columns", target, columns);
    free_all((kmint_tensor[]){weight, args.input, args.residual, args.out, args.residual_out, in_place.input},
             6);
}

Test(emulated_layers, norm) {
    const int64_t widths[] = {1, 128, 301, 2880, 16392};
    for (size_t i = 0; i < KM_COUNT(widths); i++) {
        check_norm("sm_80", KMINT_BF16, KMINT_BF16, widths[i]);
        check_norm("gfx942", KMINT_F32, KMINT_F16, widths[i]);
    }
}

/* Two tokens of ROWS heads, of which the last is a key's. */
static void check_queries_and_keys(const char *target, int64_t columns) {
    const kmint_tensor weights = random_matrix(KMINT_BF16, 2, columns, 1);
    const kmint_tensor input = random_matrix(KMINT_BF16, 2 * (int64_t)ROWS, columns, 2);
    const kmint_tensor together = poisoned(KMINT_BF16, input.shape[0], columns);
    const kmint_tensor apart = poisoned(KMINT_BF16, input.shape[0], columns);
    kmint_rms_norm_args args = {
        .size = sizeof args,
        .input = {input.data, KMINT_BF16, 3, {2, ROWS, columns}, {ROWS * columns, columns, 1}},
        .weight = kmint_vector(weights.data, KMINT_BF16, columns),
        .epsilon = epsilon,
        .key_weight = kmint_vector((uint16_t *)weights.data + columns, KMINT_BF16, columns),
        .key_heads = 1};
    args.out = args.input;
    args.out.data = together.data;
    km_emulate(KM_OP_RMS_NORM, &args, (km_emulation){.target = target});
    for (int64_t row = 0; row < input.shape[0]; row++) {
        const kmint_rms_norm_args one = {
            .size = sizeof one,
            .input = kmint_matrix((uint16_t *)input.data + row * columns, KMINT_BF16, 1, columns),
            .weight = row % ROWS == ROWS - 1 ? args.key_weight : args.weight,
            .out = kmint_matrix((uint16_t *)apart.data + row * columns, KMINT_BF16, 1, columns),
            .epsilon = epsilon};
        km_emulate(KM_OP_RMS_NORM, &one, (km_emulation){.target = target});
    }
    cr_expect(same_bits(together, apart), "%s, %ld columns", target, columns);
    free_all((kmint_tensor[]){weights, input, together, apart}, 4);
}

Test(emulated_layers, queries_and_keys_in_one_launch) {
    check_queries_and_keys("sm_80", 128);
    check_queries_and_keys("gfx942", 301);
}

/* `codes` and `scales` must be what the quantiser makes of `out`. Frees all three. */
static void expect_quantized(const char *target, kmint_tensor out, kmint_tensor codes, kmint_tensor scales,
                             bool ue8m0) {
    const kmint_quantize_args args = {.size = sizeof args,
                                      .input = out,
                                      .out = poisoned(codes.dtype, ROWS, codes.shape[1]),
                                      .scales = poisoned(KMINT_F32, ROWS, scales.shape[1]),
                                      .ue8m0 = ue8m0};
    km_emulate(KM_OP_QUANTIZE_FP8, &args, (km_emulation){.target = target});
    cr_expect(same_bits(args.out, codes) && same_bits(args.scales, scales), "%s, %ld columns", target,
              out.shape[1]);
    free_all((kmint_tensor[]){out, codes, scales, args.out, args.scales}, 5);
}

/* In place, where a row that is read again in each pass must not see its own results. */
static void check_norm_to_fp8(const char *target, int64_t columns, int64_t groups) {
    kmint_rms_norm_args args = {.size = sizeof args,
                                .input = random_matrix(KMINT_BF16, ROWS, columns, 4),
                                .residual = random_matrix(KMINT_BF16, ROWS, columns, 5),
                                .codes = poisoned(KMINT_E4M3, ROWS, columns),
                                .scales = poisoned(KMINT_F32, ROWS, groups),
                                .epsilon = epsilon};
    args.out = args.input;
    args.residual_out = args.residual;
    km_emulate(KM_OP_RMS_NORM, &args, (km_emulation){.target = target, .reversed = columns % 2});
    expect_quantized(target, args.out, args.codes, args.scales, false);
    free(args.residual.data);
}

Test(emulated_layers, norm_to_fp8) {
    const int64_t widths[] = {136, 1027, 2880};
    for (size_t i = 0; i < KM_COUNT(widths); i++) {
        check_norm_to_fp8("sm_80", widths[i], 1);
        check_norm_to_fp8("gfx942", widths[i], km_ceil_div(widths[i], 128));
    }
}

static double exact_gate(kmint_activation activation, double gate, double up, double limit) {
    if (activation >= KMINT_ACTIVATION_CLAMPED_SILU) {
        gate = fmin(gate, limit);
        up = fmax(fmin(up, limit), -limit);
    }
    switch (activation) {
    case KMINT_ACTIVATION_GELU: return gate * erfc(-gate / sqrt(2)) / 2 * up;
    case KMINT_ACTIVATION_GELU_TANH:
        return gate * (1 + tanh(sqrt(2 / M_PI) * (gate + 0.044715 * pow(gate, 3)))) / 2 * up;
    case KMINT_ACTIVATION_GPT_OSS: return gate / (1 + exp(-1.702 * gate)) * (up + 1);
    default: return gate / (1 + exp(-gate)) * up;
    }
}

static void check_gate(const char *target, kmint_dtype dtype, kmint_activation activation, int64_t columns,
                       int64_t groups) {
    const kmint_act_and_mul_args args = {.size = sizeof args,
                                         .input = random_matrix(dtype, ROWS, 2 * columns, 6),
                                         .out = poisoned(dtype, ROWS, columns),
                                         .codes = poisoned(KMINT_E4M3, ROWS, columns),
                                         .scales = poisoned(KMINT_F32, ROWS, groups),
                                         .activation = activation,
                                         .ue8m0 = true};
    km_emulate(KM_OP_ACT_AND_MUL, &args, (km_emulation){.target = target});
    int wrong = 0;
    for (int64_t i = 0; i < ROWS * columns; i++) {
        const double gate = at(args.input, i / columns, i % columns);
        const double up = at(args.input, i / columns, columns + i % columns);
        wrong += !is_near(dtype, at(args.out, i / columns, i % columns), exact_gate(activation, gate, up, 0));
    }
    cr_expect_eq(wrong, 0, "%s, %ld columns", target, columns);
    expect_quantized(target, args.out, args.codes, args.scales, true);
    free(args.input.data);
}

Test(emulated_layers, gate) {
    const int64_t widths[] = {301, 1160};
    for (size_t i = 0; i < KM_COUNT(widths); i++) {
        check_gate("sm_80", KMINT_BF16, KMINT_ACTIVATION_SILU, widths[i], 1);
        check_gate("gfx942", KMINT_F16, KMINT_ACTIVATION_GELU_TANH, widths[i], km_ceil_div(widths[i], 128));
    }
}

/* Against differences towards zero, since a value that equals the limit is not clamped. */
static int count_wrong_gradients(const kmint_act_and_mul_backward_args *args, int64_t row, int64_t column) {
    const bool alternating = args->activation == KMINT_ACTIVATION_GPT_OSS;
    const int64_t places[] = {alternating ? 2 * column : column,
                              alternating ? 2 * column + 1 : args->gradient.shape[1] + column};
    int wrong = 0;
    for (int branch = 0; branch < 2; branch++) {
        double x[] = {at(args->input, row, places[0]), at(args->input, row, places[1])};
        const double step = copysign(1e-7, x[branch]), gradient = at(args->gradient, row, column);
        const double outer = exact_gate(args->activation, x[0], x[1], args->limit);
        x[branch] -= step;
        const double exact =
            (outer - exact_gate(args->activation, x[0], x[1], args->limit)) / step * gradient;
        const double found = at(args->out, row, places[branch]);
        /* A slope is a sum of two terms, which cancel near the activation's minimum. */
        const bool is_near_zero = fabs(found - exact) < 1e-5 * fabs(gradient) * (1 + fabs(x[1]));
        wrong += !is_near(args->out.dtype, found, exact) && !is_near_zero;
    }
    return wrong;
}

static void check_gate_backward(const char *target, kmint_dtype dtype, kmint_activation activation,
                                int64_t columns) {
    const kmint_act_and_mul_backward_args args = {.size = sizeof args,
                                                  .input = random_matrix(dtype, ROWS, 2 * columns, 7),
                                                  .gradient = random_matrix(dtype, ROWS, columns, 8),
                                                  .out = poisoned(dtype, ROWS, 2 * columns),
                                                  .activation = activation,
                                                  .limit =
                                                      activation >= KMINT_ACTIVATION_CLAMPED_SILU ? 2.5F : 0};
    km_emulate(KM_OP_ACT_AND_MUL_BACKWARD, &args, (km_emulation){.target = target});
    int wrong = 0;
    for (int64_t i = 0; i < ROWS * columns; i++)
        wrong += count_wrong_gradients(&args, i / columns, i % columns);
    cr_expect_eq(wrong, 0, "%s, activation %d, %ld columns: %d wrong", target, activation, columns, wrong);
    free_all((kmint_tensor[]){args.input, args.gradient, args.out}, 3);
}

Test(emulated_layers, gate_backward) {
    for (kmint_activation kind = KMINT_ACTIVATION_SILU; kind <= KMINT_ACTIVATION_GPT_OSS; kind++)
        for (int64_t columns = 301; columns <= 304; columns += 3)
            check_gate_backward(kind % 2 ? "sm_80" : "gfx942", kind % 2 ? KMINT_BF16 : KMINT_F32, kind,
                                columns);
}
