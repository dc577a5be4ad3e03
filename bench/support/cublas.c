/* cuBLAS is column-major, so it computes the transposed product: b is its first operand and a its second. */
#include "cublas.h"

#include "base/dtype.h"
#include "device.h"

#include <cublasLt.h>
#include <stdio.h>
#include <stdlib.h>

#define LT(call) check(call, #call)
#define SET(kind, object, name, value) LT(cublasLt##kind##SetAttribute(object, name, &(value), sizeof(value)))

struct bench_cublas {
    cublasLtMatmulDesc_t product;
    cublasLtMatrixLayout_t a, b, out;
    cublasLtMatmulHeuristicResult_t choice;
};

static const size_t workspace_bytes = (size_t)32 << 20;
static cublasLtHandle_t handle;
static void *workspace;

static void check(cublasStatus_t status, const char *call) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return;
    (void)fprintf(stderr, "%s: %s\n", call, cublasLtGetStatusString(status));
    exit(1);
}

static bool is_row_major(const kmint_tensor *matrix) {
    return matrix->strides[matrix->rank - 1] == 1;
}

static cublasLtMatrixLayout_t layout_of(const kmint_tensor *matrix, int32_t batch) {
    static const cudaDataType_t types[KMINT_I64 + 1] = {[KMINT_F32] = CUDA_R_32F,
                                                        [KMINT_F16] = CUDA_R_16F,
                                                        [KMINT_BF16] = CUDA_R_16BF,
                                                        [KMINT_E4M3] = CUDA_R_8F_E4M3,
                                                        [KMINT_E5M2] = CUDA_R_8F_E5M2};
    const int inner = matrix->rank - (is_row_major(matrix) ? 1 : 2);
    const int outer = matrix->rank - (is_row_major(matrix) ? 2 : 1);
    const int64_t batch_stride = matrix->rank == 3 && matrix->shape[0] > 1 ? matrix->strides[0] : 0;
    cublasLtMatrixLayout_t layout = NULL;
    LT(cublasLtMatrixLayoutCreate(&layout, types[matrix->dtype], (uint64_t)matrix->shape[inner],
                                  (uint64_t)matrix->shape[outer], matrix->strides[outer]));
    SET(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
    SET(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_stride);
    return layout;
}

static cublasLtMatmulDesc_t product_of(const kmint_gemm_args *args, int8_t fast_accumulation) {
    const cublasOperation_t first = is_row_major(&args->b) ? CUBLAS_OP_N : CUBLAS_OP_T;
    const cublasOperation_t second = is_row_major(&args->a) ? CUBLAS_OP_N : CUBLAS_OP_T;
    cublasLtMatmulDesc_t product = NULL;
    LT(cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    SET(MatmulDesc, product, CUBLASLT_MATMUL_DESC_TRANSA, first);
    SET(MatmulDesc, product, CUBLASLT_MATMUL_DESC_TRANSB, second);
    if (km_dtype_is_fp8(args->a.dtype)) {
        SET(MatmulDesc, product, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, args->b_scale.data);
        SET(MatmulDesc, product, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, args->a_scale.data);
        SET(MatmulDesc, product, CUBLASLT_MATMUL_DESC_FAST_ACCUM, fast_accumulation);
    }
    return product;
}

bench_cublas *bench_cublas_plan(const kmint_gemm_args *args, bool fast_accumulation) {
    if (!handle) {
        LT(cublasLtCreate(&handle));
        workspace = bench_alloc(workspace_bytes);
    }
    bench_cublas *plan = calloc(1, sizeof *plan);
    if (!plan)
        return NULL;
    const int32_t batch = args->out.rank == 3 ? (int32_t)args->out.shape[0] : 1;
    plan->product = product_of(args, (int8_t)fast_accumulation);
    plan->a = layout_of(&args->a, batch);
    plan->b = layout_of(&args->b, batch);
    plan->out = layout_of(&args->out, batch);

    int found = 0;
    cublasLtMatmulPreference_t preference = NULL;
    LT(cublasLtMatmulPreferenceCreate(&preference));
    SET(MatmulPreference, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle, plan->product, plan->b, plan->a, plan->out, plan->out, preference, 1, &plan->choice, &found);
    LT(cublasLtMatmulPreferenceDestroy(preference));
    if (status == CUBLAS_STATUS_SUCCESS && found)
        return plan;
    bench_cublas_free(plan);
    return NULL;
}

void bench_cublas_run(const bench_cublas *plan, const kmint_gemm_args *args) {
    const float one = 1;
    const float zero = 0;
    LT(cublasLtMatmul(handle, plan->product, &one, args->b.data, plan->b, args->a.data, plan->a, &zero,
                      args->out.data, plan->out, args->out.data, plan->out, &plan->choice.algo, workspace,
                      workspace_bytes, bench_stream()));
}

void bench_cublas_free(bench_cublas *plan) {
    LT(cublasLtMatmulDescDestroy(plan->product));
    LT(cublasLtMatrixLayoutDestroy(plan->a));
    LT(cublasLtMatrixLayoutDestroy(plan->b));
    LT(cublasLtMatrixLayoutDestroy(plan->out));
    free(plan);
}
