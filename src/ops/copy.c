/* The table of the op that copies a tensor into another layout. One kernel serves each size of element. */
#include "base/error.h"
#include "base/util.h"
#include "copy/params.h"
#include "ops/op.h"

enum { DTYPE };
enum { RANK = 4 };

/* Along a dimension up to this long, a warp covers several whole lines. It then reads and writes adjacent
 * elements along both of a tile's sides. */
enum { VERY_SHORT = 8 };

static const km_field fields[] = {[DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE}, {0}};

static const km_operand operands[] = {
    KM_OPERAND(kmint_copy_args, input, 1, RANK, KM_READ, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_copy_args, out, 1, RANK, KM_WRITTEN),
    {0},
};

static kmint_status complete(km_problem *entry) {
    const kmint_dtype dtype = entry->field[DTYPE] ? (kmint_dtype)entry->field[DTYPE] : KMINT_BF16;
    if (!km_dtype_is_float(dtype))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "copy: dtype is %s; it must be f32, bf16 or f16",
                       km_dtype_name(dtype));
    entry->field[DTYPE] = dtype == KMINT_F32 ? KMINT_F32 : KMINT_BF16;
    return KMINT_OK;
}

static int64_t size_of(const kmint_tensor4 *tensor, int dimension) {
    return dimension < tensor->rank ? tensor->shape[dimension] : 1;
}

/* Moves to order[first] the dimension, from there on, along which the tensor's elements lie closest. */
static void move_closest(const kmint_tensor4 *tensor, int order[RANK], int first) {
    for (int i = first + 1; i < RANK; i++) {
        const int best = order[first], other = order[i];
        if (size_of(tensor, other) > 1 &&
            (size_of(tensor, best) <= 1 || tensor->strides[other] < tensor->strides[best])) {
            order[first] = other;
            order[i] = best;
        }
    }
}

static km_copy_view view_of(const kmint_tensor4 *tensor, const int order[RANK]) {
    km_copy_view view = {.data = tensor->data};
    for (int i = 0; i < RANK; i++) {
        view.sizes[i] = (unsigned)size_of(tensor, order[i]);
        view.strides[i] = view.sizes[i] > 1 ? tensor->strides[order[i]] : 0;
    }
    return view;
}

static kmint_status lay_out_tiles(const kmint_tensor4 *out, km_copy_params *params) {
    enum { SHORTEST = KM_COPY_TILE / KM_COPY_THREADS, USUAL = 64 };
    const unsigned *sizes = params->out.sizes;
    const bool is_very_short = sizes[0] <= VERY_SHORT;
    params->transposes = !is_very_short && params->out.strides[1] < params->out.strides[0];
    const int64_t least_height = km_min(km_max(km_ceil_pow2(sizes[1]), SHORTEST), USUAL);
    const int64_t width = km_min(km_ceil_pow2(sizes[0]), KM_COPY_TILE / least_height);
    const int64_t sides[RANK] = {width, KM_COPY_TILE / width, 1, 1};
    int64_t tiles = 1;
    for (int i = 0; i < RANK; i++) {
        const int64_t along = km_ceil_div(sizes[i], sides[i]);
        if ((tiles *= along) > INT32_MAX)
            return km_fail(KMINT_ERROR_UNSUPPORTED, "copy: out is %s; it must have under 2^31 tiles of %d",
                           km_shape_text(out).text, KM_COPY_TILE);
        if (i < 2)
            params->tile_shifts[i] = (unsigned)__builtin_ctzll((uint64_t)sides[i]);
        if (i < 3)
            params->tiles_along[i] = km_divisor_of((unsigned)along);
    }
    params->tiles = (unsigned)tiles;
    return KMINT_OK;
}

static kmint_status describe(const void *arguments, km_call *call) {
    const kmint_copy_args *args = arguments;
    const kmint_tensor4 *input = &args->input, *out = &args->out;
    KM_TRY(km_check_operands("copy", operands, args));
    if (out->dtype != input->dtype)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "copy: out is %s; it must be %s, as the input is",
                       km_dtype_name(out->dtype), km_dtype_name(input->dtype));
    call->empty = false;
    for (int i = 0; i < RANK; i++) {
        if (out->rank != input->rank || size_of(out, i) < size_of(input, i))
            return km_fail(KMINT_ERROR_INVALID,
                           "copy: input is %s but out is %s; it must be at least as large in each dimension",
                           km_shape_text(input).text, km_shape_text(out).text);
        call->empty |= size_of(out, i) == 0;
    }
    if (call->empty)
        return KMINT_OK;

    int order[RANK] = {0, 1, 2, 3};
    move_closest(input, order, 0);
    move_closest(out, order, 1);
    if (size_of(out, order[1]) <= VERY_SHORT && size_of(out, order[1]) < size_of(out, order[0])) {
        const int longer = order[0];
        order[0] = order[1];
        order[1] = longer;
    }
    km_copy_params *params = (km_copy_params *)call->params;
    *params = (km_copy_params){.input = view_of(input, order), .out = view_of(out, order)};
    KM_TRY(lay_out_tiles(out, params));
    call->problem = (km_problem){KM_OP_COPY, {[DTYPE] = input->dtype}};
    return complete(&call->problem);
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    *recipe = (km_recipe){.template_name = "copy/kernel.cuh",
                          .entry = "kmint_copy_kernel",
                          .constants = {{"IN_DTYPE", problem->field[DTYPE]}},
                          .block = {.threads = {KM_COPY_THREADS, 1, 1},
                                    .shared_bytes = (KM_COPY_TILE + KM_COPY_THREADS) * sizeof(uint32_t),
                                    .dependent_launch = arch->dependent_launch}};
    return KMINT_OK;
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)recipe;
    (void)capacity;
    km_spread_blocks(((const km_copy_params *)call->params)->tiles, call);
}

const km_op km_op_copy = {.name = "copy",
                          .fields = fields,
                          .operands = operands,
                          .complete = complete,
                          .expand = km_expand_as_is,
                          .entry_of = km_entry_as_is,
                          .describe = describe,
                          .choose = choose,
                          .pack = pack};
