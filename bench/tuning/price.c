/* The library's own cost model, as a shared object for fit.py. */
#include "trial.h"

/* Prices `count` lines of a file of measurements, with the constants in the order of KM_COST_CONSTANTS. */
KMINT_API kmint_status tuning_price(const km_cost_model *model, const char *const *lines, int count,
                                    double *times);

kmint_status tuning_price(const km_cost_model *model, const char *const *lines, int count, double *times) {
    const km_arch *arch = NULL;
    const kmint_status status = km_arch_find("sm_90a", &arch);
    for (int i = 0; status == KMINT_OK && i < count; i++) {
        const char *text = lines[i];
        const km_gemm_shape shape = tuning_shape(&text);
        const km_tiling tiling = tuning_tiling(&text);
        times[i] = km_tiling_cost(model, &tiling, &shape, arch);
    }
    return status;
}
