/* The table of the op that packs a 4-bit weight. One kernel serves every size of a format and a group. */
#include "base/error.h"
#include "base/util.h"
#include "ops/gemm/matrices.h"

#include <inttypes.h>

enum { FORMAT, GROUP };

static const km_field fields[] = {
    [FORMAT] = {"weight_format", KM_FIELD_CHOICE, .choices = km_weight_formats},
    [GROUP] = {"group", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},
    {0},
};

static const km_operand operands[] = {
    KM_OPERAND(kmint_pack_weight_args, codes, 2, 3, KM_READ, .dtypes = KM_DTYPE_SET(KMINT_U8)),
    KM_OPERAND(kmint_pack_weight_args, scales, 2, 3, KM_READ),
    KM_OPERAND(kmint_pack_weight_args, zeros, 2, 3, KM_READ | KM_OPTIONAL, .dtypes = KM_DTYPE_SET(KMINT_U8)),
    KM_OPERAND(kmint_pack_weight_args, out, 2, 3, KM_WRITTEN),
    {0},
};

static const km_scalar scalars[] = {KM_INTEGER(kmint_pack_weight_args, format), {0}};

static kmint_status complete(km_problem *entry) {
    km_packing packing = {entry->field[FORMAT], entry->field[GROUP]};
    if (!packing.format)
        return km_fail(KMINT_ERROR_INVALID, "pack_weight: weight_format is missing");
    KM_TRY(km_check_packing("pack_weight", &packing, KM_LARGEST_PACKED_K));
    *entry = km_pack_weight_entry(packing);
    return KMINT_OK;
}

static kmint_status check_scales(const kmint_pack_weight_args *args, km_packing packing) {
    const char *format = km_weight_formats[packing.format];
    const kmint_dtype dtype = args->scales.dtype;
    const kmint_dtype of_fp4 = packing.format == KMINT_WEIGHT_MXFP4 ? KMINT_U8 : KMINT_E4M3;
    if (km_is_int4(packing) ? !(KM_DTYPE_SET(dtype) & KM_HALF_DTYPES) : dtype != of_fp4)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "pack_weight: scales is %s; for %s it must be %s",
                       km_dtype_name(dtype), format,
                       km_is_int4(packing) ? "bf16 or f16" : km_dtype_name(of_fp4));
    const bool has_zeros = km_tensor_given(&args->zeros);
    if (has_zeros != (packing.format == KMINT_WEIGHT_INT4_ZEROS))
        return km_fail(KMINT_ERROR_INVALID, "pack_weight: zeros is %s; the format %s has %szero points",
                       has_zeros ? "given" : "missing", format, has_zeros ? "no " : "");
    const km_matrices scales = km_as_matrices(&args->scales), zeros = km_as_matrices(&args->zeros);
    if (has_zeros &&
        (zeros.batch != scales.batch || zeros.rows != scales.rows || zeros.columns != scales.columns))
        return km_fail(KMINT_ERROR_INVALID, "pack_weight: scales is %s but zeros is %s; they must match",
                       km_shape_text(&args->scales).text, km_shape_text(&args->zeros).text);
    return KMINT_OK;
}

static kmint_status describe(const void *arguments, km_call *call) {
    const kmint_pack_weight_args *args = arguments;
    KM_TRY(km_check_operands("pack_weight", operands, args));
    const km_matrices codes = km_as_matrices(&args->codes), scales = km_as_matrices(&args->scales);
    const km_matrices out = km_as_matrices(&args->out);
    const int64_t k = 2 * codes.columns;
    if (!args->format)
        return km_fail(KMINT_ERROR_INVALID, "pack_weight: format is missing");
    if (scales.batch != codes.batch || out.batch != codes.batch || scales.rows != codes.rows ||
        !scales.columns || k % scales.columns)
        return km_fail(
            KMINT_ERROR_INVALID,
            "pack_weight: codes is %s, scales is %s and out is %s; they must be [..., N, K / 2] and [..., N, "
            "groups], with whole groups in K and the same experts in all",
            km_shape_text(&args->codes).text, km_shape_text(&args->scales).text,
            km_shape_text(&args->out).text);
    km_packing packing = {(int)args->format, (int)km_min(k / scales.columns, INT32_MAX)};
    KM_TRY(km_check_packing("pack_weight", &packing, k));
    KM_TRY(check_scales(args, packing));
    KM_TRY(km_check_packed_tensor("pack_weight", "out", &args->out, packing, codes.rows, k));
    /* HIP allows under 2^32 threads along a grid's x. */
    const int64_t octets = out.rows / 8;
    if (out.batch * octets > UINT32_MAX / KM_PACK_THREADS)
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       "pack_weight: codes is %s; it must have under 2^27 rows in all",
                       km_shape_text(&args->codes).text);

    *(km_pack_params *)call->params = (km_pack_params){
        .codes = codes.view,
        .scales = scales.view,
        .zeros = km_as_matrices(&args->zeros).view,
        .out = {out.view.data, out.view.batch_stride, 8 * out.columns, 1},
        .n = (int)codes.rows,
        .k = (int)k,
        .octet_bytes = (int)(8 * out.columns),
        .octets = (unsigned)octets,
    };
    call->grid[0] = (uint32_t)(out.batch * octets);
    call->empty = call->grid[0] == 0;
    call->problem = km_pack_weight_entry(packing);
    return KMINT_OK;
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    (void)arch;
    *recipe = (km_recipe){.template_name = "gemm/formats/pack.cuh",
                          .entry = "kmint_pack_weight_kernel",
                          .block = {.threads = {KM_PACK_THREADS, 1, 1}}};
    km_gemm_define_packing(recipe, (km_packing){problem->field[FORMAT], problem->field[GROUP]});
    return KMINT_OK;
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)recipe;
    (void)capacity;
    call->grid[1] = call->grid[2] = 1;
    call->tensor_map_count = 0;
}

const km_op km_op_pack_weight = {.name = "pack_weight",
                                 .fields = fields,
                                 .operands = operands,
                                 .scalars = scalars,
                                 .complete = complete,
                                 .expand = km_expand_as_is,
                                 .entry_of = km_entry_as_is,
                                 .describe = describe,
                                 .choose = choose,
                                 .pack = pack};
