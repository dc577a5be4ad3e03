/* The convolution and the copy on the emulator. A convolution has the bits of the product of its patches. */
#include "emulator.h"

#include "base/util.h"
#include "support/numbers.h"

#include <stdlib.h>
#include <string.h>

/* Packed in `order`, which lists the dimensions from the slowest to the fastest. */
static kmint_tensor4 allocate(kmint_dtype dtype, const int64_t shape[4], const int order[4]) {
    kmint_tensor4 tensor = {.dtype = dtype, .rank = 4};
    int64_t count = 1;
    for (int i = 3; i >= 0; count *= shape[order[i--]]) {
        tensor.shape[order[i]] = shape[order[i]];
        tensor.strides[order[i]] = count;
    }
    tensor.data = km_emulated_memory((size_t)(count * km_dtype_bytes(dtype)));
    return tensor;
}

static int64_t count_of(const kmint_tensor4 *x) {
    return x->shape[0] * x->shape[1] * x->shape[2] * x->shape[3];
}

static kmint_tensor4 randomized(kmint_tensor4 x) {
    uint64_t state = (uint64_t)count_of(&x);
    for (int64_t i = 0; i < count_of(&x); i++)
        km_put(x.data, x.dtype, (size_t)i, km_random_normal(&state));
    return x;
}

/* Zero outside the tensor. */
static double at(const kmint_tensor4 *x, const int64_t index[4]) {
    int64_t offset = 0;
    for (int i = 0; i < 4; i++) {
        if (index[i] < 0 || index[i] >= x->shape[i])
            return 0;
        offset += index[i] * x->strides[i];
    }
    return km_get(x->data, x->dtype, (size_t)offset);
}

static void unravel(int64_t number, const int64_t *shape, int rank, int64_t *index) {
    for (int i = rank - 1; i >= 0; number /= shape[i--])
        index[i] = number % shape[i];
}

static const int in_order[] = {0, 1, 2, 3}, in_planes[] = {0, 2, 3, 1}, reversed[] = {3, 2, 1, 0};

Test(emulated_copy, any_layout_with_zeros_around_it) {
    static const int64_t shapes[][2][4] = {
        {{2, 70, 1, 75}, {2, 70, 1, 80}},   {{3, 300, 2, 3}, {3, 300, 2, 8}},
        {{1, 1, 1, 5000}, {1, 1, 1, 5000}}, {{2, 2500, 1, 2}, {2, 2500, 1, 2}},
        {{1, 300, 1, 9}, {1, 300, 1, 9}},   {{1, 1, 1, 1}, {2, 3, 4, 5}},
        {{2, 0, 3, 4}, {2, 9, 3, 4}}};
    const int *const orders[] = {in_order, in_planes, reversed};
    for (size_t i = 0; i < 9 * KM_COUNT(shapes); i++) {
        const kmint_dtype dtype = i % 2 ? KMINT_F32 : KMINT_F16;
        const kmint_copy_args args = {.input = randomized(allocate(dtype, shapes[i / 9][0], orders[i % 3])),
                                      .out = allocate(dtype, shapes[i / 9][1], orders[i / 3 % 3])};
        km_emulate(KM_OP_COPY, &args,
                   (km_emulation){.target = i % 2 ? "gfx942" : "sm_80", .reversed = i & 2});
        int wrong = 0;
        for (int64_t number = 0, index[4]; number < count_of(&args.out); number++) {
            unravel(number, args.out.shape, 4, index);
            wrong += at(&args.out, index) != at(&args.input, index);
        }
        cr_expect_eq(wrong, 0, "case %zu: %d wrong", i, wrong);
        free(args.input.data);
        free(args.out.data);
    }
}

typedef struct layer {
    int64_t images, groups, channels, filters;
    kmint_convolution_axis axes[3];
} layer;

static const layer layers[] = {
    {2, 1, 8, 37, {{1, 1, 1, 0, 1}, {9, 3, 1, 1, 1}, {8, 3, 1, 1, 1}}},
    {3, 2, 24, 5, {{4, 2, 1, 1, 2}, {5, 1, 2, 0, 1}, {7, 3, 3, 4, 2}}},
    {5, 1, 16, 8, {{1, 1, 1, 0, 1}, {1, 1, 1, 0, 1}, {6, 6, 1, 0, 1}}},
};

/* [groups, images * outputs, K] */
static kmint_tensor patches_of(const layer *l, const kmint_tensor4 *input, const int64_t outputs[3],
                               int64_t k) {
    const int64_t shape[] = {l->groups,       l->images,       outputs[0],      outputs[1], outputs[2],
                             l->axes[0].taps, l->axes[1].taps, l->axes[2].taps, l->channels};
    const int64_t rows = l->images * outputs[0] * outputs[1] * outputs[2], count = l->groups * rows * k;
    void *data = km_emulated_memory((size_t)(count * km_dtype_bytes(input->dtype)));
    for (int64_t number = 0, index[KM_COUNT(shape)]; number < count; number++) {
        unravel(number, shape, KM_COUNT(shape), index);
        int64_t pixel = 0;
        bool inside = true;
        for (int i = 0; i < 3; i++) {
            const kmint_convolution_axis *axis = &l->axes[i];
            const int64_t place = index[2 + i] * axis->stride + index[5 + i] * axis->dilation - axis->padding;
            inside &= place >= 0 && place < axis->size;
            pixel = pixel * axis->size + place;
        }
        km_put(data, input->dtype, (size_t)number,
               inside ? at(input, (int64_t[]){index[1], pixel, index[0], index[8]}) : 0);
    }
    return kmint_matrices(data, input->dtype, l->groups, rows, k);
}

/* Gets a small convolution the tiles of a large one. */
static void enlarge(km_problem *problem, int filters) {
    if (filters) {
        problem->field[1] = 1 << 16;
        problem->field[2] = filters;
    }
}

static void check_layer(const layer *l, kmint_dtype dtype, km_emulation emulation, const int *out_order) {
    int64_t outputs[3], pixels = 1, k = l->channels;
    for (int i = 0; i < 3; i++) {
        const kmint_convolution_axis *axis = &l->axes[i];
        outputs[i] =
            (axis->size + 2 * axis->padding - (axis->taps - 1) * axis->dilation - 1) / axis->stride + 1;
        pixels *= axis->size;
        k *= axis->taps;
    }
    const int64_t shape[] = {l->images, outputs[0] * outputs[1] * outputs[2], l->groups, l->filters};
    void *weight = randomized(allocate(dtype, (int64_t[]){1, l->groups, l->filters, k}, in_order)).data;
    void *bias = randomized(allocate(dtype, (int64_t[]){1, 1, l->groups, l->filters}, in_order)).data;
    const kmint_convolution_args args = {
        .input =
            randomized(allocate(dtype, (int64_t[]){l->images, pixels, l->groups, l->channels}, in_order)),
        .weight = kmint_matrices(weight, dtype, l->groups, l->filters, k),
        .bias = kmint_matrix(bias, dtype, l->groups, l->filters),
        .out = allocate(dtype, shape, out_order),
        .depth = l->axes[0],
        .height = l->axes[1],
        .width = l->axes[2]};
    km_emulate(KM_OP_CONVOLUTION, &args, emulation);

    const kmint_tensor patches = patches_of(l, &args.input, outputs, k);
    const int64_t rows = patches.shape[1], bytes = km_dtype_bytes(dtype);
    void *product = km_emulated_memory((size_t)(rows * l->filters * bytes));
    int wrong = 0;
    for (int64_t group = 0; group < l->groups; group++) {
        const kmint_gemm_args gemm = {
            .a = kmint_matrix((char *)patches.data + group * rows * k * bytes, dtype, rows, k),
            .b = kmint_transposed(
                kmint_matrix((char *)weight + group * l->filters * k * bytes, dtype, l->filters, k)),
            .out = kmint_matrix(product, dtype, rows, l->filters),
            .bias = kmint_vector((char *)bias + group * l->filters * bytes, dtype, l->filters),
            .open_shape = 1};
        km_emulate(KM_OP_GEMM, &gemm, (km_emulation){.target = emulation.target});
        for (int64_t i = 0; i < rows * l->filters; i++) {
            const int64_t row = i / l->filters,
                          index[] = {row / shape[1], row % shape[1], group, i % l->filters};
            wrong += at(&args.out, index) != km_get(product, dtype, (size_t)i);
        }
    }
    cr_expect_eq(wrong, 0, "%s, layer %td, tiles for %d: %d wrong", emulation.target, l - layers,
                 emulation.how, wrong);
    void *const blocks[] = {args.input.data, args.out.data, weight, bias, patches.data, product};
    for (size_t i = 0; i < KM_COUNT(blocks); i++)
        free(blocks[i]);
}

static void check_layers(const char *target, kmint_dtype dtype) {
    static const int filters[KM_COUNT(layers)] = {96, 512, 192};
    for (size_t i = 0; i < 4 * KM_COUNT(layers); i++)
        check_layer(&layers[i / 4], dtype,
                    (km_emulation){target, i % 3 == 0, enlarge, i & 2 ? filters[i / 4] : 0, NULL},
                    i & 1 ? in_planes : in_order);
}

Test(emulated_convolution, bf16_on_mma_sync) {
    check_layers("sm_80", KMINT_BF16);
}

Test(emulated_convolution, f16_on_mfma) {
    check_layers("gfx942", KMINT_F16);
}

Test(emulated_convolution, f32) {
    check_layers("sm_90a", KMINT_F32);
}
