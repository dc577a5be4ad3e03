/* The table of the convolution, which is a product of the input's patches and the filters. See
 * templates/gemm/portable/patches.cuh. A few kernels serve every size at a dtype. */
#include "base/error.h"
#include "base/util.h"
#include "ops/gemm/matrices.h"

#include <inttypes.h>

#define OP "convolution"

/* A problem's fields. PIXELS, of all images and groups, is a power of two. FILTERS, of one group, is a
 * multiple of FEWEST_FILTERS. */
enum { DTYPE, PIXELS, FILTERS };
enum { FEWEST_PIXELS = 256, MOST_PIXELS = 1 << 16, FEWEST_FILTERS = 32, MOST_FILTERS = 512 };

/* The dimensions of the input and the output. */
enum { IMAGE, PIXEL, GROUP, CHANNEL };

enum { PACKET_BYTES = 16 };

static const km_field fields[] = {
    [DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [PIXELS] = {"pixels", KM_FIELD_SIZE, .derived = true},
    [FILTERS] = {"filters", KM_FIELD_SIZE, .derived = true},
    {0},
};

static const km_operand operands[] = {
    KM_OPERAND(kmint_convolution_args, input, 4, 4, KM_READ, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_convolution_args, weight, 3, 3, KM_READ),
    KM_OPERAND(kmint_convolution_args, bias, 2, 2, KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_convolution_args, out, 4, 4, KM_WRITTEN),
    {0},
};

#define AXIS_SCALAR(axis, member)                                                                            \
    {                                                                                                        \
#axis "_" #member,                                                                                   \
            offsetof(kmint_convolution_args, axis) + offsetof(kmint_convolution_axis, member),               \
            KM_SCALAR_INT32                                                                                  \
    }
#define AXIS_SCALARS(axis)                                                                                   \
    AXIS_SCALAR(axis, size), AXIS_SCALAR(axis, taps), AXIS_SCALAR(axis, stride), AXIS_SCALAR(axis, padding), \
        AXIS_SCALAR(axis, dilation)

static const km_scalar scalars[] = {AXIS_SCALARS(depth), AXIS_SCALARS(height), AXIS_SCALARS(width), {0}};

static kmint_status complete(km_problem *entry) {
    if (!entry->field[DTYPE])
        entry->field[DTYPE] = KMINT_BF16;
    if (!km_dtype_is_float((kmint_dtype)entry->field[DTYPE]))
        return km_fail(KMINT_ERROR_UNSUPPORTED, OP ": dtype is %s; it must be f32, bf16 or f16",
                       km_dtype_name((kmint_dtype)entry->field[DTYPE]));
    return KMINT_OK;
}

static kmint_status expand(const km_problem *entry, km_problem_visitor visit, void *user) {
    for (int32_t pixels = FEWEST_PIXELS; pixels <= MOST_PIXELS; pixels *= 2)
        for (int32_t filters = FEWEST_FILTERS; filters <= MOST_FILTERS; filters += FEWEST_FILTERS)
            KM_TRY(visit(&(km_problem){KM_OP_CONVOLUTION, {entry->field[DTYPE], pixels, filters}}, user));
    return KMINT_OK;
}

static km_problem entry_of(const km_problem *problem) {
    return (km_problem){KM_OP_CONVOLUTION, {problem->field[DTYPE]}};
}

/* Sets all of the axis but `packets`. */
static kmint_status describe_axis(const char *name, kmint_convolution_axis given, km_patch_axis *axis) {
    const int64_t size = given.size ? given.size : 1, taps = given.taps ? given.taps : 1;
    const int64_t stride = given.stride ? given.stride : 1, dilation = given.dilation ? given.dilation : 1;
    const int64_t padded = size + 2 * (int64_t)given.padding, span = (taps - 1) * dilation + 1;
    if (km_min(km_min(size, taps), km_min(stride, dilation)) < 0 || given.padding < 0 || span > padded ||
        padded > KM_LARGEST_SIZE)
        return km_fail(KMINT_ERROR_INVALID,
                       OP ": %s has size %d, taps %d, stride %d, padding %d and dilation %d; none may be "
                          "negative, and the taps must fit in the padded size, which must be under 2^31",
                       name, given.size, given.taps, given.stride, given.padding, given.dilation);
    *axis = (km_patch_axis){.outputs = km_divisor_of((unsigned)((padded - span) / stride + 1)),
                            .taps = km_divisor_of((unsigned)taps),
                            .size = (unsigned)size,
                            .stride = (unsigned)stride,
                            .padding = (unsigned)given.padding,
                            .dilation = (unsigned)dilation};
    return KMINT_OK;
}

/* A product that stops just past the largest size. */
static int64_t times(int64_t count, int64_t factor) {
    return km_min(count * factor, (int64_t)KM_LARGEST_SIZE + 1);
}

static kmint_status check_shapes(const kmint_convolution_args *args, const km_patches *patches) {
    const int64_t *input = args->input.shape, *weight = args->weight.shape, *out = args->out.shape;
    int64_t pixels = 1, k = input[CHANNEL], outputs = 1;
    for (int i = 0; i < KM_SPATIAL_RANK; i++) {
        pixels = times(pixels, patches->axes[i].size);
        k = times(k, patches->axes[i].taps.value);
        outputs = times(outputs, patches->axes[i].outputs.value);
    }
    if (input[PIXEL] != pixels || weight[0] != input[GROUP] || weight[2] != k || k == 0)
        return km_fail(KMINT_ERROR_INVALID,
                       OP ": input is %s and weight is %s; with these axes they must be [images, %" PRId64
                          ", groups, channels] and [groups, filters, %" PRId64 "], with a channel at least",
                       km_shape_text(&args->input).text, km_shape_text(&args->weight).text, pixels, k);
    const int64_t wanted[] = {input[IMAGE], outputs, weight[0], weight[1]};
    for (int i = 0; i < 4; i++)
        if (out[i] != wanted[i])
            return km_fail(KMINT_ERROR_INVALID, OP ": out is %s; it must be %s",
                           km_shape_text(&args->out).text, km_list_text(wanted, 4).text);
    if (km_tensor_given(&args->bias) &&
        (args->bias.shape[0] != weight[0] || args->bias.shape[1] != weight[1]))
        return km_fail(KMINT_ERROR_INVALID, OP ": bias is %s; it must be %s", km_shape_text(&args->bias).text,
                       km_list_text(weight, 2).text);
    const int64_t rows = out[IMAGE] * out[PIXEL];
    if (rows > KM_LARGEST_SIZE ||
        times(times(km_ceil_div(rows, 8), km_ceil_div(weight[1], 8)), weight[0]) > KM_LARGEST_SIZE)
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       OP ": out is %s; it must have under 2^31 pixels in all, and as few tiles of 8 by 8",
                       km_shape_text(&args->out).text);
    return KMINT_OK;
}

static int64_t stride_of(const kmint_tensor4 *tensor, int dimension) {
    return tensor->shape[dimension] > 1 ? tensor->strides[dimension] : 0;
}

static kmint_status describe_input(const kmint_convolution_args *args, km_gemm_params *params) {
    const kmint_tensor4 *input = &args->input;
    const int64_t per_packet = input->dtype == KMINT_F32 ? PACKET_BYTES / 4 : PACKET_BYTES / 2;
    const int64_t image = stride_of(input, IMAGE), pixel = stride_of(input, PIXEL);
    if (input->strides[CHANNEL] != 1 || (uintptr_t)input->data % PACKET_BYTES ||
        (image | pixel | stride_of(input, GROUP) | input->shape[CHANNEL]) % per_packet ||
        !km_rows_aligned(km_as_matrices(&args->weight), km_dtype_bytes(input->dtype)))
        return km_fail(
            KMINT_ERROR_UNSUPPORTED,
            OP ": input is %s with strides %s, and weight has strides %s; each row of both must be "
               "contiguous, and start and end at a multiple of 16 bytes, as kmint_copy can make it",
            km_shape_text(input).text, km_strides_text(input).text, km_strides_text(&args->weight).text);
    const int64_t extent =
        (input->shape[IMAGE] - 1) * image + (input->shape[PIXEL] - 1) * pixel + input->shape[CHANNEL];
    if (extent / per_packet > UINT32_MAX)
        return km_fail(KMINT_ERROR_UNSUPPORTED, OP ": input is %s with strides %s; it must span under 64 GiB",
                       km_shape_text(input).text, km_strides_text(input).text);
    params->a = (km_gemm_view){.data = input->data, .batch_stride = stride_of(input, GROUP)};
    params->patches.image_packets = (unsigned)(image / per_packet);
    params->patches.tap_packets = km_divisor_of((unsigned)(input->shape[CHANNEL] / per_packet));
    unsigned packets = (unsigned)(pixel / per_packet);
    for (int i = KM_SPATIAL_RANK - 1; i >= 0; packets *= params->patches.axes[i--].size)
        params->patches.axes[i].packets = packets;
    return KMINT_OK;
}

static void describe_out(const kmint_tensor4 *out, km_gemm_params *params) {
    const int64_t pixels = out->shape[PIXEL], image = stride_of(out, IMAGE);
    const int64_t row = pixels > 1 ? out->strides[PIXEL] : image, column = stride_of(out, CHANNEL);
    params->out = (km_gemm_view){out->data, stride_of(out, GROUP), row, column};
    params->out_aligned = km_rows_aligned((km_matrices){params->batch, params->m, params->n, params->out},
                                          km_dtype_bytes(out->dtype));
    params->patches.has_planes = row < column || (out->shape[IMAGE] > 1 && image != pixels * row);
    params->patches.out_pixels = km_divisor_of((unsigned)pixels);
    params->patches.out_image_stride = image;
}

static int32_t pixels_bucket(int64_t count) {
    return (int32_t)km_min(km_max(km_ceil_pow2(count), FEWEST_PIXELS), MOST_PIXELS);
}

static kmint_status describe(const void *arguments, km_call *call) {
    const kmint_convolution_args *args = arguments;
    const kmint_dtype dtype = args->input.dtype;
    km_gemm_params *params = km_gemm_params_of(call);
    KM_TRY(km_check_operands(OP, operands, args));
    if (args->weight.dtype != dtype || args->out.dtype != dtype)
        return km_fail(
            KMINT_ERROR_UNSUPPORTED, OP ": input, weight and out are %s, %s and %s; they must have one dtype",
            km_dtype_name(dtype), km_dtype_name(args->weight.dtype), km_dtype_name(args->out.dtype));
    *params = (km_gemm_params){0};
    KM_TRY(describe_axis("depth", args->depth, &params->patches.axes[0]));
    KM_TRY(describe_axis("height", args->height, &params->patches.axes[1]));
    KM_TRY(describe_axis("width", args->width, &params->patches.axes[2]));
    KM_TRY(check_shapes(args, &params->patches));
    params->batch = (int)args->weight.shape[0];
    params->m = (int)(args->out.shape[IMAGE] * args->out.shape[PIXEL]);
    params->n = (int)args->weight.shape[1];
    params->k = (int)args->weight.shape[2];
    call->empty = params->batch == 0 || params->m == 0 || params->n == 0;
    if (call->empty)
        return KMINT_OK;

    KM_TRY(describe_input(args, params));
    describe_out(&args->out, params);
    params->b = km_as_matrices(&args->weight).view;
    const km_gemm_view bias = km_as_matrices(&args->bias).view;
    params->bias = bias.data;
    params->bias_dtype = (int)args->bias.dtype;
    params->bias_batch_stride = bias.row_stride;
    params->bias_stride = bias.column_stride;
    call->problem =
        (km_problem){KM_OP_CONVOLUTION,
                     {[DTYPE] = dtype,
                      [PIXELS] = pixels_bucket((int64_t)params->batch * params->m),
                      [FILTERS] = (int32_t)km_min(km_round_up(params->n, FEWEST_FILTERS), MOST_FILTERS)}};
    return KMINT_OK;
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    const kmint_dtype dtype = (kmint_dtype)problem->field[DTYPE];
    const km_gemm_shape shape = {.batch = 1,
                                 .m = problem->field[PIXELS],
                                 .n = problem->field[FILTERS],
                                 .a = dtype,
                                 .b = dtype,
                                 .out = dtype,
                                 .a_k_major = true,
                                 .b_k_major = true,
                                 .open = true,
                                 .patches = true};
    km_gemm_choose_portable(&shape, arch, recipe);
    return KMINT_OK;
}

const km_op km_op_convolution = {.name = OP,
                                 .fields = fields,
                                 .operands = operands,
                                 .scalars = scalars,
                                 .complete = complete,
                                 .expand = expand,
                                 .entry_of = entry_of,
                                 .describe = describe,
                                 .choose = choose,
                                 .pack = km_gemm_pack};
