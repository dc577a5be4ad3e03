/* The runtime on a real driver: graph capture, users' kernels, threads and device contexts. */
#include "support/gpu.h"
#include "support/numbers.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { M = 5, N = 96, K = 128, COUNT = 1000 };

/* A product of small integers, which is exact, and the argmax of its rows. */
typedef struct layer {
    uint16_t x[M * K], weight[N * K];
    kmint_gemm_args gemm;
    kmint_select_args argmax;
} layer;

static void make_layer(layer *made, uint64_t seed) {
    for (size_t i = 0; i < M * K; i++)
        km_put(made->x, KMINT_BF16, i, (double)km_random_between(&seed, -3, 3));
    for (size_t i = 0; i < N * K; i++)
        km_put(made->weight, KMINT_BF16, i, (double)km_random_between(&seed, -3, 3));
    made->gemm = (kmint_gemm_args){
        .size = sizeof made->gemm,
        .a = kmint_matrix(km_gpu_copy_of(made->x, sizeof made->x), KMINT_BF16, M, K),
        .b = kmint_transposed(
            kmint_matrix(km_gpu_copy_of(made->weight, sizeof made->weight), KMINT_BF16, N, K)),
        .out = kmint_matrix(km_gpu_alloc(sizeof(float[M][N])), KMINT_F32, M, N),
    };
    made->argmax =
        (kmint_select_args){.size = sizeof made->argmax,
                            .input = made->gemm.out,
                            .indices = kmint_vector(km_gpu_alloc(sizeof(int64_t[M])), KMINT_I64, M)};
}

/* Checks the results, and poisons them again. */
static void check_layer(const layer *checked) {
    float out[M][N];
    int64_t indices[M];
    km_gpu_download(out, checked->gemm.out.data, sizeof out);
    km_gpu_download(indices, checked->argmax.indices.data, sizeof indices);
    for (size_t row = 0; row < M; row++) {
        size_t best = 0;
        for (size_t column = 0; column < N; column++) {
            double sum = 0;
            for (size_t i = 0; i < K; i++)
                sum += km_get(checked->x, KMINT_BF16, row * K + i) *
                       km_get(checked->weight, KMINT_BF16, column * K + i);
            cr_assert_eq(out[row][column], sum, "[%zu, %zu] is %g, not %g", row, column, out[row][column],
                         sum);
            best = sum > out[row][best] ? column : best;
        }
        cr_assert_eq(indices[row], (int64_t)best);
    }
    km_gpu_check_guards(checked->gemm.out.data);
    km_gpu_fill(checked->gemm.out.data, KM_POISON, sizeof out);
    km_gpu_fill(checked->argmax.indices.data, KM_POISON, sizeof indices);
}

Test(runtime, first_calls_work_inside_a_capture_cold_and_warm) {
    km_gpu_start();
    static layer tested, elsewhere;
    make_layer(&tested, 1);
    make_layer(&elsewhere, 2);
    void *stream = km_gpu_stream();
    for (int warm = 0; warm <= 1; warm++) {
        kmint_context *context = km_test_context();
        km_gpu_capture_begin(stream);
        KM_ASSERT_OK(kmint_gemm(context, &tested.gemm, stream));
        KM_ASSERT_OK(kmint_argmax(context, &tested.argmax, stream));
        void *graph = km_gpu_capture_end(stream);

        const kmint_stats stats = km_test_stats(context);
        cr_assert_eq(stats.compiled, warm ? 0 : 2);
        cr_assert_eq(stats.cache_hits, warm ? 2 : 0);
        for (int replay = 0; replay < 2; replay++) {
            km_gpu_graph_launch(graph, stream);
            check_layer(&tested);
        }
        KM_ASSERT_OK(kmint_gemm(context, &elsewhere.gemm, stream));
        KM_ASSERT_OK(kmint_argmax(context, &elsewhere.argmax, stream));
        check_layer(&elsewhere);
        KM_CUDA(cuGraphExecDestroy, graph);
        kmint_destroy(context);
    }
}

Test(runtime, a_moved_tensor_map_equals_one_encoded_afresh) {
    km_gpu_start();
    if (km_gpu_device()->arch->version < 90)
        cr_skip_test("needs Hopper or later");
    char *const buffers[] = {km_gpu_alloc(1 << 12), km_gpu_alloc(1 << 20), km_gpu_alloc(64 << 20)};
    uint64_t seed = 1;
    for (int trial = 0; trial < 2000; trial++) {
        km_tensor_map map = {.element_bytes = 2,
                             .promotion_bytes = 128,
                             .rank = 4,
                             .sizes = {64, UINT64_C(1) << km_random_between(&seed, 0, 14), 4, 1},
                             .strides = {16 * (uint64_t)km_random_between(&seed, 32, 48), 128, 16},
                             .box = {64, 8, 2, 1},
                             .swizzle_bytes = 128};
        _Alignas(64) unsigned char moved[KM_TENSOR_MAP_BYTES] = {0}, fresh[KM_TENSOR_MAP_BYTES] = {0};
        map.base = buffers[trial % 3] + 16 * km_random_between(&seed, 0, 255);
        KM_ASSERT_OK(km_cuda.encode_tensor_map(&map, moved));
        map.base = buffers[trial / 3 % 3] + 16 * km_random_between(&seed, 0, 255);
        KM_ASSERT_OK(km_cuda.move_tensor_map(moved, map.base));
        KM_ASSERT_OK(km_cuda.encode_tensor_map(&map, fresh));
        for (int i = 0; i < KM_TENSOR_MAP_BYTES; i++)
            if (moved[i] != fresh[i])
                cr_assert_fail("trial %d: byte %d is %#x, not %#x", trial, i, moved[i], fresh[i]);
    }
}

/* out[i] = FACTOR * i + offset, by way of the far end of 64 KiB of shared memory. */
static const kmint_kernel_source ramp = {
    .size = sizeof ramp,
    .name = "ramp",
    .text = "#include \"lib/times.h\"\n"
            "extern \"C\" __global__ void ramp(int *out, int count, int offset) {\n"
            "    extern __shared__ volatile int staged[];\n"
            "    const int i = blockIdx.x * blockDim.x + threadIdx.x;\n"
            "    staged[16383 - threadIdx.x] = times(i) + offset;\n"
            "    if (i < count) out[i] = staged[16383 - threadIdx.x];\n"
            "}\n",
    .constants = (const kmint_constant[]){{"FACTOR", -3}},
    .constant_count = 1,
    .headers = (const kmint_header[]){{"lib/times.h", "__device__ int times(int x) { return FACTOR * x; }"}},
    .header_count = 1,
};

typedef struct job {
    kmint_context *context;
    void *stream;
    void *out;
    int offset;
    kmint_status status;
} job;

static void *run_ramp(void *argument) {
    job *run = argument;
    int count = COUNT;
    void *arguments[] = {&run->out, &count, &run->offset};
    const kmint_launch_args launch = {
        .size = sizeof launch, .grid = {8}, .block = {128}, .shared_bytes = 65536, .arguments = arguments};
    const kmint_kernel *kernel;
    run->status = kmint_kernel_load(run->context, &ramp, &kernel);
    if (run->status == KMINT_OK)
        run->status = kmint_kernel_launch(kernel, &launch, run->stream);
    return NULL;
}

static void check_ramp(const job *run) {
    KM_ASSERT_OK(run->status);
    int out[COUNT], wanted[COUNT];
    for (int i = 0; i < COUNT; i++)
        wanted[i] = -3 * i + run->offset;
    km_gpu_download(out, run->out, sizeof out);
    cr_assert_arr_eq(out, wanted, sizeof out);
    km_gpu_free(run->out);
}

static job new_job(kmint_context *context, int offset) {
    return (job){context, km_gpu_stream(), km_gpu_alloc(sizeof(int[COUNT])), offset, KMINT_ERROR_INVALID};
}

Test(runtime, a_users_kernel_runs_in_a_capture_and_on_new_threads) {
    km_gpu_start();
    kmint_context *context = km_test_context();

    job captured = new_job(context, 7);
    km_gpu_capture_begin(captured.stream);
    run_ramp(&captured);
    km_gpu_graph_launch(km_gpu_capture_end(captured.stream), captured.stream);
    check_ramp(&captured);

    job jobs[4];
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        jobs[i] = new_job(context, i);
    for (int i = 0; i < 4; i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, run_ramp, &jobs[i]), 0);
    for (int i = 0; i < 4; i++) {
        pthread_join(threads[i], NULL);
        check_ramp(&jobs[i]);
    }
    cr_assert_eq(km_test_stats(context).loaded, 1);
}

static void run_and_check(kmint_context *context, uint64_t loaded) {
    job run = new_job(context, (int)loaded);
    run_ramp(&run);
    check_ramp(&run);
    cr_assert_eq(km_test_stats(context).loaded, loaded);
}

Test(runtime, device_contexts_may_come_and_go) {
    km_gpu_start();
    kmint_context *context = km_test_context();
    run_and_check(context, 1);

    void *second = NULL;
    KM_CUDA(cuCtxCreate_v2, &second, 0, 0);
    run_and_check(context, 2);
    KM_CUDA(cuCtxDestroy_v2, second);
    run_and_check(context, 2);

    void *primary = NULL;
    KM_CUDA(cuDevicePrimaryCtxReset_v2, 0);
    KM_CUDA(cuDevicePrimaryCtxRetain, &primary, 0);
    KM_CUDA(cuCtxSetCurrent, primary);
    run_and_check(context, 3);

    cr_assert_eq(km_test_stats(context).compiled, 1);
    kmint_destroy(context);
    km_gpu_wait();
}
