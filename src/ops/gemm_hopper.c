#include "base/error.h"
#include "ops/gemm.h"

kmint_status km_gemm_choose_hopper(const km_gemm_shape *shape, const km_arch *arch, km_recipe *recipe) {
    return km_gemm_choose_portable(shape, arch, recipe);
}
