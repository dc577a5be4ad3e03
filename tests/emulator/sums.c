/* row_sum, cumsum and layer_norm on the emulator: each sum has the bits of the host's binary tree, in every
 * layout and so for every team of threads. */
#include "emulator.h"

#include "base/util.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>

typedef struct shape {
    int64_t batch, rows, columns;
    bool transposed; /* rows are adjacent in memory */
} shape;

/* Several rows a thread; one; a team within a warp; a block; several steps; rows at every misalignment; then
 * spaced teams of 1, 16 and 128. */
static const shape shapes[] = {{2, 2300, 5, false}, {2, 300, 13, false},  {1, 70, 100, false},
                               {2, 1, 4096, false}, {1, 2, 24601, false}, {1, 9, 1201, false},
                               {3, 200, 8, true},   {2, 20, 1400, true},  {1, 3, 4500, true}};

static kmint_tensor allocate(shape s, kmint_dtype dtype, int64_t columns) {
    void *data = km_emulated_memory((size_t)(s.batch * s.rows * columns * km_dtype_bytes(dtype)));
    return s.transposed ? kmint_transposed(kmint_matrices(data, dtype, s.batch, columns, s.rows))
                        : kmint_matrices(data, dtype, s.batch, s.rows, columns);
}

static kmint_tensor random_tensor(shape s, kmint_dtype dtype) {
    const kmint_tensor tensor = allocate(s, dtype, s.columns);
    uint64_t state = (uint64_t)(s.batch * s.rows * s.columns);
    for (int64_t i = 0; i < s.batch * s.rows * s.columns; i++)
        km_put(tensor.data, dtype, (size_t)i, 3 + km_random_normal(&state));
    return tensor;
}

/* `row` counts through the batch. */
static float at(const kmint_tensor *x, int64_t row, int64_t column) {
    const int64_t index =
        row / x->shape[1] * x->strides[0] + row % x->shape[1] * x->strides[1] + column * x->strides[2];
    return (float)km_get(x->data, x->dtype, (size_t)index);
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree
static float tree_sum(const kmint_tensor *x, int64_t row, int64_t first, int64_t count, bool squares) {
    if (count == 1)
        return at(x, row, first) * (squares ? at(x, row, first) : 1);
    const int64_t half = km_ceil_pow2(count) / 2;
    return tree_sum(x, row, first, half, squares) + tree_sum(x, row, first + half, count - half, squares);
}

static float rounded(kmint_dtype dtype, float value) {
    return dtype == KMINT_F32 ? value : (float)km_decode(dtype, km_encode(dtype, value));
}

static void check_sums(km_op_id op, const char *target, kmint_dtype in, kmint_dtype out) {
    for (size_t i = 0; i < 2 * KM_COUNT(shapes); i++) {
        const shape s = shapes[i / 2];
        const bool running = op == KM_OP_CUMSUM, second = i % 2;
        const kmint_sum_args args = {sizeof args, random_tensor(s, in),
                                     allocate(s, out, running ? s.columns : 1),
                                     .squares = second && !running};
        km_emulate(op, &args, (km_emulation){.target = target, .reversed = second});
        int wrong = 0;
        for (int64_t row = 0; row < s.batch * s.rows; row++)
            for (int64_t last = s.columns - 1; last >= (running ? 0 : s.columns - 1); last -= 1 + last / 16)
                wrong += at(&args.out, row, running ? last : 0) !=
                         rounded(out, tree_sum(&args.input, row, 0, last + 1, args.squares));
        cr_expect_eq(wrong, 0, "%s, shape %zu: %d wrong", target, i / 2, wrong);
        free(args.input.data);
        free(args.out.data);
    }
}

Test(emulated_sums, row_sum) {
    check_sums(KM_OP_ROW_SUM, "sm_80", KMINT_BF16, KMINT_F32);
    check_sums(KM_OP_ROW_SUM, "gfx942", KMINT_F32, KMINT_F32);
    check_sums(KM_OP_ROW_SUM, "sm_80", KMINT_F32, KMINT_BF16);
}

Test(emulated_sums, cumsum) {
    check_sums(KM_OP_CUMSUM, "sm_80", KMINT_F32, KMINT_F32);
    check_sums(KM_OP_CUMSUM, "gfx942", KMINT_BF16, KMINT_BF16);
}

/* Slices change no bit of a row's sum or of its running sums. */
Test(emulated_sums, slices) {
    static const struct {
        shape shape;
        int32_t slice_columns;
    } cases[] = {{{1, 3, 1500, false}, 16},
                 {{1, 1, 50001, false}, 16384},
                 {{2, 5, 3000, true}, 256},
                 {{1, 2, 100, false}, 1024}};
    for (size_t i = 0; i < KM_COUNT(cases); i++) {
        const shape s = cases[i].shape;
        const int32_t width = cases[i].slice_columns;
        const km_emulation emulation = {.target = "sm_80", .reversed = i % 2};
        const kmint_tensor x = random_tensor(s, KMINT_F32), running = allocate(s, KMINT_F32, s.columns);
        const kmint_tensor sums = allocate(s, KMINT_F32, km_ceil_div(s.columns, width)),
                           total = allocate(s, KMINT_F32, 1);
        km_emulate(KM_OP_ROW_SUM, &(kmint_sum_args){.input = x, .out = sums, .slice_columns = width},
                   emulation);
        km_emulate(KM_OP_ROW_SUM, &(kmint_sum_args){.input = sums, .out = total}, emulation);
        km_emulate(KM_OP_CUMSUM,
                   &(kmint_sum_args){.input = x, .out = running, .slice_columns = width, .slice_sums = sums},
                   emulation);
        int wrong = 0;
        for (int64_t row = 0; row < s.batch * s.rows; row++) {
            wrong += at(&total, row, 0) != tree_sum(&x, row, 0, s.columns, false);
            for (int64_t last = s.columns - 1; last >= 0; last -= 1 + last / 64)
                wrong += at(&running, row, last) != tree_sum(&x, row, 0, last + 1, false);
        }
        cr_expect_eq(wrong, 0, "case %zu: %d wrong", i, wrong);
        void *const blocks[] = {x.data, running.data, sums.data, total.data};
        for (size_t block = 0; block < KM_COUNT(blocks); block++)
            free(blocks[block]);
    }
}

Test(emulated_sums, options) {
    for (int squares = 0; squares < 2; squares++) {
        const shape s = {2, 7, 1001, squares}, per_row = {2, 7, 1, false};
        kmint_sum_args args = {.input = random_tensor(s, KMINT_BF16),
                               .out = allocate(s, KMINT_F32, 1),
                               .squares = squares,
                               .origin = random_tensor(per_row, KMINT_BF16),
                               .center = random_tensor(per_row, KMINT_F32),
                               .factor = random_tensor((shape){2, 7, 1001, !squares}, KMINT_BF16),
                               .magnitudes = !squares,
                               .divisor = 3,
                               .root = squares};
        km_emulate(KM_OP_ROW_SUM, &args, (km_emulation){.target = "sm_80"});
        const kmint_tensor terms = allocate((shape){1, 1, 0, false}, KMINT_F32, s.columns);
        for (int64_t row = 0; row < s.batch * s.rows; row++) {
            for (int64_t i = 0; i < s.columns; i++) {
                const float deviation =
                    at(&args.input, row, i) - at(&args.origin, row, 0) - at(&args.center, row, 0);
                ((float *)terms.data)[i] = fabsf(deviation * at(&args.factor, row, i));
            }
            const float quotient = tree_sum(&terms, 0, 0, s.columns, squares) / 3;
            cr_expect_eq(at(&args.out, row, 0), squares ? sqrtf(quotient) : quotient, "row %ld", row);
        }
        void *const blocks[] = {args.input.data,  args.out.data,    args.origin.data,
                                args.center.data, args.factor.data, terms.data};
        for (size_t block = 0; block < KM_COUNT(blocks); block++)
            free(blocks[block]);
    }
}

Test(emulated_sums, about_mean_has_the_bits_of_two_launches) {
    for (size_t i = 0; i < KM_COUNT(shapes); i++) {
        const shape s = shapes[i];
        const km_emulation emulation = {.target = "sm_80", .reversed = i % 2};
        const kmint_tensor x = random_tensor(s, KMINT_BF16), center = allocate(s, KMINT_F32, 1),
                           twice = allocate(s, KMINT_F32, 1), once = allocate(s, KMINT_F32, 1);
        kmint_tensor first = x;
        first.shape[2] = 1;
        const kmint_sum_args launches[] = {
            {.input = x, .out = center, .origin = first, .divisor = (float)s.columns},
            {.input = x, .out = twice, .origin = first, .center = center, .squares = 1},
            {.input = x, .out = once, .origin = first, .about_mean = 1, .squares = 1}};
        for (size_t launch = 0; launch < KM_COUNT(launches); launch++)
            km_emulate(KM_OP_ROW_SUM, &launches[launch], emulation);
        cr_expect_arr_eq(once.data, twice.data, (size_t)(s.batch * s.rows) * sizeof(float), "shape %zu", i);
        void *const blocks[] = {x.data, center.data, twice.data, once.data};
        for (size_t block = 0; block < KM_COUNT(blocks); block++)
            free(blocks[block]);
    }
}

static int count_wrong_in_row(const kmint_layer_norm_args *args, int64_t row, double tolerance) {
    const int64_t columns = args->input.shape[2];
    const float mean = tree_sum(&args->input, row, 0, columns, false) / (float)columns;
    double squares = 0;
    for (int64_t column = 0; column < columns; column++)
        squares += pow((double)at(&args->input, row, column) - mean, 2);
    const double rstd = 1 / sqrt(squares / (double)columns + args->eps);
    int wrong = at(&args->mean, row, 0) != mean || !(fabs(at(&args->rstd, row, 0) / rstd - 1) < 1e-6);
    for (int64_t column = 0; column < columns; column++) {
        double exact = ((double)at(&args->input, row, column) - mean) * rstd;
        if (args->weight.data)
            exact = exact * km_get(args->weight.data, args->weight.dtype, (size_t)column) +
                    km_get(args->bias.data, args->bias.dtype, (size_t)(2 * column));
        wrong += !(fabs(at(&args->out, row, column) - exact) <= tolerance * fabs(exact) + 1e-5);
    }
    return wrong;
}

static void check_layer_norm(const char *target, kmint_dtype dtype, double tolerance) {
    for (size_t i = 0; i < 2 * KM_COUNT(shapes); i++) {
        const shape s = shapes[i / 2];
        kmint_layer_norm_args args = {.size = sizeof args,
                                      .input = random_tensor(s, dtype),
                                      .out = allocate(s, dtype, s.columns),
                                      .mean = allocate(s, KMINT_F32, 1),
                                      .rstd = allocate(s, KMINT_F32, 1),
                                      .eps = 0.01F};
        const kmint_tensor affine = random_tensor((shape){1, 2, s.columns, false}, dtype);
        if (i % 2) {
            args.weight = args.bias = kmint_vector(affine.data, dtype, s.columns);
            args.bias.strides[0] = 2;
        }
        km_emulate(KM_OP_LAYER_NORM, &args, (km_emulation){.target = target, .reversed = i % 2});
        int wrong = 0;
        for (int64_t row = 0; row < s.batch * s.rows; row++)
            wrong += count_wrong_in_row(&args, row, tolerance);
        cr_expect_eq(wrong, 0, "%s, shape %zu: %d wrong", target, i / 2, wrong);
        void *const blocks[] = {args.input.data, args.out.data, args.mean.data, args.rstd.data, affine.data};
        for (size_t block = 0; block < KM_COUNT(blocks); block++)
            free(blocks[block]);
    }
}

Test(emulated_sums, layer_norm) {
    check_layer_norm("sm_80", KMINT_F16, 0x1p-11);
    check_layer_norm("gfx942", KMINT_F32, 1e-6);
}
