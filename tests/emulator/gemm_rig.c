#include "gemm_rig.h"

#include "base/dtype.h"
#include "base/util.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct operand {
    kmint_tensor tensor; /* [batch, rows, columns] */
    unsigned char *memory;
    size_t bytes;
} operand;

static operand allocate(kmint_dtype dtype, int batch, int64_t rows, int64_t columns, gemm_layout layout) {
    const int64_t size = km_max(km_dtype_bytes(dtype), 1);
    operand made = {.tensor = {NULL, dtype, 3, {batch, rows, columns}, {0}}};
    int64_t *strides = made.tensor.strides;
    strides[1] = layout == K_MAJOR    ? km_round_up(columns, 16 / size)
                 : layout == MN_MAJOR ? 1
                                      : 3 * columns + 1;
    strides[2] = layout == K_MAJOR ? 1 : layout == MN_MAJOR ? km_round_up(rows, 16 / size) : 3;
    const int64_t span = rows * columns == 0 ? 0 : (rows - 1) * strides[1] + (columns - 1) * strides[2] + 1;
    const int64_t skipped = layout == SCATTERED;
    strides[0] = km_round_up(span, 16) + skipped;
    made.bytes = (size_t)((skipped + (batch - 1) * strides[0] + span) * size);
    made.memory = km_emulated_memory(made.bytes);
    made.tensor.data = made.memory + skipped * size;
    return made;
}

static size_t index_of(const operand *x, int batch, int row, int column) {
    const int64_t *strides = x->tensor.strides;
    return (size_t)(batch * strides[0] + row * strides[1] + column * strides[2]);
}

static double get(const operand *x, int batch, int row, int column) {
    return km_get(x->tensor.data, x->tensor.dtype, index_of(x, batch, row, column));
}

static void put(const operand *x, int batch, int row, int column, double value) {
    km_put(x->tensor.data, x->tensor.dtype, index_of(x, batch, row, column), value);
}

static operand random_operand(kmint_dtype dtype, int batch, int64_t rows, int64_t columns, gemm_layout layout,
                              uint64_t seed) {
    const operand made = allocate(dtype, batch, rows, columns, layout);
    for (int i = 0; i < batch; i++) {
        uint64_t state = 100 * seed + (uint64_t)i;
        for (int row = 0; row < rows; row++)
            for (int column = 0; column < columns; column++)
                put(&made, i, row, column, km_random_normal(&state));
    }
    return made;
}

typedef struct product {
    const gemm_case *c;
    operand a, b, out, bias, a_scale, b_scale; /* b is [N, K], and outer scales are columns */
} product;

static void add_specials(const product *p) {
    const gemm_case *c = p->c;
    if (c->m > 1)
        put(&p->a, 0, 1, c->k - 1, NAN);
    put(&p->b, 0, 2, 0, c->b == KMINT_E5M2 || km_dtype_is_float(c->b) ? INFINITY : NAN);
    for (int k = 0; c->m > 4 && (km_dtype_is_fp8(c->a) || c->a == KMINT_F16) && k < c->k; k++) {
        const double value = km_decode(c->a, (uint32_t)k % 256);
        put(&p->a, 0, 3, k, isfinite(value) ? value : 0);
        put(&p->a, 0, 4, k, km_decode(c->a, (uint32_t)k % 4));
    }
}

static product make_product(const gemm_case *c) {
    product p = {.c = c,
                 .a = random_operand(c->a, c->batch, c->m, c->k, c->a_layout, 1),
                 .b = random_operand(c->b, c->batch, c->n, c->k, c->b_layout, 2),
                 .out = allocate(c->out, c->batch, c->m, c->n, c->out_layout)};
    if (c->specials)
        add_specials(&p);
    if (c->bias)
        p.bias = random_operand(c->bias, 1, 1, c->n, c->out_layout, 3);
    if (c->scales) {
        const bool one = c->scales == PER_TENSOR, blocks = c->scales == PER_BLOCK;
        const int64_t depth = blocks ? km_ceil_div(c->k, 128) : 1;
        const int64_t b_rows = blocks ? km_ceil_div(c->n, 128) : c->n;
        p.a_scale = random_operand(KMINT_F32, c->batch, one ? 1 : c->m, depth, c->a_layout, 4);
        p.b_scale = random_operand(KMINT_F32, c->batch, one ? 1 : b_rows, depth, K_MAJOR, 5);
    }
    return p;
}

static double scale_at(const product *p, int batch, int m, int n, int k) {
    switch (p->c->scales) {
    case PER_TENSOR: return get(&p->a_scale, batch, 0, 0) * get(&p->b_scale, batch, 0, 0);
    case PER_ROW: return get(&p->a_scale, batch, m, 0) * get(&p->b_scale, batch, n, 0);
    case PER_BLOCK: return get(&p->a_scale, batch, m, k / 128) * get(&p->b_scale, batch, n / 128, k / 128);
    default: return 1;
    }
}

/* The emulated instructions are no worse than a chain of FP32 additions. FP32 must be exactly that chain. */
static bool is_right(const product *p, const double *a, const double *b, int batch, int m, int n) {
    const gemm_case *c = p->c;
    const double bias = c->bias ? get(&p->bias, 0, 0, n) : 0;
    double sum = bias, magnitude = fabs(bias), scale = 1;
    float chain = 0;
    for (int k = 0; k < c->k; k++) {
        scale = k % 128 ? scale : scale_at(p, batch, m, n, k);
        sum += a[k] * b[k] * scale;
        magnitude += fabs(a[k] * b[k] * scale);
        chain = fmaf((float)a[k], (float)b[k], chain);
    }
    const double found = get(&p->out, batch, m, n);
    if (isnan(sum))
        return isnan(found);
    if (c->a == KMINT_F32 && found != chain + (float)bias)
        return false;
    const double rounding = c->out == KMINT_BF16 ? 0x1p-8 : c->out == KMINT_F16 ? 0x1p-11 : 0;
    return isinf(sum)
               ? found == sum
               : fabs(found - sum) <= (c->k + 3) * 0x1p-24 * magnitude + rounding * fabs(sum) + 0x1p-25;
}

static double *decode(const operand *x, int batch) {
    const int rows = (int)x->tensor.shape[1], columns = (int)x->tensor.shape[2];
    double *values = calloc((size_t)rows * (size_t)columns + 1, sizeof *values), *next = values;
    cr_assert_not_null(values);
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++)
            *next++ = get(x, batch, row, column);
    return values;
}

/* Takes each element out of the output, which must leave nothing but the bytes that it started with. */
static gemm_result collect(const product *p) {
    const gemm_case *c = p->c;
    const size_t size = (size_t)km_dtype_bytes(c->out), k = (size_t)c->k;
    gemm_result result = {calloc((size_t)c->batch * (size_t)c->m * (size_t)c->n, sizeof(uint32_t)), 0};
    uint32_t *next = result.bits;
    for (int batch = 0; batch < c->batch; batch++) {
        double *a = decode(&p->a, batch), *b = decode(&p->b, batch);
        for (int m = 0; m < c->m; m++) {
            for (int n = 0; n < c->n; n++) {
                result.wrong += !is_right(p, a + (size_t)m * k, b + (size_t)n * k, batch, m, n);
                char *element = (char *)p->out.tensor.data + index_of(&p->out, batch, m, n) * size;
                *next++ = km_encode(KMINT_F32, get(&p->out, batch, m, n));
                memset(element, 0xff, size);
            }
        }
        free(a);
        free(b);
    }
    for (size_t i = 0; i < p->out.bytes; i++)
        result.wrong += p->out.memory[i] != 0xff;
    return result;
}

gemm_result gemm_emulate(const gemm_case *c, km_emulation emulation) {
    const product p = make_product(c);
    kmint_gemm_args args = {
        .size = sizeof args,
        .a = p.a.tensor,
        .b = kmint_transposed(p.b.tensor),
        .out = p.out.tensor,
        .a_scale = p.a_scale.tensor,
        .b_scale_layout = c->scales == PER_BLOCK ? KMINT_SCALE_LAYOUT_NK : 0,
        .b_scale = c->scales == PER_BLOCK ? p.b_scale.tensor : kmint_transposed(p.b_scale.tensor),
        .open_shape = c->open_shape,
    };
    if (c->bias) {
        args.bias = kmint_vector(p.bias.tensor.data, c->bias, c->n);
        args.bias.strides[0] = p.bias.tensor.strides[2];
    }
    km_emulate(KM_OP_GEMM, &args, emulation);
    const gemm_result result = collect(&p);
    const operand *operands[] = {&p.a, &p.b, &p.out, &p.bias, &p.a_scale, &p.b_scale};
    for (size_t i = 0; i < KM_COUNT(operands); i++)
        free(operands[i]->memory);
    return result;
}
