#include "base/error.h"
#include "ops/gemm.h"

kmint_status km_gemm_choose_portable(const km_gemm_shape *shape, const km_arch *arch, km_recipe *recipe) {
    (void)shape;
    (void)recipe;
    return km_fail(KMINT_ERROR_UNSUPPORTED, "gemm: there is no kernel for %s yet", arch->name);
}
