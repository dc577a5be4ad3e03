/* The launches of an expert layer:
 *
 *   sort       gives each choice a row, so that each expert's rows are together
 *   product    gathers the rows' tokens, multiplies them by gate_up, and applies the gate
 *   product    multiplies those rows by down
 *   combine    sums each token's rows, weighted
 *
 * With FP8 weights, a quantiser precedes each product. With other weights a lone token needs no sort: its
 * rows stay in the order of its choices, which the other three kernels read for themselves. */
#include "base/dtype.h"
#include "base/error.h"
#include "base/util.h"
#include "ops/experts/experts.h"
#include "ops/sequence.h"

#include <inttypes.h>
#include <string.h>

/* A call's sizes, and what its launches pass to one another. */
typedef struct layer {
    const kmint_moe_args *args;
    km_sequence *sequence;
    kmint_tensor gate_up, down; /* if they are packed, as km_view_packed_weight gives them */
    km_packing gate_up_packing, down_packing;
    int64_t experts, hidden, intermediate, rows;
    bool fp8, block_scales, static_scales;
    bool sorts_with_quantizer; /* the sort and the first quantiser are one launch */
    km_sort_params sort;
    km_choices unsorted; /* given where there is no sort */
} layer;

static bool same_shape(const kmint_tensor *x, const kmint_tensor *y) {
    return memcmp(x->shape, y->shape, (size_t)x->rank * sizeof x->shape[0]) == 0;
}

/* A packed weight's shape says only how many rows it has, in whole octets. x gives the rest. */
static kmint_status read_weights(layer *l) {
    const kmint_moe_args *args = l->args;
    l->gate_up_packing = l->down_packing = (km_packing){(int)args->weight_format, args->weight_group};
    l->gate_up = args->gate_up;
    l->down = args->down;
    if (!args->weight_format)
        return KMINT_OK;
    const int64_t rows = args->gate_up.shape[1], hidden = args->x.shape[1];
    l->gate_up = kmint_matrices(NULL, args->x.dtype, args->gate_up.shape[0], rows, hidden);
    l->down = kmint_matrices(NULL, args->x.dtype, args->down.shape[0], hidden, rows / 2);
    KM_TRY(km_view_packed_weight("moe", "gate_up", &args->gate_up, &l->gate_up_packing,
                                 args->weight_scale_dtype, &l->gate_up));
    return km_view_packed_weight("moe", "down", &args->down, &l->down_packing, args->weight_scale_dtype,
                                 &l->down);
}

static kmint_status check_shapes(const layer *l) {
    const kmint_moe_args *args = l->args;
    const int64_t *first = l->gate_up.shape, *second = l->down.shape;
    if (first[0] != second[0] || first[1] != 2 * second[2] || first[2] != second[1] ||
        first[2] != args->x.shape[1] || !first[0] || !first[1] || !first[2])
        return km_fail(KMINT_ERROR_INVALID,
                       "moe: x is %s, gate_up is %s and down is %s; they must be [tokens, h], [E, 2 I, h] "
                       "and [E, h, I], with E, h and I at least 1",
                       km_shape_text(&args->x).text, km_shape_text(&l->gate_up).text,
                       km_shape_text(&l->down).text);
    if (l->down.dtype != l->gate_up.dtype)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "moe: gate_up is %s but down is %s; the dtypes must match",
                       km_dtype_name(l->gate_up.dtype), km_dtype_name(l->down.dtype));
    if (l->down.dtype != args->x.dtype && !km_dtype_is_fp8(l->down.dtype))
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       "moe: the weights are %s but x is %s; they must be the same or FP8",
                       km_dtype_name(l->down.dtype), km_dtype_name(args->x.dtype));
    if (!same_shape(&args->x, &args->out) || args->out.dtype != args->x.dtype)
        return km_fail(KMINT_ERROR_INVALID, "moe: x is %s in %s but out is %s in %s; they must match",
                       km_shape_text(&args->x).text, km_dtype_name(args->x.dtype),
                       km_shape_text(&args->out).text, km_dtype_name(args->out.dtype));
    if (!same_shape(&args->weights, &args->experts) || args->experts.shape[0] != args->x.shape[0] ||
        !args->experts.shape[1])
        return km_fail(KMINT_ERROR_INVALID,
                       "moe: x is %s, weights is %s and experts is %s; the last two must be [tokens, k], "
                       "with k at least 1",
                       km_shape_text(&args->x).text, km_shape_text(&args->weights).text,
                       km_shape_text(&args->experts).text);
    if (args->experts.shape[0] * args->experts.shape[1] > KM_LARGEST_SIZE)
        return km_fail(KMINT_ERROR_INVALID, "moe: experts is %s; it must have under 2^31 elements",
                       km_shape_text(&args->experts).text);
    return km_check_activation("moe", args->activation, &(float){args->limit});
}

static kmint_status read_scales(layer *l) {
    const kmint_moe_args *args = l->args;
    l->static_scales = km_tensor_given(&args->gate_up_input_scale);
    if (l->static_scales != km_tensor_given(&args->down_input_scale))
        return km_fail(KMINT_ERROR_INVALID, "moe: only one input scale is given; give both or neither");
    if (!l->fp8 && args->ue8m0)
        return km_fail(KMINT_ERROR_INVALID, "moe: ue8m0 is set but the weights are %s; only FP8 has scales",
                       km_dtype_name(l->down.dtype));
    if (!l->fp8)
        return KMINT_OK; /* the products refuse any scale that is given */
    km_scales first, second;
    KM_TRY(km_read_weight_scales("moe", "gate_up_scale", &args->gate_up_scale, &args->gate_up, &first));
    KM_TRY(km_read_weight_scales("moe", "down_scale", &args->down_scale, &args->down, &second));
    l->block_scales = !first.outer || !second.outer;
    if (l->block_scales && !(first.block && second.block))
        return km_fail(KMINT_ERROR_INVALID,
                       "moe: gate_up_scale is %s and down_scale is %s; if one is per block, both must be",
                       km_shape_text(&args->gate_up_scale).text, km_shape_text(&args->down_scale).text);
    if (l->block_scales && l->static_scales)
        return km_fail(KMINT_ERROR_INVALID,
                       "moe: input scales are given, but the weights' are per block; those need none");
    return KMINT_OK;
}

/* A matrix in the workspace, whose rows start at multiples of 16 bytes. */
static kmint_tensor scratch(const layer *l, kmint_dtype dtype, int64_t rows, int64_t columns) {
    kmint_tensor matrix = km_sequence_matrix(l->sequence, dtype, rows, km_round_up(columns, 16));
    matrix.shape[1] = columns;
    return matrix;
}

static kmint_status add_sort(layer *l) {
    const kmint_tensor *experts = &l->args->experts;
    if (!l->fp8 && experts->shape[0] == 1 && l->rows <= km_min(l->experts, KM_MOST_UNSORTED_CHOICES)) {
        l->unsorted =
            (km_choices){experts->data, experts->strides[1], experts->dtype == KMINT_I64, (int)l->experts};
        return KMINT_OK;
    }
    int *offsets = km_sequence_take(l->sequence, (l->experts + 2 * l->rows) * (int64_t)sizeof(int));
    l->sort = (km_sort_params){
        .experts = experts->data,
        .token_stride = experts->strides[0],
        .choice_stride = experts->strides[1],
        .experts_are_i64 = experts->dtype == KMINT_I64,
        .tokens = (int)experts->shape[0],
        .k = (int)experts->shape[1],
        .expert_count = (int)l->experts,
        .offsets = offsets,
        .token_of_row = offsets + l->experts,
        .row_of_choice = offsets + l->experts + l->rows,
    };
    return l->sorts_with_quantizer ? KMINT_OK : km_sequence_add(l->sequence, &km_op_moe_sort, &l->sort);
}

/* Replaces the product's `a` by its FP8 codes and scales. */
static kmint_status add_quantizer(const layer *l, bool first, kmint_gemm_args *product) {
    const int64_t rows = product->a.shape[0], columns = product->a.shape[1];
    const int64_t blocks = l->block_scales ? km_ceil_div(columns, KM_FP8_BLOCK) : 1;
    kmint_quantize_args quantize = {.size = sizeof quantize,
                                    .input = product->a,
                                    .out =
                                        scratch(l, km_gemm_quantized_dtype(product->b.dtype), rows, columns),
                                    .ue8m0 = l->args->ue8m0};
    /* A warp loads the scales of neighbouring rows together, except in the first product, whose rows are
     * gathered. */
    if (l->static_scales)
        quantize.static_scale = first ? l->args->gate_up_input_scale : l->args->down_input_scale;
    else if (first)
        quantize.scales = km_sequence_matrix(l->sequence, KMINT_F32, rows, blocks);
    else
        quantize.scales = kmint_transposed(km_sequence_matrix(l->sequence, KMINT_F32, blocks, rows));
    product->a = quantize.out;
    product->a_scale = l->static_scales ? quantize.static_scale : quantize.scales;
    if (first && l->sorts_with_quantizer)
        return km_sequence_add(l->sequence, &km_op_moe_sort_and_quantize,
                               &(km_sort_and_quantize_args){l->sort, quantize});
    return km_sequence_add(l->sequence, &km_op_quantize_fp8, &quantize);
}

/* Multiplies `rows` by the first weight or by the second, and replaces them by the result. */
static kmint_status add_product(const layer *l, bool first, kmint_tensor *rows) {
    const kmint_moe_args *args = l->args;
    const kmint_activation gate = args->activation ? args->activation : KMINT_ACTIVATION_SILU;
    km_product step = {
        .op = "moe",
        .gemm = {.a = *rows,
                 .b = kmint_transposed(first ? l->gate_up : l->down),
                 .out = scratch(l, args->x.dtype, l->rows, first ? l->intermediate : l->hidden),
                 .bias = first ? args->gate_up_bias : args->down_bias,
                 .b_scale = first ? args->gate_up_scale : args->down_scale,
                 .activation = first ? gate : KMINT_ACTIVATION_NONE,
                 .limit = first ? args->limit : 0},
        .packing = first ? l->gate_up_packing : l->down_packing,
        .grouped = true,
        .offsets = kmint_vector(l->sort.offsets, KMINT_I32, l->experts),
        .expected_rows = km_ceil_div(l->rows * l->experts, km_max(args->all_experts, l->experts)),
        .gather = first,
        .choices = l->unsorted,
        .a_index = first ? l->sort.token_of_row : NULL,
        .k_major_only = true,
        .offsets_are_ready = !first,
    };
    if (l->fp8)
        KM_TRY(add_quantizer(l, first, &step.gemm));
    *rows = step.gemm.out;
    return km_sequence_add(l->sequence, &km_op_moe_matmul, &step);
}

kmint_status km_moe_compose(const kmint_moe_args *args, km_sequence *sequence) {
    layer l = {.args = args, .sequence = sequence};
    KM_TRY(read_weights(&l));
    KM_TRY(check_shapes(&l));
    l.experts = l.down.shape[0];
    l.hidden = l.down.shape[1];
    l.intermediate = l.down.shape[2];
    l.rows = args->experts.shape[0] * args->experts.shape[1];
    l.fp8 = km_dtype_is_fp8(l.down.dtype);
    l.sorts_with_quantizer = l.fp8 && l.rows <= KM_FEW_CHOICES;
    KM_TRY(read_scales(&l));
    sequence->entry =
        (km_problem){KM_OP_MOE,
                     {[KM_MOE_EXPERTS] = (int32_t)l.experts,
                      [KM_MOE_HIDDEN] = (int32_t)l.hidden,
                      [KM_MOE_INTERMEDIATE] = (int32_t)l.intermediate,
                      [KM_MOE_DTYPE] = args->x.dtype,
                      [KM_MOE_WEIGHT_DTYPE] = l.down.dtype,
                      [KM_MOE_SCALES] = l.static_scales  ? KM_MOE_STATIC_SCALES
                                        : l.block_scales ? KM_SCALES_BLOCK
                                                         : KM_SCALES_TENSOR,
                      [KM_MOE_ACTIVATION] = args->activation ? (int32_t)args->activation - 1 : 0,
                      [KM_MOE_WEIGHT_FORMAT] = args->weight_format,
                      [KM_MOE_GROUP] = args->weight_group}};
    if (l.rows == 0)
        return KMINT_OK;

    km_combine_args combine = {.rows = args->x,
                               .weights = args->weights,
                               .out = args->out,
                               .scale = args->scale != 0 ? args->scale : 1};
    KM_TRY(add_sort(&l));
    KM_TRY(add_product(&l, true, &combine.rows));
    KM_TRY(add_product(&l, false, &combine.rows));
    combine.row_of_choice = l.sort.row_of_choice;
    combine.choices = l.unsorted;
    return km_sequence_add(sequence, &km_op_moe_combine, &combine);
}
