// The kernel that only sorts a layer's choices. It has no constants.
#include "experts/sort.cuh"

KM_KERNEL(KM_SORT_MOST_THREADS, 1) kmint_moe_sort(KM_PARAMS(km_sort_params) p) {
    sort_choices(p, blockIdx.x);
}
