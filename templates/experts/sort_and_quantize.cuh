// Sorts a layer's choices and quantises its tokens in one launch. The two do not depend on each other, and
// with few tokens either takes little more than its launch. The constants are the quantiser's, in
// rows/teams/results.cuh.
#include "experts/sort.cuh"
#include "rows/teams/quantize.cuh"

KM_KERNEL(MOST_THREADS, 1) kmint_moe_sort_and_quantize(KM_PARAMS(km_sort_and_quantize_params) p) {
    if (blockIdx.x < p.quantizing_blocks)
        quantize_rows(p.quantize);
    else
        sort_choices(p.sort, blockIdx.x - p.quantizing_blocks);
}
