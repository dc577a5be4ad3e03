/* The host time of a repeated call, beside the driver's bare launch of the same kernel with the same
 * arguments. */
#include "support/device.h"

#include "base/util.h"
#include "runtime/context.h"
#include "support/timing.h"

#include <stdio.h>

/* A burst fits in the driver's queue, so the host never waits for the GPU. */
enum { BURST = 200, ROUNDS = 101 };

typedef struct bare_launch {
    km_call call;
    CUfunction function;
    CUlaunchConfig config;
    CUlaunchAttribute attributes[2];
} bare_launch;

static kmint_context *context;

static kmint_status call_op(km_op_id op, const void *args) {
    return op == KM_OP_SOFTMAX_TOPK ? kmint_softmax_topk(context, args, bench_stream())
                                    : kmint_gemm(context, args, bench_stream());
}

/* One launch through the plan leaves the packed arguments and the grid in the call. */
static void prepare(km_op_id op, const void *args, bare_launch *bare) {
    const km_plan *plan = NULL;
    BENCH_KMINT(km_op_at(op)->describe(args, &bare->call));
    BENCH_KMINT(km_plan_for_call(context, &bare->call.problem, bench_stream(), &plan));
    BENCH_KMINT(km_plan_launch(plan, &bare->call, bench_stream()));

    const km_block *block = &plan->recipe.block;
    const uint32_t *grid = bare->call.grid, *threads = block->threads;
    unsigned count = 0;
    if (block->cluster > 1)
        bare->attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                                        .value.clusterDim = {block->cluster, 1, 1}};
    if (block->dependent_launch)
        bare->attributes[count++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                .value.programmaticStreamSerializationAllowed = 1};
    bare->function = plan->kernel->function.handle;
    bare->config = (CUlaunchConfig){
        grid[0],        grid[1],          grid[2], threads[0], threads[1], threads[2], block->shared_bytes,
        bench_stream(), bare->attributes, count};
}

static void measure(const char *name, km_op_id op, const void *args) {
    bare_launch bare;
    prepare(op, args, &bare);
    void *arguments[] = {bare.call.params};
    double bare_times[ROUNDS], call_times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        bench_wait();
        double start = km_now();
        for (int i = 0; i < BURST; i++)
            BENCH_CUDA(cuLaunchKernelEx(&bare.config, bare.function, arguments, NULL));
        bare_times[round] = (km_now() - start) * 1e6 / BURST;

        bench_wait();
        start = km_now();
        for (int i = 0; i < BURST; i++)
            BENCH_KMINT(call_op(op, args));
        call_times[round] = (km_now() - start) * 1e6 / BURST;
    }
    const double bare_time = bench_median(bare_times, ROUNDS), call_time = bench_median(call_times, ROUNDS);
    printf("%-36s %8.2f %8.2f %8.2f\n", name, bare_time, call_time, call_time - bare_time);
}

static kmint_tensor matrices(kmint_dtype dtype, int64_t batch, int64_t rows, int64_t columns) {
    void *data = bench_alloc((size_t)(batch * rows * columns) * sizeof(int64_t));
    return batch > 1 ? kmint_matrices(data, dtype, batch, rows, columns)
                     : kmint_matrix(data, dtype, rows, columns);
}

static kmint_gemm_args product(kmint_dtype dtype, int64_t batch, int64_t m, int64_t n, int64_t k) {
    return (kmint_gemm_args){.size = sizeof(kmint_gemm_args),
                             .a = matrices(dtype, batch, m, k),
                             .b = kmint_transposed(matrices(dtype, batch, n, k)),
                             .out = matrices(KMINT_BF16, batch, m, n)};
}

int main(void) {
    context = bench_start();
    printf("%-36s %8s %8s %8s\n", "host microseconds per call", "bare", "kmint", "beyond");

    const kmint_gemm_args decode = product(KMINT_BF16, 1, 16, 4096, 1024);
    measure("gemm 16 x 4096 x 1024", KM_OP_GEMM, &decode);
    /* The same bucket, so that the plan's first tensor maps do not fit and are encoded afresh. */
    const kmint_gemm_args fewer = product(KMINT_BF16, 1, 15, 4096, 1024);
    measure("gemm 15 x 4096 x 1024, after 16", KM_OP_GEMM, &fewer);
    const kmint_gemm_args prefill = product(KMINT_BF16, 1, 1024, 4096, 256);
    measure("gemm 1024 x 4096 x 256", KM_OP_GEMM, &prefill);

    kmint_gemm_args fp8 = product(KMINT_E4M3, 16, 32, 512, 128);
    fp8.a_scale = fp8.b_scale = kmint_vector(bench_random(KMINT_F32, 1, 1), KMINT_F32, 1);
    measure("FP8 gemm 16 x 32 x 512 x 128", KM_OP_GEMM, &fp8);

    const kmint_select_args select = {
        .size = sizeof select,
        .input = kmint_matrix(bench_random(KMINT_F32, 129280, 2), KMINT_F32, 1, 129280),
        .indices = matrices(KMINT_I64, 1, 1, 4),
        .values = matrices(KMINT_F32, 1, 1, 4),
    };
    measure("softmax_topk 1 x 129280, k = 4", KM_OP_SOFTMAX_TOPK, &select);
    bench_wait();
    return 0;
}
