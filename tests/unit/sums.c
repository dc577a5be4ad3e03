/* row_sum, cumsum and layer_norm, without a GPU: what they refuse, and launches too large to emulate. */
#include "base/util.h"
#include "ops/op.h"
#include "rows/teams/params.h"
#include "support/test.h"

enum { ROWS = 3, COLUMNS = 20 };

static float input[ROWS * COLUMNS], out[ROWS * COLUMNS], statistic[ROWS];

static void assert_refused(const km_op *op, const void *args, kmint_status status, const char *part) {
    km_call call;
    KM_ASSERT_FAILS(op->describe(args, &call), status, part);
}

Test(sums, refuses_bad_tensors) {
    const kmint_sum_args good = {sizeof good, kmint_matrix(input, KMINT_F32, ROWS, COLUMNS),
                                 kmint_matrix(out, KMINT_F32, ROWS, 1), .squares = 0};
    assert_refused(&km_op_cumsum, &good, KMINT_ERROR_INVALID, "out is [3, 1]; it must be [3, 20]");
    kmint_sum_args args[] = {good, good, good, good};
    args[0].input.dtype = KMINT_F16;
    args[0].out.dtype = KMINT_BF16;
    assert_refused(&km_op_row_sum, &args[0], KMINT_ERROR_UNSUPPORTED, "output's dtype is bf16");
    args[1].input.shape[1] = 0;
    assert_refused(&km_op_row_sum, &args[1], KMINT_ERROR_INVALID, "it must have a column");
    args[2].out.data = input;
    assert_refused(&km_op_row_sum, &args[2], KMINT_ERROR_INVALID, "overlaps input");
    args[3].squares = 1;
    assert_refused(&km_op_cumsum, &args[3], KMINT_ERROR_INVALID, "squares is set");
}

Test(sums, refuses_bad_options) {
    const kmint_sum_args good = {sizeof good, kmint_matrix(input, KMINT_F32, ROWS, COLUMNS),
                                 kmint_matrix(out, KMINT_F32, ROWS, 1), .squares = 0};
    kmint_sum_args args[] = {good, good, good, good, good, good};
    args[0].slice_columns = 24;
    assert_refused(&km_op_row_sum, &args[0], KMINT_ERROR_INVALID, "slice_columns is 24");
    args[1].slice_columns = 16;
    assert_refused(&km_op_row_sum, &args[1], KMINT_ERROR_INVALID, "out is [3, 1]; it must be [3, 2]");
    assert_refused(&km_op_cumsum, &args[1], KMINT_ERROR_INVALID, "they go together");
    args[2].factor = kmint_matrix(input, KMINT_F16, ROWS, COLUMNS);
    assert_refused(&km_op_row_sum, &args[2], KMINT_ERROR_UNSUPPORTED, "factor is f16");
    assert_refused(&km_op_cumsum, &args[2], KMINT_ERROR_INVALID, "factor is set");
    args[3].center = kmint_matrix(statistic, KMINT_F32, 1, 1);
    assert_refused(&km_op_row_sum, &args[3], KMINT_ERROR_INVALID, "center is [1, 1]; it must be [3, 1]");
    args[4].slice_sums = kmint_matrix(statistic, KMINT_F32, ROWS, 1);
    assert_refused(&km_op_row_sum, &args[4], KMINT_ERROR_INVALID, "only cumsum takes it");
    args[5].about_mean = 1;
    assert_refused(&km_op_cumsum, &args[5], KMINT_ERROR_INVALID, "about_mean is set");
    args[5].slice_columns = 16;
    assert_refused(&km_op_row_sum, &args[5], KMINT_ERROR_INVALID, "center and slice_columns must not be");
}

Test(sums, a_mean_is_a_row_sum_over_the_column_count) {
    kmint_row_args args = {sizeof args, kmint_matrix(input, KMINT_F32, ROWS, COLUMNS),
                           kmint_vector(out, KMINT_F32, ROWS), 0};
    km_call call;
    KM_ASSERT_OK(km_op_row_mean.describe(&args, &call));
    cr_assert_eq(call.problem.op, KM_OP_ROW_SUM);
    cr_assert_eq(((const km_sum_params *)call.params)->divisor, COLUMNS);
    args.out.shape[0] = 2;
    assert_refused(&km_op_row_mean, &args, KMINT_ERROR_INVALID, "row_mean: the input is [3, 20] but out is");
    args.out.rank = 2;
    assert_refused(&km_op_row_mean, &args, KMINT_ERROR_INVALID, "out has 2 dimensions");
}

Test(sums, layer_norm_refuses_bad_tensors) {
    const kmint_layer_norm_args good = {.size = sizeof good,
                                        .input = kmint_matrix(input, KMINT_F32, ROWS, COLUMNS),
                                        .out = kmint_matrix(out, KMINT_F32, ROWS, COLUMNS)};
    kmint_layer_norm_args args[] = {good, good, good};
    args[0].weight = kmint_vector(input, KMINT_F16, COLUMNS);
    assert_refused(&km_op_layer_norm, &args[0], KMINT_ERROR_UNSUPPORTED, "weight is f16");
    args[1].bias = kmint_vector(input, KMINT_F32, COLUMNS - 1);
    assert_refused(&km_op_layer_norm, &args[1], KMINT_ERROR_INVALID, "bias is [19]; it must be [20]");
    args[2].rstd = kmint_matrix(statistic, KMINT_F32, 1, ROWS);
    assert_refused(&km_op_layer_norm, &args[2], KMINT_ERROR_INVALID, "rstd is [1, 3]; it must be [3, 1]");
}

Test(sums, the_largest_launches_cover_their_rows_within_the_kernels_limits) {
    const int64_t shapes[][2] = {{1, KM_LARGEST_SIZE}, {64, KM_LARGEST_SIZE}, {KM_LARGEST_SIZE, 600}};
    for (size_t i = 0; i < 2 * KM_COUNT(shapes); i++) {
        const int64_t rows = shapes[i / 2][0], columns = shapes[i / 2][1];
        /* Nothing is read, so the tensors need only addresses that are far enough apart. */
        const void *far = (const void *)(UINT64_C(1) << 60); // NOLINT(performance-no-int-to-ptr)
        const kmint_sum_args args = {sizeof args,
                                     i % 2 ? kmint_transposed(kmint_matrix(far, KMINT_BF16, columns, rows))
                                           : kmint_matrix(far, KMINT_BF16, rows, columns),
                                     kmint_matrix(out, KMINT_F32, rows, 1), .squares = 0};
        km_call call;
        KM_ASSERT_OK(km_op_row_sum.describe(&args, &call));
        km_op_row_sum.pack(NULL, (km_capacity){132, 1}, &call);
        const km_team_params *params = (const km_team_params *)call.params;
        const int64_t team = INT64_C(1) << params->team_shift;
        cr_expect_leq(team << params->spacing_shift, KM_SPACED_THREADS);
        cr_expect_leq(params->steps, 1U << KM_SUM_STEP_BITS);
        cr_expect_geq(params->steps * team * 16, columns);
        cr_expect_geq((int64_t)call.grid[0] * call.grid[1] * (KM_SPACED_THREADS / team), rows);
        cr_expect_leq((int64_t)call.grid[0] * KM_SPACED_THREADS, UINT32_MAX);
        cr_expect_leq(call.grid[1], UINT16_MAX);
    }
}
