/* The tables of the ops on whole rows: their manifest entries, and the problems that each one covers. */
#include "ops/rows/tiles/tiles.h"

#include "base/dtype.h"
#include "base/error.h"
#include "base/util.h"
#include "ops/tensor.h"

/* The ops have one layout, in which each names the fields that it uses. */
#define FIELDS(k, out_dtype, open_shape)                                                                     \
    {                                                                                                        \
        [KM_TILES_COLUMNS] = {"columns", KM_FIELD_SIZE, .largest = KM_TILES_MOST_COLUMNS},                   \
        [KM_TILES_K] = {k, KM_FIELD_SIZE, .largest = KM_SELECT_MOST_K},                                      \
        [KM_TILES_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},                                        \
        [KM_TILES_OUT_DTYPE] = {.name = (out_dtype), .kind = KM_FIELD_DTYPE},                                \
        [KM_TILES_OPEN_SHAPE] = {.name = (open_shape), .kind = KM_FIELD_FLAG},                               \
        [KM_TILES_MAX_ROWS] = {"max_rows", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},                       \
        [KM_TILES_ROWS] = {"rows", KM_FIELD_SIZE, .derived = true}, {0},                                     \
    }

static const km_field argmax_fields[] = FIELDS("", "", "");
static const km_field topk_fields[] = FIELDS("k", "", "");
static const km_field row_fields[] = FIELDS("", "out_dtype", "open_shape");

#define INPUT(type) KM_OPERAND(type, input, 2, 2, KM_READ | KM_FOLDS, .dtypes = KM_FLOAT_DTYPES)
#define INTEGERS (KM_DTYPE_SET(KMINT_I64) | KM_DTYPE_SET(KMINT_I32))
#define INDICES(rank)                                                                                        \
    KM_OPERAND(kmint_select_args, indices, rank, rank, KM_WRITTEN | KM_FOLDS, .dtypes = INTEGERS)

static const km_operand argmax_operands[] = {INPUT(kmint_select_args), INDICES(1), {0}};

static const km_operand topk_operands[] = {
    INPUT(kmint_select_args),
    KM_OPERAND(kmint_select_args, values, 2, 2, KM_WRITTEN | KM_FOLDS),
    INDICES(2),
    {0},
};

static const km_operand softmax_topk_operands[] = {
    INPUT(kmint_select_args),
    KM_OPERAND(kmint_select_args, temperature, 1, 1, KM_READ | KM_OPTIONAL | KM_FOLDS,
               .dtypes = KM_DTYPE_SET(KMINT_F32)),
    KM_OPERAND(kmint_select_args, values, 2, 2, KM_WRITTEN | KM_FOLDS, .dtypes = KM_DTYPE_SET(KMINT_F32)),
    INDICES(2),
    {0},
};

#define PER_ROW(member, use, types)                                                                          \
    KM_OPERAND(kmint_sample_args, member, 1, 1, (use) | KM_FOLDS, .dtypes = (types))

static const km_operand sample_operands[] = {
    KM_OPERAND(kmint_sample_args, logits, 2, 2, KM_READ | KM_FOLDS, .dtypes = KM_FLOAT_DTYPES),
    PER_ROW(seeds, KM_READ, INTEGERS),
    PER_ROW(positions, KM_READ, INTEGERS),
    PER_ROW(temperature, KM_READ | KM_OPTIONAL, KM_DTYPE_SET(KMINT_F32)),
    PER_ROW(top_k, KM_READ | KM_OPTIONAL, INTEGERS),
    PER_ROW(top_p, KM_READ | KM_OPTIONAL, KM_DTYPE_SET(KMINT_F32)),
    PER_ROW(min_p, KM_READ | KM_OPTIONAL, KM_DTYPE_SET(KMINT_F32)),
    PER_ROW(tokens, KM_WRITTEN, INTEGERS),
    PER_ROW(log_probabilities, KM_WRITTEN | KM_OPTIONAL, KM_DTYPE_SET(KMINT_F32)),
    {0},
};

static const km_operand softmax_operands[] = {
    INPUT(kmint_row_args),
    KM_OPERAND(kmint_row_args, out, 2, 2, KM_WRITTEN | KM_FOLDS),
    {0},
};

static const km_operand row_mean_operands[] = {
    INPUT(kmint_row_args),
    KM_OPERAND(kmint_row_args, out, 1, 1, KM_WRITTEN | KM_FOLDS),
    {0},
};

static const km_scalar softmax_topk_scalars[] = {KM_FLAG(kmint_select_args, log_probabilities), {0}};
static const km_scalar sample_scalars[] = {
    KM_INTEGER(kmint_sample_args, filter_order), KM_INTEGER(kmint_sample_args, log_probability_kind), {0}};
static const km_scalar row_scalars[] = {KM_FLAG(kmint_row_args, open_shape), {0}};

static int32_t rows_bucket(int64_t rows) {
    return (int32_t)km_min(km_max(km_ceil_pow2(rows), 4), KM_TILES_MANY_ROWS);
}

static int32_t k_bucket(int32_t k, int32_t columns) {
    const int32_t large = k <= KM_SELECT_SINGLE_PASS_K ? KM_SELECT_SINGLE_PASS_K : KM_SELECT_MOST_K;
    return (int32_t)km_min(k <= 1 ? k : k <= 16 ? 16 : k <= 64 ? 64 : large, columns);
}

static int32_t open_columns_bucket(int32_t columns) {
    return (int32_t)km_max(km_ceil_pow2(columns), 512);
}

void km_tiles_bucket(km_problem *problem) {
    int32_t *field = problem->field;
    field[KM_TILES_ROWS] = rows_bucket(field[KM_TILES_ROWS]);
    field[KM_TILES_K] = k_bucket(field[KM_TILES_K], field[KM_TILES_COLUMNS]);
    if (field[KM_TILES_OPEN_SHAPE])
        field[KM_TILES_COLUMNS] = open_columns_bucket(field[KM_TILES_COLUMNS]);
}

static km_problem entry_of(const km_problem *problem) {
    km_problem entry = *problem;
    entry.field[KM_TILES_ROWS] = 0;
    if (entry.field[KM_TILES_OPEN_SHAPE])
        entry.field[KM_TILES_COLUMNS] = 0;
    return entry;
}

static kmint_status complete(km_problem *entry) {
    const km_op *op = km_op_at((km_op_id)entry->op);
    int32_t *field = entry->field;
    if (field[KM_TILES_OPEN_SHAPE] && field[KM_TILES_COLUMNS])
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: open_shape covers every column count; columns must be left out", op->name);
    if (!field[KM_TILES_OPEN_SHAPE] && !field[KM_TILES_COLUMNS])
        return km_fail(KMINT_ERROR_INVALID, "%s: columns is missing; it must be from 1 to %d", op->name,
                       KM_TILES_MOST_COLUMNS);
    if (op->fields == topk_fields && !field[KM_TILES_K])
        return km_fail(KMINT_ERROR_INVALID, "%s: k is missing; it must be from 1 to %d", op->name,
                       KM_SELECT_MOST_K);
    if (field[KM_TILES_K] > field[KM_TILES_COLUMNS])
        return km_fail(KMINT_ERROR_INVALID, "%s: k is %d; it must not exceed columns, which is %d", op->name,
                       field[KM_TILES_K], field[KM_TILES_COLUMNS]);

    if (!field[KM_TILES_DTYPE])
        field[KM_TILES_DTYPE] = KMINT_F32;
    const kmint_dtype dtype = (kmint_dtype)field[KM_TILES_DTYPE];
    const kmint_dtype out = (kmint_dtype)field[KM_TILES_OUT_DTYPE];
    if (!km_dtype_is_float(dtype))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: dtype is %s; it must be f32, bf16 or f16", op->name,
                       km_dtype_name(dtype));
    if (out == dtype)
        field[KM_TILES_OUT_DTYPE] = 0;
    else if (out && out != KMINT_F32)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: out_dtype is %s; it must be f32 or the input's, %s",
                       op->name, km_dtype_name(out), km_dtype_name(dtype));
    return KMINT_OK;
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

static kmint_status expand(const km_problem *entry, km_problem_visitor visit, void *user) {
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

/* An op that has an open shape can fall back to it. */
static bool generalize(km_problem *problem) {
    if (km_op_at((km_op_id)problem->op)->fields != row_fields || problem->field[KM_TILES_OPEN_SHAPE])
        return false;
    problem->field[KM_TILES_OPEN_SHAPE] = true;
    km_tiles_bucket(problem);
    return true;
}

static kmint_status describe_argmax(const void *args, km_call *call) {
    return km_select_describe(KM_OP_ARGMAX, args, call);
}

static kmint_status describe_topk(const void *args, km_call *call) {
    return km_select_describe(KM_OP_TOPK, args, call);
}

static kmint_status describe_softmax_topk(const void *args, km_call *call) {
    return km_select_describe(KM_OP_SOFTMAX_TOPK, args, call);
}

static kmint_status describe_log_softmax(const void *args, km_call *call) {
    return km_select_describe_rows(KM_OP_LOG_SOFTMAX, args, call);
}

static kmint_status describe_softmax(const void *args, km_call *call) {
    return km_select_describe_rows(KM_OP_SOFTMAX, args, call);
}

static kmint_status describe_sample(const void *args, km_call *call) {
    return km_select_describe_sample(args, call);
}

static kmint_status describe_row_mean(const void *args, km_call *call) {
    return km_select_describe_rows(KM_OP_ROW_MEAN, args, call);
}

#define ROW_OP(op, op_fields, op_operands, op_scalars)                                                       \
    {                                                                                                        \
        .name = #op, .fields = (op_fields), .operands = (op_operands), .scalars = (op_scalars),              \
        .complete = complete, .expand = expand, .entry_of = entry_of, .describe = describe_##op,             \
        .choose = km_select_choose, .pack = km_tiles_pack, .generalize = generalize                          \
    }

const km_op km_op_argmax = ROW_OP(argmax, argmax_fields, argmax_operands, NULL);
const km_op km_op_topk = ROW_OP(topk, topk_fields, topk_operands, NULL);
const km_op km_op_softmax_topk =
    ROW_OP(softmax_topk, topk_fields, softmax_topk_operands, softmax_topk_scalars);
const km_op km_op_sample = ROW_OP(sample, argmax_fields, sample_operands, sample_scalars);
const km_op km_op_softmax = ROW_OP(softmax, row_fields, softmax_operands, row_scalars);
const km_op km_op_log_softmax = ROW_OP(log_softmax, row_fields, softmax_operands, row_scalars);
const km_op km_op_row_mean = ROW_OP(row_mean, row_fields, row_mean_operands, row_scalars);
