/* The FP8 quantiser on a GPU, bit for bit against the host's division and rounding. */
#include "base/dtype.h"
#include "base/util.h"
#include "support/gpu.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef enum layout { PACKED, HEADS, MISALIGNED, TRANSPOSED, LAYOUTS } layout;

typedef struct problem {
    kmint_dtype dtype, out_dtype;
    int64_t batch, rows, columns;
    bool blocks;
} problem;

/* A tensor on the device, and an image on the host of all the memory that it spans. */
typedef struct mirrored {
    kmint_tensor tensor;
    char *memory, *image;
    int64_t offset;
    size_t size;
} mirrored;

static mirrored mirror(kmint_dtype dtype, const problem *shape, int64_t columns, layout form) {
    const int64_t padded = km_round_up(columns, 8) + 64;
    const int64_t strides[LAYOUTS][3] = {[PACKED] = {shape->rows * columns, columns, 1},
                                         [HEADS] = {padded, padded * shape->batch, 1},
                                         [MISALIGNED] = {shape->rows * (columns + 3), columns + 3, 1},
                                         [TRANSPOSED] = {shape->rows * columns, 1, shape->rows}};
    mirrored made = {.tensor = {NULL, dtype, 3, {shape->batch, shape->rows, columns}},
                     .offset = form == MISALIGNED};
    memcpy(made.tensor.strides, strides[form], sizeof strides[form]);
    made.size = (size_t)(shape->batch * shape->rows * padded * km_dtype_bytes(dtype));
    made.memory = km_gpu_alloc(made.size);
    made.image = memset(malloc(made.size), KM_POISON, made.size);
    made.tensor.data = made.memory + made.offset * km_dtype_bytes(dtype);
    return made;
}

static size_t place(const mirrored *in, int64_t line, int64_t column) {
    const kmint_tensor *tensor = &in->tensor;
    return (size_t)(in->offset + line / tensor->shape[1] * tensor->strides[0] +
                    line % tensor->shape[1] * tensor->strides[1] + column * tensor->strides[2]);
}

/* Compares all of the memory, gaps included, with the image, and frees both. NaN scales count as equal. */
static void finish(mirrored *wanted, const problem *shape, layout form) {
    char *found = malloc(wanted->size);
    km_gpu_download(found, wanted->memory, wanted->size);
    const kmint_dtype dtype = wanted->tensor.dtype;
    const size_t bytes = (size_t)km_dtype_bytes(dtype);
    for (size_t i = 0; i * bytes < wanted->size; i++)
        if (memcmp(found + i * bytes, wanted->image + i * bytes, bytes) != 0 &&
            !(isnan(km_get(found, dtype, i)) && isnan(km_get(wanted->image, dtype, i)) &&
              (unsigned char)found[(i + 1) * bytes - 1] != KM_POISON))
            cr_assert_fail("%ld columns of %s in layout %d: %s element %zu is %g, not %g", shape->columns,
                           km_dtype_name(shape->dtype), form, km_dtype_name(dtype), i,
                           km_get(found, dtype, i), km_get(wanted->image, dtype, i));
    km_gpu_free(wanted->memory);
    free(wanted->image);
    free(found);
}

/* Lines of zeros, with a NaN, with an infinity, of small integers (which tie), and then at every scale. */
static double input_value(const problem *shape, int64_t line, int64_t column, uint64_t *seed) {
    const double normal = km_random_normal(seed);
    const int least = shape->dtype == KMINT_F16 ? -24 : -133;
    const int most = shape->dtype == KMINT_F16 ? 13 : 125;
    switch (line) {
    case 0: return copysign(0, normal);
    case 1: return column == shape->columns / 2 ? NAN : normal;
    case 2: return column == shape->columns - 1 ? -INFINITY : normal;
    case 3: return (double)km_random_between(seed, -112, 112);
    default: return ldexp(normal, least + (int)((line - 4) * 7 % (most - least + 1)) - (column % 5 ? 0 : 12));
    }
}

static void quantize_on_host(const mirrored *input, mirrored *out, mirrored *scales, int64_t line,
                             int64_t segment) {
    const kmint_dtype dtype = input->tensor.dtype;
    const kmint_dtype fp8 = out->tensor.dtype;
    const float largest = fp8 == KMINT_E4M3 ? 448.0F : fp8 == KMINT_E4M3FNUZ ? 240.0F : 57344.0F;
    for (int64_t group = 0; group < scales->tensor.shape[2]; group++) {
        const int64_t end = km_min((group + 1) * segment, input->tensor.shape[2]);
        float peak = 0;
        for (int64_t column = group * segment; column < end; column++) {
            const float size = fabsf((float)km_get(input->image, dtype, place(input, line, column)));
            peak = isnan(size) || size > peak ? size : peak;
        }
        const float scale = isnan(peak) ? peak : fmaxf(peak / largest, 0x1p-126F);
        km_put(scales->image, KMINT_F32, place(scales, line, group), scale);
        for (int64_t column = group * segment; column < end; column++)
            km_put(out->image, fp8, place(out, line, column),
                   (float)km_get(input->image, dtype, place(input, line, column)) / scale);
    }
}

static void check(kmint_context *context, problem shape) {
    for (layout form = PACKED; form < LAYOUTS; form++) {
        mirrored input = mirror(shape.dtype, &shape, shape.columns, form);
        mirrored out = mirror(shape.out_dtype, &shape, shape.columns, form);
        mirrored scales = mirror(KMINT_F32, &shape, shape.blocks ? km_ceil_div(shape.columns, 128) : 1,
                                 form == HEADS ? TRANSPOSED : form);
        uint64_t seed = form;
        for (int64_t line = 0; line < shape.batch * shape.rows; line++) {
            for (int64_t column = 0; column < shape.columns; column++)
                km_put(input.image, shape.dtype, place(&input, line, column),
                       input_value(&shape, line, column, &seed));
            quantize_on_host(&input, &out, &scales, line, shape.blocks ? 128 : shape.columns);
        }
        km_gpu_upload(input.memory, input.image, input.size);
        const kmint_quantize_args args = {
            .size = sizeof args, .input = input.tensor, .out = out.tensor, .scales = scales.tensor};
        KM_ASSERT_OK(kmint_quantize_fp8(context, &args, NULL));
        finish(&scales, &shape, form);
        finish(&out, &shape, form);
        finish(&input, &shape, form);
    }
}

Test(quantize, every_dtype) {
    kmint_context *context = km_gpu_start();
    for (kmint_dtype dtype = KMINT_F16; dtype <= KMINT_BF16; dtype++)
        for (kmint_dtype fp8 = KMINT_E4M3; fp8 <= KMINT_E5M2FNUZ; fp8++) {
            check(context, (problem){dtype, fp8, 3, 90, 512, false});
            check(context, (problem){dtype, fp8, 3, 90, 300, true});
        }
}

Test(quantize, every_size_of_team) {
    kmint_context *context = km_gpu_start();
    const int64_t lengths[] = {0, 1, 24, 128, 129, 2880, 7168, 16384, 70001};
    for (size_t i = 0; i < KM_COUNT(lengths); i++)
        check(context, (problem){KMINT_BF16, KMINT_E4M3, 1, 11, lengths[i], false});
    check(context, (problem){KMINT_BF16, KMINT_E4M3, 1, 67, 7168, true});
    check(context, (problem){KMINT_BF16, KMINT_E4M3, 65537, 1, 1, false});
}

Test(sanitize, quantize) {
    kmint_context *context = km_gpu_start();
    check(context, (problem){KMINT_BF16, KMINT_E4M3, 2, 3, 300, true});
    check(context, (problem){KMINT_BF16, KMINT_E4M3, 2, 3, 2880, false});
}
