/* The table of the kernel that sums each token's expert outputs. One kernel serves every layer of a dtype. */
#include "base/error.h"
#include "base/util.h"
#include "ops/experts/experts.h"
#include "ops/gemm/matrices.h"

enum { FIELD_DTYPE };

static const km_field fields[] = {[FIELD_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE}, {0}};

static kmint_status complete(km_problem *entry) {
    int32_t *dtype = &entry->field[FIELD_DTYPE];
    *dtype = *dtype ? *dtype : KMINT_BF16;
    if (!(KM_DTYPE_SET(*dtype) & KM_HALF_DTYPES))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "moe: dtype is %s; it must be bf16 or f16",
                       km_dtype_name((kmint_dtype)*dtype));
    return KMINT_OK;
}

static kmint_status describe(const void *arguments, km_call *call) {
    const km_combine_args *args = arguments;
    const km_matrices out = km_as_matrices(&args->out);
    const int64_t blocks_per_token = km_ceil_div(out.columns, KM_COMBINE_THREADS * KM_COMBINE_RUN);
    /* HIP allows under 2^32 threads along a grid's x. */
    if (out.rows * blocks_per_token * KM_COMBINE_THREADS > UINT32_MAX)
        return km_fail(KMINT_ERROR_INVALID,
                       "moe: x is %s; it must have under 2^35 elements, with rows rounded up to 1024",
                       km_shape_text(&args->out).text);
    *(km_combine_params *)call->params = (km_combine_params){
        .rows = args->rows.data,
        .row_stride = args->rows.strides[0],
        .row_of_choice = args->row_of_choice,
        .choices = args->choices,
        .weights = args->weights.data,
        .weights_token_stride = args->weights.strides[0],
        .weights_choice_stride = args->weights.strides[1],
        .out = out.view.data,
        .out_token_stride = out.view.row_stride,
        .out_column_stride = out.view.column_stride,
        .out_aligned = km_rows_aligned(out, 2) && out.columns % KM_COMBINE_RUN == 0,
        .scale = args->scale,
        .k = (int)args->weights.shape[1],
        .columns = (int)out.columns,
        .blocks_per_token = (unsigned)blocks_per_token,
    };
    call->grid[0] = (uint32_t)(out.rows * blocks_per_token);
    call->empty = call->grid[0] == 0;
    call->problem = (km_problem){KM_OP_MOE_COMBINE, {[FIELD_DTYPE] = args->out.dtype}};
    return KMINT_OK;
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    *recipe = (km_recipe){
        .template_name = "experts/combine.cuh",
        .entry = "kmint_moe_combine",
        .constants = {{"OUT_DTYPE", problem->field[FIELD_DTYPE]}},
        .block = {.threads = {KM_COMBINE_THREADS, 1, 1}, .dependent_launch = arch->dependent_launch}};
    return KMINT_OK;
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)recipe;
    (void)capacity;
    call->grid[1] = call->grid[2] = 1;
}

const km_op km_op_moe_combine = {.name = "moe_combine",
                                 .fields = fields,
                                 .complete = complete,
                                 .expand = km_expand_as_is,
                                 .entry_of = km_entry_as_is,
                                 .describe = describe,
                                 .choose = choose,
                                 .pack = pack};
