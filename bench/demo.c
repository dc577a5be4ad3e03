/* The GPU half of scripts/demo: runs a manifest's products and selections on an NVIDIA GPU, compares them
 * with FP64 on the host, and prints their times. It needs only the driver. Exit status 3 means that there is
 * no GPU.
 *
 * Every operand is a run of one pool of random values, which repeats to fill the GPU's buffer. A timed graph
 * moves the large operand through that buffer, so that it does not stay in the L2 cache. */
#include "base/dtype.h"
#include "base/util.h"
#include "manifest/manifest.h"
#include "ops/gemm/gemm.h"
#include "ops/rows/tiles/tiles.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { POOL_BYTES = 4 * 1000003, CALLS = 20, REPLAYS = 5, SAMPLES = 1024, NO_GPU = 3 };
static const size_t input_bytes = (size_t)5 << 28, output_bytes = (size_t)1 << 29;

static kmint_context *context;
static void *driver, *stream;
static char *input, *output, *indices, *scale;
static unsigned char pool[POOL_BYTES];

static void require(bool condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "demo: %s\n", what);
        exit(1);
    }
}

#define CUDA(name, ...)                                                                                      \
    require(((int (*)())(uintptr_t)dlsym(driver, #name))(__VA_ARGS__) == 0, #name " failed")

/* For the finite values of f32, bf16 and e4m3. */
static double value_at(const void *array, kmint_dtype dtype, int64_t index) {
    const int bytes = km_dtype_bytes(dtype);
    uint32_t bits = 0;
    memcpy((char *)&bits + 4 - bytes, (const char *)array + index * bytes, (size_t)bytes);
    if (dtype == KMINT_E4M3) /* into FP32's fields, whose bias is 120 more */
        bits = (bits & 0x80000000) | (bits & 0x7F000000) >> 4;
    float value;
    memcpy(&value, &bits, sizeof value);
    return dtype == KMINT_E4M3 ? value * 0x1p120 : value;
}

static double input_at(kmint_dtype dtype, int64_t index) {
    return value_at(pool, dtype, index % (POOL_BYTES / km_max(km_dtype_bytes(dtype), 1)));
}

static void fill_input(kmint_dtype dtype) {
    const size_t bytes = (size_t)km_dtype_bytes(dtype);
    for (size_t at = 0; at < POOL_BYTES; at += bytes) {
        const float value = (float)((drand48() + drand48() + drand48() - 1.5) * 6);
        memcpy(pool + at, (const char *)&value + 4 - bytes, bytes); /* bf16 is FP32's upper half */
        if (dtype == KMINT_E4M3)
            pool[at] = (unsigned char)(lrand48() & 0xBF); /* below 2, and never NaN */
    }
    for (size_t at = 0; at + POOL_BYTES <= input_bytes; at += POOL_BYTES)
        CUDA(cuMemcpyHtoD_v2, input + at, pool, (size_t)POOL_BYTES);
    CUDA(cuStreamSynchronize, NULL);
}

static void download(void *host, const char *device, size_t bytes) {
    CUDA(cuStreamSynchronize, stream);
    CUDA(cuMemcpyDtoH_v2, host, device, bytes);
}

typedef struct demo_call {
    km_op_id op;
    kmint_gemm_args gemm;
    kmint_select_args select;
    size_t large_bytes; /* of the weight, or of the logits */
} demo_call;

static void launch(demo_call call, size_t copy) {
    const size_t step = (size_t)km_max(km_round_up((int64_t)call.large_bytes, 256), 256);
    call.gemm.b.data = call.select.input.data = input + copy % ((input_bytes - POOL_BYTES) / step) * step;
    const kmint_status status = call.op == KM_OP_ARGMAX ? kmint_argmax(context, &call.select, stream)
                                : call.op == KM_OP_SOFTMAX_TOPK
                                    ? kmint_softmax_topk(context, &call.select, stream)
                                    : kmint_gemm(context, &call.gemm, stream);
    require(status == KMINT_OK, kmint_last_error());
}

static double microseconds(const demo_call *call) {
    /* Small operands need more calls to outgrow the L2 cache. */
    const size_t calls =
        (size_t)km_min(km_max(CALLS, (int64_t)(((size_t)128 << 20) / call->large_bytes)), 256);
    void *graph = NULL, *runnable = NULL;
    CUDA(cuStreamBeginCapture_v2, stream, 0);
    for (size_t i = 0; i < calls; i++)
        launch(*call, i);
    CUDA(cuStreamEndCapture, stream, &graph);
    CUDA(cuGraphInstantiateWithFlags, &runnable, graph, 0ULL);
    double best = INFINITY;
    for (int i = 0; i < REPLAYS; i++) {
        const double start = km_now();
        CUDA(cuGraphLaunch, runnable, stream);
        CUDA(cuStreamSynchronize, stream);
        best = fmin(best, km_now() - start);
    }
    CUDA(cuGraphExecDestroy, runnable);
    CUDA(cuGraphDestroy, graph);
    return best * 1e6 / (double)calls;
}

/* The worst of some random elements' errors, as a share of what docs/numerics.md allows. */
static double product_error(const km_gemm_shape *s, int64_t a_start) {
    const double per_term = km_dtype_is_fp8(s->a) ? 1e-3 : (double)(s->k + 1) * 0x1p-23;
    double worst = 0;
    for (int i = 0; i < SAMPLES; i++) {
        const int64_t batch = lrand48() % s->batch, row = lrand48() % s->m, column = lrand48() % s->n;
        double sum = 0, magnitude = 0;
        for (int64_t k = 0; k < s->k; k++) {
            const double term = input_at(s->a, a_start + (batch * s->m + row) * s->k + k) *
                                input_at(s->a, (batch * s->n + column) * s->k + k);
            sum += term;
            magnitude += fabs(term);
        }
        uint16_t found;
        download(&found, output + 2 * ((batch * s->m + row) * s->n + column), sizeof found);
        const double error =
            fabs(value_at(&found, KMINT_BF16, 0) - sum) / (per_term * magnitude + fabs(sum) * 0x1p-8);
        worst = isnan(error) ? INFINITY : fmax(worst, error);
    }
    return worst;
}

static double run_product(const km_problem *entry, int64_t m, demo_call *call) {
    km_gemm_shape s = km_gemm_shape_of(entry);
    s.m = m;
    const int64_t a_start = 4096, bytes = km_dtype_bytes(s.a);
    call->gemm = (kmint_gemm_args){.size = sizeof call->gemm,
                                   .a = kmint_matrices(input + a_start * bytes, s.a, s.batch, m, s.k),
                                   .b = kmint_transposed(kmint_matrices(input, s.a, s.batch, s.n, s.k)),
                                   .out = kmint_matrices(output, KMINT_BF16, s.batch, m, s.n)};
    if (km_dtype_is_fp8(s.a))
        call->gemm.a_scale = call->gemm.b_scale = kmint_vector(scale, KMINT_F32, 1);
    call->large_bytes = (size_t)(s.batch * s.n * s.k * bytes);
    launch(*call, 0);
    return product_error(&s, a_start);
}

/* The best column of a row that ranks below `above`, a column or -1. Equal values rank by column. */
static int64_t next_best(int64_t start, int64_t columns, int64_t above) {
    const double limit = above < 0 ? INFINITY : input_at(KMINT_F32, start + above);
    double most = -INFINITY;
    int64_t best = -1;
    for (int64_t i = 0; i < columns; i++) {
        const double value = input_at(KMINT_F32, start + i);
        if (value > most && (value < limit || (value == limit && i > above))) {
            most = value;
            best = i;
        }
    }
    return best;
}

static double run_selection(const km_problem *entry, int64_t rows, demo_call *call) {
    const int64_t columns = entry->field[KM_TILES_COLUMNS], k = km_max(entry->field[KM_TILES_K], 1);
    const bool softmax = entry->op == KM_OP_SOFTMAX_TOPK;
    call->select =
        (kmint_select_args){.size = sizeof call->select,
                            .input = kmint_matrix(input, KMINT_F32, rows, columns),
                            .indices = softmax ? kmint_matrix(indices, KMINT_I64, rows, k)
                                               : kmint_vector(indices, KMINT_I64, rows),
                            .values = softmax ? kmint_matrix(output, KMINT_F32, rows, k) : (kmint_tensor){0}};
    call->large_bytes = (size_t)(4 * rows * columns);
    launch(*call, 0);

    double worst = 0;
    for (int64_t row = 0; row < rows; row++) {
        double total = 0;
        for (int64_t i = 0; softmax && i < columns; i++)
            total += exp(input_at(KMINT_F32, row * columns + i));
        for (int64_t i = 0, best = -1, index; i < k; i++) {
            float found;
            best = next_best(row * columns, columns, best);
            download(&index, indices + 8 * (row * k + i), sizeof index);
            download(&found, output + 4 * (row * k + i), sizeof found);
            const double error =
                softmax ? fabs(found * total / exp(input_at(KMINT_F32, row * columns + best)) - 1) / 1e-5 : 0;
            worst = index != best || isnan(error) ? INFINITY : fmax(worst, error);
        }
    }
    return worst;
}

static bool run_entry(const km_problem *entry) {
    static kmint_dtype filled;
    const bool product = entry->op == KM_OP_GEMM || entry->op == KM_OP_BMM_FP8;
    const kmint_dtype dtype = (kmint_dtype)entry->field[product ? KM_GEMM_DTYPE : KM_TILES_DTYPE];
    if (dtype != filled)
        fill_input(filled = dtype);
    km_buffer text = {0};
    km_problem_print(entry, &text);
    printf("%s\n", km_buffer_text(&text));
    km_buffer_free(&text);

    static const int64_t tokens[] = {1, 64, 1024};
    bool right = true;
    for (size_t i = 0; i < KM_COUNT(tokens) - !product; i++) {
        demo_call call = {.op = (km_op_id)entry->op};
        CUDA(cuMemsetD8Async, output, 0xFF, output_bytes, stream); /* NaN */
        const double error = (product ? run_product : run_selection)(entry, tokens[i], &call);
        printf("  %4" PRId64 " %-6s %9.1f us   %s (error %.2f of the bound)\n", tokens[i],
               i ? "tokens" : "token", microseconds(&call), error <= 1 ? "agrees with FP64" : "WRONG", error);
        right &= error <= 1;
    }
    return right;
}

int main(int argc, char **argv) {
    require(argc == 2, "usage: bench_demo cache/demo.json");
    km_workload workload = {0};
    const bool ready =
        km_manifest_read(argv[1], &workload) == KMINT_OK && kmint_create(NULL, &context) == KMINT_OK;
    require(ready, kmint_last_error());
    km_device device;
    if (km_cuda.open() != KMINT_OK || km_cuda.describe(&device) != KMINT_OK)
        return NO_GPU;
    require(kmint_preload(context, argv[1]) == KMINT_OK, kmint_last_error());
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    CUDA(cuStreamCreate, &stream, 1U);
    CUDA(cuMemAlloc_v2, &input, input_bytes);
    CUDA(cuMemAlloc_v2, &output, output_bytes);
    CUDA(cuMemAlloc_v2, &indices, (size_t)1 << 20);
    CUDA(cuMemAlloc_v2, &scale, sizeof(float));
    CUDA(cuMemcpyHtoD_v2, scale, &(float){1}, sizeof(float));

    bool right = true;
    for (size_t i = 0; i < workload.entry_count; i++)
        right &= run_entry(&workload.entries[i]);
    kmint_stats stats = {.size = sizeof stats};
    kmint_get_stats(context, &stats);
    printf("On %s: %" PRIu64 " kernels loaded, %" PRIu64 " compiled.\n", device.name, stats.loaded,
           stats.compiled);
    kmint_destroy(context);
    km_workload_free(&workload);
    return !right;
}
