/* A chain of dependent launches through the norm, the gate and an FP8 linear layer, in guarded memory. The
 * Python tests compare each op with FP64. */
#include "base/dtype.h"
#include "support/gpu.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LAYERS = 4 };

typedef struct model {
    kmint_rms_norm_args norm;
    kmint_linear_args linear;
    kmint_act_and_mul_args gate;
} model;

static size_t bytes_of(kmint_tensor matrix) {
    return (size_t)(matrix.shape[0] * matrix.shape[1] * km_dtype_bytes(matrix.dtype));
}

/* Equal seeds give equal first rows. */
static kmint_tensor random_matrix(kmint_dtype dtype, int64_t rows, int64_t columns, double size,
                                  uint64_t seed) {
    kmint_tensor matrix = kmint_matrix(NULL, dtype, rows, columns);
    void *host = calloc(1, bytes_of(matrix));
    for (size_t i = 0; i < (size_t)(rows * columns); i++)
        km_put(host, dtype, i, size * km_random_normal(&seed));
    matrix.data = km_gpu_copy_of(host, bytes_of(matrix));
    free(host);
    return matrix;
}

/* Each launch overwrites something that the one before it, or the one before that, reads. */
static model make_model(int64_t rows, int64_t width) {
    const kmint_tensor x = random_matrix(KMINT_BF16, rows, width, 1, 1);
    const kmint_tensor residual = random_matrix(KMINT_BF16, rows, width, 1, 2);
    const kmint_tensor halves = random_matrix(KMINT_BF16, rows, 2 * width, 0, 3);
    model made = {
        .norm = {.size = sizeof made.norm,
                 .input = x,
                 .weight = kmint_vector(random_matrix(KMINT_BF16, 1, width, 1, 4).data, KMINT_BF16, width),
                 .out = x,
                 .residual = residual,
                 .residual_out = residual,
                 .epsilon = 1e-5F},
        .linear = {.size = sizeof made.linear,
                   .input = x,
                   .weight = random_matrix(KMINT_E4M3, 2 * width, width, 1, 5),
                   .weight_scale = random_matrix(KMINT_F32, 2 * width, 1, 0.03, 6),
                   .out = halves},
        .gate = {.size = sizeof made.gate, .input = halves, .out = x},
    };
    size_t bytes = 0;
    KM_ASSERT_OK(kmint_linear_workspace(&made.linear, &bytes));
    made.linear.workspace = kmint_vector(km_gpu_alloc(bytes), KMINT_U8, (int64_t)bytes);
    return made;
}

typedef enum pace { ONE_BY_ONE, QUEUED, IN_A_GRAPH } pace;

static void after(kmint_status status, pace how) {
    KM_ASSERT_OK(status);
    if (how == ONE_BY_ONE)
        km_gpu_wait();
}

/* The last layer's output, on the host. */
static uint16_t *run(kmint_context *context, int64_t rows, int64_t width, pace how) {
    const model m = make_model(rows, width);
    void *stream = km_gpu_stream();
    if (how == IN_A_GRAPH)
        km_gpu_capture_begin(stream);
    for (int layer = 0; layer < LAYERS; layer++) {
        after(kmint_rms_norm(context, &m.norm, stream), how);
        after(kmint_linear(context, &m.linear, stream), how);
        after(kmint_act_and_mul(context, &m.gate, stream), how);
    }
    if (how == IN_A_GRAPH)
        km_gpu_graph_launch(km_gpu_capture_end(stream), stream);
    uint16_t *result = malloc(bytes_of(m.gate.out));
    km_gpu_download(result, m.gate.out.data, bytes_of(m.gate.out));
    void *const all[] = {m.norm.input.data,       m.norm.weight.data,   m.norm.residual.data,
                         m.linear.workspace.data, m.linear.weight.data, m.linear.weight_scale.data,
                         m.linear.out.data};
    for (size_t i = 0; i < sizeof all / sizeof all[0]; i++)
        km_gpu_free(all[i]);
    return result;
}

static void check(kmint_context *context, int64_t rows, int64_t width) {
    uint16_t *expected = run(context, rows, width, ONE_BY_ONE);
    const double first = km_get(expected, KMINT_BF16, 0);
    cr_assert(isfinite(first) && first != 0);
    const struct {
        int64_t rows;
        pace how;
    } forms[] = {{rows, QUEUED}, {rows, IN_A_GRAPH}, {1, IN_A_GRAPH}};
    for (int i = 0; i < 3; i++) {
        uint16_t *found = run(context, forms[i].rows, width, forms[i].how);
        cr_expect(memcmp(found, expected, (size_t)(forms[i].rows * width) * sizeof *found) == 0,
                  "width %ld, form %d", width, i);
        free(found);
    }
    free(expected);
}

Test(layers, overlap_graphs_and_the_batch_change_no_bit) {
    kmint_context *context = km_gpu_start();
    check(context, 1000, 1024);
    check(context, 33, 1001);
}

Test(sanitize, layers) {
    kmint_context *context = km_gpu_start();
    free(run(context, 3, 1024, QUEUED));
    free(run(context, 3, 1001, QUEUED));
}
