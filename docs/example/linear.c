/* A linear layer and a greedy choice: logits = x @ weight.T, then each row's argmax. */
#include <cuda_runtime_api.h>
#include <kmint.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 3, HIDDEN = 64, VOCABULARY = 1000 };

static void check(kmint_status status) {
    if (status != KMINT_OK) {
        fprintf(stderr, "kmint: %s\n", kmint_last_error());
        exit(1);
    }
}

static void check_cuda(cudaError_t error) {
    if (error != cudaSuccess) {
        fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
        exit(1);
    }
}

int main(void) {
    kmint_context *context;
    check(kmint_create(NULL, &context));
    printf("kmint %s\n", kmint_version());

    struct {
        float x[TOKENS][HIDDEN], weight[VOCABULARY][HIDDEN], logits[TOKENS][VOCABULARY];
        int64_t best[TOKENS];
    } * data;
    check_cuda(cudaMallocManaged((void **)&data, sizeof *data, cudaMemAttachGlobal));
    check_cuda(cudaMemset(data, 0, sizeof *data));
    check_cuda(cudaDeviceSynchronize());
    for (int token = 0; token < TOKENS; token++)
        data->x[token][token] = data->weight[100 * token + 7][token] = 1;

    /* The first call of each op compiles its kernel, or finds it in the cache. NULL is the default stream. */
    const kmint_gemm_args linear = {
        .size = sizeof linear,
        .a = kmint_matrix(data->x, KMINT_F32, TOKENS, HIDDEN),
        .b = kmint_transposed(kmint_matrix(data->weight, KMINT_F32, VOCABULARY, HIDDEN)),
        .out = kmint_matrix(data->logits, KMINT_F32, TOKENS, VOCABULARY),
    };
    check(kmint_gemm(context, &linear, NULL));
    const kmint_select_args greedy = {
        .size = sizeof greedy, .input = linear.out, .indices = kmint_vector(data->best, KMINT_I64, TOKENS)};
    check(kmint_argmax(context, &greedy, NULL));

    check_cuda(cudaDeviceSynchronize());
    printf("best: %d %d %d\n", (int)data->best[0], (int)data->best[1], (int)data->best[2]); /* 7 107 207 */
    check_cuda(cudaFree(data));
    kmint_destroy(context);
    return 0;
}
