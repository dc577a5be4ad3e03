/* The recipes and grids of the two kernels that prepare a mask, which are in templates/attention/mask/. */
#include "ops/attention/attention.h"

#include "attention/params.h"

enum { SPANS_THREADS = 128, ORDER_THREADS = 1024, SORTERS = 256 };

int64_t km_attention_mask_constant(const int32_t *field) {
    return field[KM_ATTENTION_MASK_DTYPE] == KMINT_BOOL ? KM_MASK_BOOL : field[KM_ATTENTION_MASK_DTYPE];
}

void km_attention_choose_mask(const int32_t *field, const km_arch *arch, km_recipe *recipe) {
    if (field[KM_ATTENTION_KERNEL] == KM_ATTENTION_SPANS)
        *recipe = (km_recipe){
            .template_name = "attention/mask/spans.cuh",
            .entry = "attention_spans",
            .constants = {{"MASK_DTYPE", km_attention_mask_constant(field)}, {"THREADS", SPANS_THREADS}},
            .block = {.threads = {SPANS_THREADS, 1, 1},
                      .shared_bytes = (uint32_t)(SPANS_THREADS / arch->warp) * sizeof(uint32_t)}};
    else
        *recipe = (km_recipe){.template_name = "attention/mask/order.cuh",
                              .entry = "attention_order",
                              .constants = {{"THREADS", ORDER_THREADS}, {"SORTERS", SORTERS}},
                              .block = {.threads = {ORDER_THREADS, 1, 1},
                                        .shared_bytes = sizeof(uint32_t[KM_MASK_PHASES][SORTERS + 1])}};
    recipe->block.dependent_launch = arch->dependent_launch;
}

void km_attention_pack_mask(km_call *call) {
    const km_attention_mask *mask = &((const km_attention_params *)call->params)->mask;
    const bool takes_rows = call->problem.field[KM_ATTENTION_KERNEL] == KM_ATTENTION_SPANS;
    call->grid[0] = (uint32_t)(mask->batch * mask->heads * (takes_rows ? mask->queries : 1));
    call->grid[1] = call->grid[2] = 1;
}
