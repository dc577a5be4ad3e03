/* A linear layer with a quantised weight. An FP8 one takes two launches: quantise the input into the
 * workspace, then multiply. A packed 4-bit one takes only the product. */
#include "base/error.h"
#include "base/util.h"
#include "ops/gemm/gemm.h"
#include "ops/rows/teams/quantize.h"
#include "ops/sequence.h"

#include <inttypes.h>

enum {
    N,
    K,
    DTYPE,
    WEIGHT_DTYPE,
    OUT_DTYPE,
    WEIGHT_LAYOUT,
    SCALES,
    STATIC_SCALE,
    ACTIVATION,
    OPEN_SHAPE,
    WEIGHT_FORMAT,
    GROUP,
    MAX_M
};

/* TMA needs rows that start at multiples of this many bytes. */
enum { ROW_ALIGNMENT = 16 };

static const char *const weight_layouts[] = {"row", "column", NULL};

static const km_field fields[] = {
    [N] = {"n", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [K] = {"k", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},
    [WEIGHT_DTYPE] = {.name = "weight_dtype", .kind = KM_FIELD_DTYPE},
    [OUT_DTYPE] = {.name = "out_dtype", .kind = KM_FIELD_DTYPE}, /* zero for the input's */
    [WEIGHT_LAYOUT] = {"weight_layout", KM_FIELD_CHOICE, .choices = weight_layouts},
    [SCALES] = {"scales", KM_FIELD_CHOICE, .choices = km_gemm_scalings},
    [STATIC_SCALE] = {.name = "static_scale", .kind = KM_FIELD_FLAG},
    [ACTIVATION] = {"activation", KM_FIELD_CHOICE, .choices = km_gemm_activations},
    [OPEN_SHAPE] = {.name = "open_shape", .kind = KM_FIELD_FLAG},
    [WEIGHT_FORMAT] = {"weight_format", KM_FIELD_CHOICE, .choices = km_weight_formats},
    [GROUP] = {"group", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    [MAX_M] = {"max_m", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    {0},
};

static const km_operand operands[] = {
    KM_OPERAND(kmint_linear_args, input, 2, 2, KM_READ | KM_FOLDS, .dtypes = KM_HALF_DTYPES),
    KM_OPERAND(kmint_linear_args, weight, 2, 2, KM_READ, .dtypes = KM_FP8_DTYPES | KM_DTYPE_SET(KMINT_U8)),
    KM_OPERAND(kmint_linear_args, weight_scale, 0, 2, KM_READ | KM_OPTIONAL,
               .dtypes = KM_DTYPE_SET(KMINT_F32)),
    KM_OPERAND(kmint_linear_args, out, 2, 2, KM_WRITTEN | KM_FOLDS, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_linear_args, bias, 1, 1, KM_READ | KM_OPTIONAL, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_linear_args, input_scale, 0, 1, KM_READ | KM_OPTIONAL,
               .dtypes = KM_DTYPE_SET(KMINT_F32)),
    KM_WORKSPACE_OPERAND(kmint_linear_args),
    {0},
};

static const km_scalar scalars[] = {
    KM_INTEGER(kmint_linear_args, activation),
    KM_FLAG(kmint_linear_args, ue8m0),
    KM_FLAG(kmint_linear_args, open_shape),
    KM_FLOAT(kmint_linear_args, limit),
    KM_INTEGER(kmint_linear_args, weight_format),
    KM_INTEGER(kmint_linear_args, weight_group),
    KM_INTEGER(kmint_linear_args, weight_scale_dtype),
    {0},
};

/* ---- Entries ---- */

static km_problem quantizer_of(const km_problem *entry) {
    const int32_t *field = entry->field;
    const int32_t dynamic = field[SCALES] == KM_SCALES_BLOCK ? KM_SCALE_PER_BLOCK : KM_SCALE_PER_ROW;
    return (km_problem){
        KM_OP_QUANTIZE_FP8,
        {[KM_QUANTIZE_COLUMNS] = field[K],
         [KM_QUANTIZE_DTYPE] = field[DTYPE],
         [KM_QUANTIZE_OUT_DTYPE] = (int32_t)km_gemm_quantized_dtype((kmint_dtype)field[WEIGHT_DTYPE]),
         [KM_QUANTIZE_SCALES] = field[STATIC_SCALE] ? KM_SCALE_STATIC : dynamic,
         [KM_QUANTIZE_OPEN_SHAPE] = field[OPEN_SHAPE]}};
}

static km_problem product_of(const km_problem *entry) {
    const int32_t *field = entry->field;
    const bool packed = field[WEIGHT_FORMAT];
    return (km_problem){
        packed ? KM_OP_GEMM_4BIT : KM_OP_BMM_FP8,
        {[KM_GEMM_N] = field[N],
         [KM_GEMM_K] = field[K],
         [KM_GEMM_DTYPE] =
             packed ? field[DTYPE] : (int32_t)km_gemm_quantized_dtype((kmint_dtype)field[WEIGHT_DTYPE]),
         [KM_GEMM_B_DTYPE] = field[WEIGHT_DTYPE],
         [KM_GEMM_OUT_DTYPE] = field[OUT_DTYPE] ? field[OUT_DTYPE] : field[DTYPE],
         [KM_GEMM_B_LAYOUT] = field[WEIGHT_LAYOUT],
         [KM_GEMM_SCALES] = field[SCALES],
         [KM_GEMM_ACTIVATION] = field[ACTIVATION],
         [KM_GEMM_OPEN_SHAPE] = field[OPEN_SHAPE],
         [KM_GEMM_B_FORMAT] = field[WEIGHT_FORMAT],
         [KM_GEMM_B_GROUP] = field[GROUP],
         [KM_GEMM_MAX_M] = field[MAX_M]}};
}

/* The canonical entry around a product's canonical entry. */
static km_problem entry_around(const km_problem *product, kmint_dtype input, bool static_scale) {
    const km_gemm_shape shape = km_gemm_shape_of(product);
    const int32_t *field = product->field;
    return (km_problem){KM_OP_LINEAR,
                        {[N] = field[KM_GEMM_N],
                         [K] = field[KM_GEMM_K],
                         [DTYPE] = (int32_t)input,
                         [WEIGHT_DTYPE] = shape.packing.format ? 0 : (int32_t)shape.b,
                         [OUT_DTYPE] = shape.out == input ? 0 : (int32_t)shape.out,
                         [WEIGHT_LAYOUT] = field[KM_GEMM_B_LAYOUT],
                         [SCALES] = field[KM_GEMM_SCALES],
                         [STATIC_SCALE] = static_scale,
                         [ACTIVATION] = field[KM_GEMM_ACTIVATION],
                         [OPEN_SHAPE] = field[KM_GEMM_OPEN_SHAPE],
                         [WEIGHT_FORMAT] = shape.packing.format,
                         [GROUP] = shape.packing.group,
                         [MAX_M] = field[KM_GEMM_MAX_M]}};
}

static kmint_status complete(km_problem *entry) {
    int32_t *field = entry->field;
    if (!field[DTYPE])
        field[DTYPE] = KMINT_BF16;
    if (field[DTYPE] != KMINT_BF16 && field[DTYPE] != KMINT_F16)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "linear: dtype is %s; it must be bf16 or f16",
                       km_dtype_name((kmint_dtype)field[DTYPE]));
    if (field[WEIGHT_FORMAT] && (field[WEIGHT_DTYPE] || field[STATIC_SCALE]))
        return km_fail(KMINT_ERROR_INVALID,
                       "linear: weight_format is given; weight_dtype and static_scale are for FP8");
    if (!field[WEIGHT_FORMAT]) {
        field[WEIGHT_DTYPE] = field[WEIGHT_DTYPE] ? field[WEIGHT_DTYPE] : KMINT_E4M3;
        if (!km_dtype_is_fp8((kmint_dtype)field[WEIGHT_DTYPE]))
            return km_fail(KMINT_ERROR_UNSUPPORTED,
                           "linear: weight_dtype is %s; it must be FP8, and other layers are a gemm",
                           km_dtype_name((kmint_dtype)field[WEIGHT_DTYPE]));
    }
    km_problem product = product_of(entry), quantizer = quantizer_of(entry);
    KM_TRY(km_gemm_complete(&product));
    if (!field[WEIGHT_FORMAT])
        KM_TRY(km_op_quantize_fp8.complete(&quantizer));
    *entry = entry_around(&product, (kmint_dtype)field[DTYPE], field[STATIC_SCALE]);
    return KMINT_OK;
}

static kmint_status expand(const km_problem *entry, km_problem_visitor visit, void *user) {
    const km_packing packing = {entry->field[WEIGHT_FORMAT], entry->field[GROUP]};
    KM_TRY(packing.format ? km_expand_part(&km_op_pack_weight, km_pack_weight_entry(packing), visit, user)
                          : km_expand_part(&km_op_quantize_fp8, quantizer_of(entry), visit, user));
    return km_expand_part(&km_op_gemm, product_of(entry), visit, user);
}

static km_problem entry_of(const km_problem *problem) {
    km_problem entry = *problem;
    entry.field[MAX_M] = 0;
    return entry;
}

/* ---- Calls ---- */

static kmint_status check_shapes(const kmint_linear_args *args) {
    if (args->input.shape[1] != args->weight.shape[1])
        return km_fail(KMINT_ERROR_INVALID,
                       "linear: input is %s but weight is %s; their last sizes must match",
                       km_shape_text(&args->input).text, km_shape_text(&args->weight).text);
    const int64_t columns = args->activation ? args->weight.shape[0] / 2 : args->weight.shape[0];
    if (args->out.shape[0] != args->input.shape[0] || args->out.shape[1] != columns)
        return km_fail(KMINT_ERROR_INVALID, "linear: out is %s; it must be [%" PRId64 ", %" PRId64 "]",
                       km_shape_text(&args->out).text, args->input.shape[0], columns);
    return KMINT_OK;
}

static kmint_status compose_packed(const kmint_linear_args *args, km_sequence *sequence) {
    if (km_tensor_given(&args->input_scale) || args->ue8m0)
        return km_fail(KMINT_ERROR_INVALID,
                       "linear: input_scale or ue8m0 is given; a 4-bit weight multiplies the input as it is");
    const int64_t n = args->out.shape[1] * (args->activation ? 2 : 1);
    kmint_tensor weight = kmint_matrix(NULL, args->input.dtype, n, args->input.shape[1]);
    km_packing packing = {(int)args->weight_format, args->weight_group};
    KM_TRY(km_view_packed_weight("linear", "weight", &args->weight, &packing, args->weight_scale_dtype,
                                 &weight));
    const km_product product = {.op = "linear",
                                .gemm = {.a = args->input,
                                         .b = kmint_transposed(weight),
                                         .out = args->out,
                                         .bias = args->bias,
                                         .b_scale = args->weight_scale,
                                         .activation = args->activation,
                                         .limit = args->limit},
                                .packing = packing};
    return km_sequence_add(sequence, &km_op_gemm_4bit, &product);
}

static kmint_status compose_fp8(const kmint_linear_args *args, km_sequence *sequence) {
    if (!km_dtype_is_fp8(args->weight.dtype) || args->weight_group)
        return km_fail(KMINT_ERROR_INVALID, "linear: weight_format is missing; a packed weight needs it");
    km_scales scales;
    KM_TRY(check_shapes(args));
    KM_TRY(km_read_weight_scales("linear", "weight_scale", &args->weight_scale, &args->weight, &scales));
    const int64_t m = args->input.shape[0], k = args->input.shape[1];
    const int64_t groups =
        scales.outer ? 1 : km_ceil_div(k, KM_FP8_BLOCK); /* of scales in a row of the input */
    const bool static_scale = km_tensor_given(&args->input_scale);

    kmint_quantize_args quantize = {.size = sizeof quantize,
                                    .input = args->input,
                                    .out = km_sequence_matrix(sequence,
                                                              km_gemm_quantized_dtype(args->weight.dtype), m,
                                                              km_round_up(k, ROW_ALIGNMENT)),
                                    .static_scale = args->input_scale,
                                    .ue8m0 = args->ue8m0};
    quantize.out.shape[1] = k;
    /* Column-major, because the GEMM loads one K block's scales for adjacent rows. */
    if (!static_scale)
        quantize.scales = kmint_transposed(km_sequence_matrix(sequence, KMINT_F32, groups, m));
    KM_TRY(km_sequence_add(sequence, &km_op_quantize_fp8, &quantize));

    const kmint_tensor repeated = {args->input_scale.data, KMINT_F32, 2, {m, groups}, {0, 0}};
    const kmint_gemm_args product = {.size = sizeof product,
                                     .a = quantize.out,
                                     .b = kmint_transposed(args->weight),
                                     .out = args->out,
                                     .bias = args->bias,
                                     .a_scale = static_scale ? repeated : quantize.scales,
                                     .b_scale = args->weight_scale,
                                     .open_shape = args->open_shape,
                                     .b_scale_layout = KMINT_SCALE_LAYOUT_NK,
                                     .activation = args->activation,
                                     .limit = args->limit};
    const int launches = sequence->count;
    KM_TRY(km_sequence_add(sequence, &km_op_gemm, &product));
    if (sequence->count == launches)
        sequence->count = 0; /* there is no product, so nothing needs the codes */
    return KMINT_OK;
}

static kmint_status compose(const void *arguments, km_sequence *sequence) {
    const kmint_linear_args *args = arguments;
    KM_TRY(km_check_operands("linear", operands, args));
    KM_TRY(args->weight_format ? compose_packed(args, sequence) : compose_fp8(args, sequence));
    if (sequence->count > 0) {
        const km_problem product = km_gemm_entry_of(&sequence->calls[sequence->count - 1].problem);
        sequence->entry = entry_around(&product, args->input.dtype, km_tensor_given(&args->input_scale));
    }
    return KMINT_OK;
}

const km_op km_op_linear = {.name = "linear",
                            .fields = fields,
                            .operands = operands,
                            .scalars = scalars,
                            .complete = complete,
                            .expand = expand,
                            .entry_of = entry_of,
                            .compose = compose};
