// The sampler: from a row of logits to a token and its log-probability, with temperature, top-k, top-p and
// min-p. rows/tiles/kernels/sample/distribution.cuh defines the result. Each row's top-k, which only the
// device knows, decides between two ways of computing it.
#define CALLS_REPEATED_STEPS true

#include "rows/tiles/kernels/sample/multi_pass.cuh"
#include "rows/tiles/kernels/sample/single_pass.cuh"

KM_KERNEL(KM_SAMPLE_THREADS, 1) kmint_sample_kernel(KM_PARAMS(km_sample_params) p) {
    if (row_index() >= p.select.rows)
        return;
    Row row(p.select);
    reduction_open();
    row.start();
    if (threadIdx.x == 0)
        read_settings(p);
    sync_block();
    const Draw draw =
        settings(p).top.k <= p.select.top.k ? sample_in_single_pass(p, row) : sample_in_passes(p, row);
    if (draw.token != Draw::NONE)
        write_token(fresh_params(p), row, draw);
}
