/* The manifest entries of the ops on tiles, the problems that each entry covers, and a call's problem. */
#include "ops/rows/tiles/tiles.h"

#include "base/error.h"
#include "base/util.h"
#include "ops/rows/shared/entry.h"

static int32_t rows_bucket(int64_t rows) {
    return (int32_t)km_min(km_max(km_ceil_pow2(rows), 4), KM_TILES_MANY_ROWS);
}

static int32_t k_bucket(int32_t k, int32_t columns) {
    const int32_t large = k <= KM_SELECT_SINGLE_PASS_K ? KM_SELECT_SINGLE_PASS_K : KM_SELECT_MOST_K;
    return (int32_t)km_min(k <= 1 ? k : k <= 16 ? 16 : k <= 64 ? 64 : large, columns);
}

static int32_t open_columns_bucket(int32_t columns) {
    return (int32_t)km_max(km_ceil_pow2(columns), 128);
}

void km_tiles_bucket(km_problem *problem) {
    int32_t *field = problem->field;
    field[KM_TILES_ROWS] = rows_bucket(field[KM_TILES_ROWS]);
    field[KM_TILES_K] = k_bucket(field[KM_TILES_K], field[KM_TILES_COLUMNS]);
    if (field[KM_TILES_OPEN_SHAPE])
        field[KM_TILES_COLUMNS] = open_columns_bucket(field[KM_TILES_COLUMNS]);
}

km_problem km_tiles_entry_of(const km_problem *problem) {
    km_problem entry = *problem;
    entry.field[KM_TILES_ROWS] = 0;
    if (entry.field[KM_TILES_OPEN_SHAPE])
        entry.field[KM_TILES_COLUMNS] = 0;
    return entry;
}

kmint_status km_tiles_complete(km_problem *entry) {
    const char *op = km_op_name(entry->op);
    int32_t *field = entry->field;
    KM_TRY(km_rows_check_width(op, field[KM_TILES_COLUMNS], field[KM_TILES_OPEN_SHAPE]));
    return km_rows_complete_dtypes(op, &field[KM_TILES_DTYPE], &field[KM_TILES_OUT_DTYPE]);
}

/* Visits each bucket of the row count. */
static kmint_status expand_rows(km_problem problem, km_problem_visitor visit, void *user) {
    int32_t *field = problem.field;
    const int32_t last = rows_bucket(field[KM_TILES_MAX_ROWS] ? field[KM_TILES_MAX_ROWS] : KM_LARGEST_SIZE);
    field[KM_TILES_MAX_ROWS] = 0;
    while (field[KM_TILES_ROWS] < last) {
        field[KM_TILES_ROWS] = rows_bucket(field[KM_TILES_ROWS] + 1);
        KM_TRY(visit(&problem, user));
    }
    return KMINT_OK;
}

kmint_status km_tiles_expand(const km_problem *entry, km_problem_visitor visit, void *user) {
    km_problem problem = *entry;
    int32_t *field = problem.field;
    if (field[KM_TILES_OPEN_SHAPE]) {
        while (field[KM_TILES_COLUMNS] < KM_TILES_MOST_COLUMNS) {
            field[KM_TILES_COLUMNS] = open_columns_bucket(field[KM_TILES_COLUMNS] + 1);
            KM_TRY(expand_rows(problem, visit, user));
        }
        return KMINT_OK;
    }
    if (!field[KM_TILES_K])
        return expand_rows(problem, visit, user);
    for (field[KM_TILES_K] = 0; field[KM_TILES_K] < entry->field[KM_TILES_K];) {
        field[KM_TILES_K] = k_bucket(field[KM_TILES_K] + 1, field[KM_TILES_COLUMNS]);
        KM_TRY(expand_rows(problem, visit, user));
    }
    return KMINT_OK;
}

kmint_status km_tiles_start(km_op_id op, const char *name, const kmint_tensor *input, km_call *call) {
    if (input->shape[1] < 1 || input->shape[1] > KM_TILES_MOST_COLUMNS)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is %s; it must have from 1 to %d columns", km_op_name(op),
                       name, km_shape_text(input).text, KM_TILES_MOST_COLUMNS);
    if (input->strides[1] != 1 && input->shape[1] > 1 && input->shape[0] > 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s has strides %s; its column stride must be 1",
                       km_op_name(op), name, km_strides_text(input).text);
    *(km_tiles_params *)call->params = (km_tiles_params){.input = input->data,
                                                         .input_stride = input->strides[0],
                                                         .rows = (unsigned)input->shape[0],
                                                         .columns = (unsigned)input->shape[1]};
    call->empty = input->shape[0] == 0;
    call->problem = (km_problem){op,
                                 {[KM_TILES_COLUMNS] = (int32_t)input->shape[1],
                                  [KM_TILES_DTYPE] = input->dtype,
                                  [KM_TILES_ROWS] = (int32_t)input->shape[0]}};
    return KMINT_OK;
}
