/* Which products take templates/gemm/portable/tiny.cuh, and its recipe. */
#include "base/dtype.h"
#include "base/util.h"
#include "ops/gemm/gemm.h"

#include <string.h>

/* The largest N and K. TMA and cp.async keep tiles ahead for aligned operands, unless M is tiny too. */
enum { LARGEST = 32, LARGEST_ALIGNED = 16 };

/* With fewer rows in the whole batch, even tiles take no longer than a launch. */
enum { FEWEST_ROWS = 4096 };

bool km_gemm_may_be_tiny(const km_gemm_shape *shape) {
    return shape->n <= LARGEST && shape->k <= LARGEST && km_dtype_is_float(shape->a) && !shape->grouped &&
           !shape->activation && !shape->packing.format;
}

bool km_gemm_is_tiny(const km_gemm_shape *exact) {
    return km_gemm_may_be_tiny(exact) && exact->batch * exact->m >= FEWEST_ROWS &&
           (exact->unaligned || km_max(exact->m, km_max(exact->n, exact->k)) <= LARGEST_ALIGNED);
}

typedef struct state {
    km_gemm_packer pack;
    int warp;
} state;

static void pack(const km_recipe *recipe, int sms, km_call *call) {
    (void)sms;
    state chosen;
    memcpy(&chosen, recipe->state, sizeof chosen);
    km_gemm_params *params = km_gemm_params_of(call);
    km_gemm_schedule_dense(params, chosen.warp * 4 / KM_TINY_FRAGMENT_N, KM_TINY_FRAGMENT_N, true);
    km_spread_blocks(km_ceil_div(params->tiles, KM_TINY_THREADS / chosen.warp), call);
}

void km_gemm_choose_tiny(const km_gemm_shape *shape, const km_arch *arch, km_recipe *recipe) {
    recipe->template_name = "gemm/portable/tiny.cuh";
    recipe->entry = "gemm_tiny";
    km_gemm_define_shape(recipe, shape);
    km_gemm_define(recipe, "USES_MFMA", arch->vendor == KM_AMD);
    recipe->block =
        (km_block){.threads = {KM_TINY_THREADS, 1, 1}, .dependent_launch = arch->dependent_launch};
    memcpy(recipe->state, &(state){pack, arch->warp}, sizeof(state));
}
