#include "parts.h"

#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/gemm.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static void *allocations[4096];
static size_t allocation_count;

static size_t bytes_of(kmint_tensor matrix) {
    return (size_t)(matrix.shape[0] * matrix.shape[1] * km_dtype_bytes(matrix.dtype));
}

kmint_tensor new_matrix(kmint_dtype dtype, int64_t rows, int64_t columns) {
    kmint_tensor matrix = kmint_matrix(NULL, dtype, rows, columns);
    cr_assert_lt(allocation_count, KM_COUNT(allocations));
    matrix.data = allocations[allocation_count++] = km_emulated_memory(bytes_of(matrix));
    return matrix;
}

void free_tensors(void) {
    while (allocation_count > 0)
        free(allocations[--allocation_count]);
}

static kmint_tensor random_times(double deviation, kmint_dtype dtype, int64_t rows, int64_t columns) {
    static uint64_t seed = 1;
    const kmint_tensor matrix = new_matrix(dtype, rows, columns);
    for (size_t i = 0; i < (size_t)(rows * columns); i++)
        km_put(matrix.data, dtype, i, deviation * km_random_normal(&seed));
    return matrix;
}

kmint_tensor random_matrix(kmint_dtype dtype, int64_t rows, int64_t columns) {
    return random_times(1, dtype, rows, columns);
}

/* Sums stay near 1, where the activations bend. */
weights random_weights(const setting *s, int64_t experts, int64_t n, int64_t k) {
    const double small = 1 / sqrt((double)km_max(k, 1));
    const bool blocks = s->scaling == PER_BLOCK;
    weights w = {.values = cut_into(experts, random_times(s->scaling ? 1 : small, s->weight, experts * n, k)),
                 .bias = random_matrix(s->dtype, experts, n)};
    if (s->scaling)
        w.scales = cut_into(experts, random_times(small, KMINT_F32,
                                                  experts * (blocks ? km_ceil_div(n, KM_FP8_BLOCK) : n),
                                                  blocks ? km_ceil_div(k, KM_FP8_BLOCK) : 1));
    return w;
}

kmint_tensor rows_of(kmint_tensor matrix, int64_t first, int64_t count) {
    if (matrix.dtype) {
        matrix.data = (char *)matrix.data + first * matrix.strides[0] * km_dtype_bytes(matrix.dtype);
        matrix.shape[0] = count;
    }
    return matrix;
}

kmint_tensor cut_into(int64_t batch, kmint_tensor matrix) {
    return matrix.dtype
               ? kmint_matrices(matrix.data, matrix.dtype, batch, matrix.shape[0] / batch, matrix.shape[1])
               : matrix;
}

/* The tensor at one index of the first dimension. */
static kmint_tensor at_index(kmint_tensor tensor, int64_t index) {
    if (!tensor.dtype)
        return tensor;
    return (kmint_tensor){rows_of(tensor, index, 1).data,
                          tensor.dtype,
                          tensor.rank - 1,
                          {tensor.shape[1], tensor.shape[2]},
                          {tensor.strides[1], tensor.strides[2]}};
}

activations prepare(const setting *s, kmint_tensor x) {
    if (!s->scaling)
        return (activations){.values = x};
    const int64_t blocks = s->scaling == PER_BLOCK ? km_ceil_div(x.shape[1], KM_FP8_BLOCK) : 1;
    const kmint_quantize_args args = {.size = sizeof args,
                                      .input = x,
                                      .out = new_matrix(s->weight, x.shape[0], x.shape[1]),
                                      .scales = new_matrix(KMINT_F32, x.shape[0], blocks)};
    km_emulate(KM_OP_QUANTIZE_FP8, &args, (km_emulation){.target = s->target});
    return (activations){args.out, args.scales};
}

static double get(kmint_tensor matrix, int64_t row, int64_t column) {
    return km_get(matrix.data, matrix.dtype, (size_t)(row * matrix.strides[0] + column * matrix.strides[1]));
}

/* Half a unit in the last place, or of the smallest FP16. */
static double rounding_error(kmint_dtype dtype, double value) {
    return fabs(value) * (dtype == KMINT_BF16 ? 0x1p-8 : dtype == KMINT_F16 ? 0x1p-11 : 0x1p-24) + 0x1p-25;
}

static void check_product(const setting *s, const kmint_gemm_args *args) {
    const int64_t depth = args->a.shape[1];
    const bool blocks = s->scaling == PER_BLOCK;
    int wrong = 0;
    for (int64_t m = 0; m < args->out.shape[0]; m++)
        for (int64_t n = 0; n < args->out.shape[1]; n++) {
            double sum = km_get(args->bias.data, args->bias.dtype, (size_t)n), magnitude = fabs(sum),
                   scale = 1;
            for (int64_t k = 0; k < depth; k++) {
                const int64_t block = blocks ? k / KM_FP8_BLOCK : 0;
                if (s->scaling && k % KM_FP8_BLOCK == 0)
                    scale = get(args->a_scale, m, block) *
                            get(args->b_scale, block, blocks ? n / KM_FP8_BLOCK : n);
                const double term = get(args->a, m, k) * get(args->b, k, n) * scale;
                sum += term;
                magnitude += fabs(term);
            }
            wrong += !(fabs(get(args->out, m, n) - sum) <=
                       (double)(depth + 3) * 0x1p-24 * magnitude + rounding_error(s->dtype, sum));
        }
    cr_assert_eq(wrong, 0, "on %s, the dense product differs from FP64", s->target);
}

static double exact_gate(kmint_activation activation, double gate, double up) {
    if (activation == KMINT_ACTIVATION_GELU)
        return gate * erfc(-gate / M_SQRT2) / 2 * up;
    if (activation == KMINT_ACTIVATION_GELU_TANH)
        return gate / (1 + exp(-sqrt(8 / M_PI) * (gate + 0.044715 * pow(gate, 3)))) * up;
    const bool gpt_oss = activation == KMINT_ACTIVATION_GPT_OSS;
    const double limit = gpt_oss ? 7 : activation == KMINT_ACTIVATION_CLAMPED_SILU ? 10 : INFINITY;
    gate = fmin(gate, limit);
    return gate / (1 + exp(gpt_oss ? -1.702 * gate : -gate)) * (fmax(fmin(up, limit), -limit) + gpt_oss);
}

static void check_gate(const setting *s, const kmint_act_and_mul_args *args) {
    const int64_t columns = args->out.shape[1];
    int wrong = 0;
    for (int64_t m = 0; m < args->out.shape[0]; m++)
        for (int64_t n = 0; n < columns; n++) {
            const bool alternate = s->activation == KMINT_ACTIVATION_GPT_OSS;
            const double wanted = exact_gate(s->activation, get(args->input, m, alternate ? 2 * n : n),
                                             get(args->input, m, alternate ? 2 * n + 1 : columns + n));
            wrong += !(fabs(get(args->out, m, n) - wanted) <=
                       1e-5 * fabs(wanted) + rounding_error(s->dtype, wanted));
        }
    cr_assert_eq(wrong, 0, "on %s, act_and_mul differs from FP64", s->target);
}

/* One kernel then serves every size, which saves compiles. */
static void take_unaligned_kernel(km_problem *problem, int unused) {
    (void)unused;
    problem->field[KM_GEMM_UNALIGNED] = true;
}

void multiply_by_parts(const setting *s, activations a, const weights *w, int64_t expert, kmint_tensor out) {
    const int64_t n = w->values.shape[1];
    const bool gated = out.shape[1] < n;
    const kmint_gemm_args product = {.size = sizeof product,
                                     .a = a.values,
                                     .b = kmint_transposed(at_index(w->values, expert)),
                                     .out = gated ? new_matrix(s->dtype, out.shape[0], n) : out,
                                     .bias = at_index(w->bias, expert),
                                     .a_scale = a.scales,
                                     .b_scale = kmint_transposed(at_index(w->scales, expert)),
                                     .b_scale_layout = KMINT_SCALE_LAYOUT_KN};
    km_emulate(KM_OP_GEMM, &product, (km_emulation){s->target, .rebucket = take_unaligned_kernel});
    check_product(s, &product);
    if (!gated)
        return;
    const kmint_act_and_mul_args gate = {
        .size = sizeof gate, .input = product.out, .out = out, .activation = s->activation};
    km_emulate(KM_OP_ACT_AND_MUL, &gate, (km_emulation){.target = s->target});
    check_gate(s, &gate);
}

void expect_same_bytes(kmint_tensor found, kmint_tensor wanted, const char *what, km_emulation emulation) {
    const unsigned char *x = found.data, *y = wanted.data;
    size_t same = 0;
    while (same < bytes_of(wanted) && x[same] == y[same])
        same++;
    const size_t element = same / (size_t)km_max(km_dtype_bytes(wanted.dtype), 1),
                 columns = (size_t)wanted.shape[1];
    cr_expect_eq(same, bytes_of(wanted), "%s on %s in order %d differs from its parts at [%zu, %zu]", what,
                 emulation.target, emulation.reversed, element / columns, element % columns);
}
