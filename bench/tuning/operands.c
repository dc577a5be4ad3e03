#include "operands.h"

#include "base/dtype.h"
#include "base/util.h"
#include "support/device.h"

#include <stdlib.h>

/* A token chooses this many distinct experts, uniformly. */
enum { CHOSEN = 8, ROUTINGS = 16 };

size_t sweep_bytes(const kmint_tensor *tensor) {
    int64_t bytes = km_dtype_bytes(tensor->dtype);
    for (int i = 0; i < tensor->rank; i++)
        bytes *= tensor->shape[i];
    return (size_t)bytes;
}

static kmint_tensor random_matrices(kmint_dtype dtype, int64_t copies, int64_t batch, int64_t rows,
                                    int64_t columns) {
    static uint64_t seed;
    return kmint_matrices(bench_random(dtype, (size_t)(copies * batch * rows * columns), ++seed), dtype,
                          batch, rows, columns);
}

static int32_t *upload(int32_t *host, int64_t count) {
    const size_t bytes = (size_t)count * sizeof *host;
    int32_t *device = bench_alloc(bytes);
    BENCH_CUDA(cuMemcpyHtoD((CUdeviceptr)device, host, bytes));
    free(host);
    return device;
}

static int32_t *random_offsets(int64_t experts, int64_t rows) {
    int32_t *offsets = calloc((size_t)(ROUTINGS * experts), sizeof *offsets);
    int32_t order[KM_GEMM_MAX_GROUPS];
    for (int i = 0; i < KM_GEMM_MAX_GROUPS; i++)
        order[i] = i;
    for (int32_t *ends = offsets; ends < offsets + ROUTINGS * experts; ends += experts) {
        for (int64_t row = 0; row < rows; row++) {
            const int64_t slot = row % km_min(CHOSEN, experts), other = slot + lrand48() % (experts - slot);
            const int32_t expert = order[other];
            order[other] = order[slot];
            order[slot] = expert;
            ends[expert]++;
        }
        for (int64_t i = 1; i < experts; i++)
            ends[i] += ends[i - 1];
    }
    return upload(offsets, ROUTINGS * experts);
}

static int32_t *random_index(int64_t rows, int64_t tokens) {
    int32_t *index = calloc((size_t)rows, sizeof *index);
    for (int64_t i = 0; i < rows; i++)
        index[i] = (int32_t)(lrand48() % tokens);
    return upload(index, rows);
}

/* Random bytes would make FP4's scales huge, and would fill the padding after them, which must be zero. */
static void make_scales_valid(const km_gemm_shape *s, void *packed, size_t octets) {
    const size_t pitch = (size_t)km_octet_bytes(s->packing, s->k), codes = (size_t)km_code_bytes(s->k);
    const size_t scales = (size_t)km_scale_bytes(s->packing, s->k), padding = pitch - codes - scales;
    bench_wait();
    if (!km_is_int4(s->packing))
        BENCH_CUDA(cuMemsetD2D8((CUdeviceptr)packed + codes, pitch, 120, scales, octets));
    if (padding)
        BENCH_CUDA(cuMemsetD2D8((CUdeviceptr)packed + codes + scales, pitch, 0, padding, octets));
}

sweep_operands sweep_allocate(const km_gemm_shape *s) {
    const int64_t a_batch = s->grouped ? 1 : s->batch, a_rows = s->gather ? km_ceil_div(s->m, CHOSEN) : s->m;
    /* A packed b is random BF16 too, so that its INT4 scales are finite. */
    const int64_t b_columns = s->packing.format ? km_octet_bytes(s->packing, s->k) / 16 : s->k;
    const int b_copies =
        s->grouped ? 1 : bench_copies((size_t)(s->batch * s->n * b_columns * km_dtype_bytes(s->b)));
    sweep_operands made = {
        .shape = *s,
        .copies = s->grouped ? ROUTINGS : b_copies,
        .args = {.size = sizeof made.args,
                 .a = random_matrices(s->a, 1, a_batch, a_rows, s->k),
                 .b = kmint_transposed(random_matrices(s->b, b_copies, s->batch, s->n, b_columns)),
                 .out = random_matrices(s->out, 1, a_batch, s->m, s->n / km_gemm_branches(s)),
                 .activation = (kmint_activation)s->activation},
        .offsets = s->grouped ? random_offsets(s->batch, s->m) : NULL,
        .a_index = s->gather ? random_index(s->m, a_rows) : NULL,
    };
    if (s->packing.format)
        make_scales_valid(s, made.args.b.data, (size_t)(b_copies * s->batch * s->n / 8));
    if (s->scaling != KM_SCALING_NONE) {
        const bool block = s->scaling == KM_SCALING_BLOCK;
        const int64_t rows = block ? a_rows : 1, n_blocks = block ? km_ceil_div(s->n, KM_FP8_BLOCK) : 1;
        const int64_t k_blocks = block ? km_ceil_div(s->k, KM_FP8_BLOCK) : 1;
        made.args.a_scale = s->gather ? random_matrices(KMINT_F32, 1, 1, rows, k_blocks)
                                      : kmint_transposed(random_matrices(KMINT_F32, 1, 1, k_blocks, rows));
        made.args.b_scale = random_matrices(KMINT_F32, 1, s->grouped ? s->batch : 1, n_blocks, k_blocks);
    }
    return made;
}

void sweep_free(const sweep_operands *operands) {
    const kmint_gemm_args *args = &operands->args;
    void *const buffers[] = {args->a.data,       args->b.data,      args->out.data,   args->a_scale.data,
                             args->b_scale.data, operands->offsets, operands->a_index};
    for (size_t i = 0; i < KM_COUNT(buffers); i++)
        if (buffers[i])
            bench_free(buffers[i]);
}

kmint_gemm_args sweep_dense_args(const sweep_operands *operands, int copy) {
    kmint_gemm_args args = operands->args;
    args.b.data = (char *)args.b.data + (size_t)copy * sweep_bytes(&args.b);
    return args;
}

static kmint_tensor only_matrix(kmint_tensor batch) {
    return kmint_matrix(batch.data, batch.dtype, batch.shape[1], batch.shape[2]);
}

void sweep_describe(const sweep_operands *operands, int copy, km_call *call) {
    const km_gemm_shape *shape = &operands->shape;
    km_product product = {.op = "sweep",
                          .gemm = sweep_dense_args(operands, shape->grouped ? 0 : copy),
                          .packing = shape->packing,
                          .grouped = shape->grouped,
                          .gather = shape->gather,
                          .a_index = operands->a_index};
    if (shape->grouped) {
        product.gemm.a = only_matrix(product.gemm.a);
        product.gemm.out = only_matrix(product.gemm.out);
        product.offsets = kmint_vector(operands->offsets + copy * shape->batch, KMINT_I32, shape->batch);
    }
    if (shape->packing.format) { /* as km_view_packed_weight gives it */
        product.gemm.b.shape[1] = shape->k;
        product.gemm.b.strides[0] *= 2;
        product.gemm.b.strides[2] *= 2;
    }
    BENCH_KMINT(km_gemm_describe(&product, call));
}
