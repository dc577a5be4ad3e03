/* The host time of first calls, which compile or hit the disk and then load and launch.
 *
 * Run it twice with KMINT_CACHE naming a new folder: the first run times compiles, the second hits. */
#include "support/device.h"

#include "base/util.h"
#include "support/timing.h"

#include <stdio.h>

enum { MOST_CALLS = 64, BUFFER_BYTES = 256 << 20 };

typedef struct samples {
    double milliseconds[MOST_CALLS];
    int count;
} samples;

static kmint_context *context;
static samples compiles, hits;
static void *a, *b, *out;

/* Files the time since `start` by what the call did. One that shared an earlier kernel did neither. */
static void note(double start) {
    const double milliseconds = 1e3 * (km_now() - start);
    static kmint_stats before;
    kmint_stats after = {.size = sizeof after};
    BENCH_KMINT(kmint_get_stats(context, &after));
    samples *kind = after.compiled > before.compiled ? &compiles : &hits;
    if (after.loaded > before.loaded)
        kind->milliseconds[kind->count++] = milliseconds;
    before = after;
    BENCH_CUDA(cuCtxSynchronize());
}

static void multiply(kmint_dtype dtype, int64_t batch, int64_t m, int64_t n, int64_t k) {
    kmint_gemm_args args = {.size = sizeof args,
                            .a = kmint_matrices(a, dtype, batch, m, k),
                            .b = kmint_transposed(kmint_matrices(b, dtype, batch, n, k)),
                            .out = kmint_matrices(out, KMINT_BF16, batch, m, n)};
    if (dtype == KMINT_E4M3)
        args.a_scale = args.b_scale = kmint_vector(a, KMINT_F32, 1);
    const double start = km_now();
    BENCH_KMINT(kmint_gemm(context, &args, NULL));
    note(start);
}

static void select_best(int64_t columns, int64_t k) {
    const kmint_select_args args = {.size = sizeof args,
                                    .input = kmint_matrix(a, KMINT_F32, 8, columns),
                                    .indices = kmint_matrix(b, KMINT_I64, 8, k),
                                    .values = kmint_matrix(out, KMINT_F32, 8, k)};
    const double start = km_now();
    BENCH_KMINT(kmint_softmax_topk(context, &args, NULL));
    note(start);
}

static void report(const char *name, samples *of) {
    if (of->count == 0)
        return;
    const double first = of->milliseconds[0], median = bench_median(of->milliseconds, of->count);
    printf("%d %s, with load and launch: median %.3f ms, slowest %.3f ms, the process's first %.3f ms\n",
           of->count, name, median, of->milliseconds[of->count - 1], first);
}

int main(void) {
    /* Not bench_start, whose own kernels would open the cache ahead of the first timed call. */
    CUcontext primary;
    BENCH_CUDA(cuInit(0));
    BENCH_CUDA(cuDevicePrimaryCtxRetain(&primary, 0));
    BENCH_CUDA(cuCtxSetCurrent(primary));
    BENCH_KMINT(kmint_create(NULL, &context));
    a = bench_alloc(BUFFER_BYTES);
    b = bench_alloc(BUFFER_BYTES);
    out = bench_alloc(BUFFER_BYTES);

    static const int64_t layers[][2] = {{4096, 4096}, {6144, 4096}, {28672, 4096}, {4096, 14336}};
    static const int64_t rows[] = {1, 64, 256, 4096};
    for (size_t i = 0; i < KM_COUNT(layers); i++)
        for (size_t j = 0; j < KM_COUNT(rows); j++)
            multiply(KMINT_BF16, 1, rows[j], layers[i][0], layers[i][1]);
    multiply(KMINT_E4M3, 16, 1, 512, 128);
    multiply(KMINT_E4M3, 16, 256, 128, 512);
    select_best(129280, 1);
    select_best(129280, 4);

    report("compiles", &compiles);
    report("disk hits", &hits);
    kmint_destroy(context);
    return 0;
}
