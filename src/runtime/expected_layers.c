/* Compiling ahead for the layers that a model has yet to run. It is a guess, so failures are not reported. */
#include "base/util.h"
#include "ops/gemm/gemm.h"
#include "runtime/context.h"

#include <stdlib.h>

/* Kernels for many rows take longest to compile, and serve the widest ranges. Taking them first, across all
 * layers, leaves mostly short compiles for a call to wait for. */
static int most_rows_first(const void *first, const void *second) {
    const km_listed_kernel *x = first, *y = second;
    return y->problem.field[KM_GEMM_M] - x->problem.field[KM_GEMM_M];
}

/* Adds the layer's entry, and gives its problem for so many rows. False if it has none. */
static bool add_layer(kmint_dtype dtype, int64_t rows, km_layer layer, km_workload *entries,
                      km_problem *problem) {
    rows = km_min(rows, KM_GEMM_LARGEST_M);
    const km_product product = {.op = "gemm",
                                .gemm = {.a = kmint_matrix(NULL, dtype, rows, layer.k),
                                         .b = kmint_transposed(kmint_matrix(NULL, dtype, layer.n, layer.k)),
                                         .out = kmint_matrix(NULL, dtype, rows, layer.n)}};
    km_call call;
    if (km_gemm_describe(&product, &call) != KMINT_OK || call.empty)
        return false;
    *problem = call.problem;
    return km_workload_add(entries, km_gemm_entry_of(problem)) == KMINT_OK;
}

void km_expect_layers(kmint_context *context, kmint_dtype dtype, int64_t rows, km_layer current,
                      const km_layer *others, size_t count) {
    km_problem problem, *soon = calloc(count + 1, sizeof *soon);
    km_workload needed = {0}, guessed = {0};
    km_pool_work work = {soon, .workload = &needed, .guessed = &guessed, .order_of_guessed = most_rows_first};
    /* If its kernel was guessed, its call will not miss, and so would leave its entry among the guesses. */
    add_layer(dtype, rows, current, &needed, &problem);
    for (size_t i = 0; soon && i < count; i++)
        work.soon_count += add_layer(dtype, rows, others[i], &guessed, &soon[work.soon_count]);
    km_compile_ahead_more(context, work);
    km_workload_free(&needed);
    km_workload_free(&guessed);
    free(soon);
}
