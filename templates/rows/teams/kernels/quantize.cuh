// The FP8 quantiser. Its constants are those of rows/teams/results.cuh.
#include "rows/teams/quantize.cuh"

KM_KERNEL(MOST_THREADS, 1) kmint_quantize_fp8_kernel(KM_PARAMS(km_layer_params) p) {
    quantize_rows(p);
}
