/* The ops on whole rows, without a GPU: what they refuse, what entries cover, and what launches ask for. */
#include "ops/rows/tiles/tiles.h"

#include "base/util.h"
#include "jit/unit.h"
#include "ops/tensor.h"
#include "rows/teams/params.h"
#include "rows/tiles/kernels/sample/params.h"
#include "support/numbers.h"
#include "support/test.h"

#include <string.h>

/* An address that is never read, far from those of other slots. */
static void *address(uintptr_t slot) {
    return (void *)(slot << 60); // NOLINT(performance-no-int-to-ptr)
}

static kmint_select_args select_args(km_op_id op, int64_t rows, int64_t columns, int64_t k) {
    kmint_select_args args = {.size = sizeof args,
                              .input = kmint_matrix(address(1), KMINT_F32, rows, columns),
                              .indices = kmint_vector(address(2), KMINT_I64, rows)};
    if (op != KM_OP_ARGMAX) {
        args.indices = kmint_matrix(address(2), KMINT_I64, rows, k);
        args.values = kmint_matrix(address(3), KMINT_F32, rows, k);
    }
    return args;
}

static kmint_row_args row_args(int64_t rows, int64_t columns, bool open) {
    return (kmint_row_args){sizeof(kmint_row_args), kmint_matrix(address(1), KMINT_F32, rows, columns),
                            kmint_matrix(address(2), KMINT_F32, rows, columns), open};
}

static kmint_sample_args sample_args(int64_t rows, int64_t columns) {
    return (kmint_sample_args){.size = sizeof(kmint_sample_args),
                               .logits = kmint_matrix(address(1), KMINT_F32, rows, columns),
                               .seeds = kmint_vector(address(2), KMINT_I64, rows),
                               .positions = kmint_vector(address(3), KMINT_I32, rows),
                               .tokens = kmint_vector(address(4), KMINT_I32, rows)};
}

static const km_op_id ops[] = {KM_OP_ARGMAX, KM_OP_TOPK,    KM_OP_SOFTMAX_TOPK,
                               KM_OP_SAMPLE, KM_OP_SOFTMAX, KM_OP_LOG_SOFTMAX};

static bool takes_row_args(km_op_id op) {
    return op == KM_OP_SOFTMAX || op == KM_OP_LOG_SOFTMAX;
}

static kmint_status describe(km_op_id op, int64_t rows, int64_t columns, int64_t k, bool open,
                             km_call *call) {
    const kmint_select_args selecting = select_args(op, rows, columns, k);
    const kmint_row_args rowwise = row_args(rows, columns, open);
    const kmint_sample_args sampling = sample_args(rows, columns);
    if (op == KM_OP_SAMPLE)
        return km_op_sample.describe(&sampling, call);
    return km_op_at(op)->describe(takes_row_args(op) ? (const void *)&rowwise : &selecting, call);
}

Test(select, refuses_sizes_out_of_range) {
    km_call call;
    KM_ASSERT_FAILS(describe(KM_OP_TOPK, 2, 16, 17, false, &call), KMINT_ERROR_INVALID,
                    "k is 17 but input is [2, 16]");
    KM_ASSERT_FAILS(describe(KM_OP_SOFTMAX_TOPK, 2, 9999, 2049, false, &call), KMINT_ERROR_INVALID,
                    "k is 2049; it must be from 1 to 2048");
    KM_ASSERT_FAILS(describe(KM_OP_TOPK, 0, 999, 0, false, &call), KMINT_ERROR_INVALID, "k is 0");
    for (size_t i = 0; i < KM_COUNT(ops); i++) {
        const km_op_id op = ops[i];
        KM_ASSERT_FAILS(describe(op, 2, 0, 1, false, &call), KMINT_ERROR_INVALID,
                        "from 1 to 16777216 columns");
        KM_ASSERT_FAILS(describe(op, 2, (1 << 24) + 1, 1, false, &call), KMINT_ERROR_INVALID,
                        "[2, 16777217]");
        KM_ASSERT_OK(describe(op, 0, 1 << 24, 1, false, &call));
        cr_assert(call.empty);
    }
}

/* Spoils valid arguments by one statement. */
#define ASSERT_REFUSED(type, op, valid, change, status, part)                                                \
    do {                                                                                                     \
        type args = valid;                                                                                   \
        km_call call;                                                                                        \
        change;                                                                                              \
        KM_ASSERT_FAILS(km_op_at(op)->describe(&args, &call), KMINT_ERROR_##status, part);                   \
    } while (0)
#define SELECT_REFUSES(op, ...) ASSERT_REFUSED(kmint_select_args, op, select_args(op, 3, 100, 4), __VA_ARGS__)
#define SAMPLE_REFUSES(...) ASSERT_REFUSED(kmint_sample_args, KM_OP_SAMPLE, sample_args(3, 100), __VA_ARGS__)
#define ROW_REFUSES(op, ...) ASSERT_REFUSED(kmint_row_args, op, row_args(3, 1000, false), __VA_ARGS__)

Test(select, refuses_bad_tensors) {
    SELECT_REFUSES(KM_OP_ARGMAX, args.input.strides[1] = 2, INVALID, "[100, 2]; its column stride must be 1");
    SELECT_REFUSES(KM_OP_ARGMAX, args.input.dtype = KMINT_E4M3, UNSUPPORTED, "input is e4m3");
    SELECT_REFUSES(KM_OP_ARGMAX, args.input.data = NULL, INVALID, "null");
    SELECT_REFUSES(KM_OP_ARGMAX, args.indices.dtype = KMINT_F32, UNSUPPORTED,
                   "indices is f32; it must be i64 or i32");
    SELECT_REFUSES(KM_OP_ARGMAX, args.indices.shape[0] = 2, INVALID, "the row counts must match");
    SELECT_REFUSES(KM_OP_TOPK, args.input.dtype = KMINT_BF16, UNSUPPORTED, "values is f32; it must be bf16");
    SELECT_REFUSES(KM_OP_TOPK, args.values.shape[1] = 3, INVALID, "values is [3, 3] but indices is [3, 4]");
    SELECT_REFUSES(KM_OP_TOPK, args.values.data = args.input.data, INVALID, "overlaps input");
    SELECT_REFUSES(KM_OP_TOPK, args.values.data = args.indices.data, INVALID, "overlaps indices");
    SELECT_REFUSES(KM_OP_TOPK, args.indices.strides[0] = 0, INVALID, "must not overlap");
}

Test(select, refuses_options_that_it_would_ignore_or_misread) {
    const kmint_tensor three = kmint_vector(address(4), KMINT_F32, 3);
    SELECT_REFUSES(KM_OP_ARGMAX, args.values = three, INVALID, "values is given");
    SELECT_REFUSES(KM_OP_TOPK, args.temperature = three, INVALID, "temperature is given");
    SELECT_REFUSES(KM_OP_TOPK, args.log_probabilities = 1, INVALID, "log_probabilities is given");
    SELECT_REFUSES(KM_OP_SOFTMAX_TOPK, args.temperature = kmint_vector(address(4), KMINT_F32, 1), INVALID,
                   "temperature is [1]");
    SELECT_REFUSES(KM_OP_SOFTMAX_TOPK, args.temperature = kmint_vector(address(4), KMINT_F16, 3), UNSUPPORTED,
                   "temperature is f16");
    SELECT_REFUSES(KM_OP_SOFTMAX_TOPK, args.temperature = kmint_vector(address(3), KMINT_F32, 3), INVALID,
                   "overlaps temperature");
}

Test(select, sample_refuses_bad_settings) {
    SAMPLE_REFUSES(args.seeds = (kmint_tensor){0}, INVALID, "it must be given");
    SAMPLE_REFUSES(args.positions.shape[0] = 1, INVALID, "logits is [3, 100] but positions is [1]");
    SAMPLE_REFUSES(args.min_p = kmint_vector(address(5), KMINT_F32, 4), INVALID, "min_p is [4]");
    SAMPLE_REFUSES(args.top_k = kmint_vector(address(5), KMINT_F32, 3), UNSUPPORTED, "top_k is f32");
    SAMPLE_REFUSES(args.tokens = args.positions, INVALID, "overlaps positions");
    SAMPLE_REFUSES(args.filter_order = (kmint_filter_order)3, INVALID, "filter_order is 3");
    SAMPLE_REFUSES(args.log_probability_kind = (kmint_log_probability_kind)-1, INVALID,
                   "log_probability_kind is -1");
}

Test(select, row_ops_refuse_bad_outputs) {
    ROW_REFUSES(KM_OP_LOG_SOFTMAX, args.out.dtype = KMINT_BF16, UNSUPPORTED, "output's dtype is bf16");
    ROW_REFUSES(KM_OP_LOG_SOFTMAX, args.out.shape[1] = 99, INVALID, "input is [3, 1000] but out is [3, 99]");
    ROW_REFUSES(KM_OP_LOG_SOFTMAX, args.out = args.input, INVALID, "overlaps input");
    ROW_REFUSES(KM_OP_SOFTMAX, args.out = (kmint_tensor){0}, INVALID, "it must be given");
    ROW_REFUSES(KM_OP_SOFTMAX, args.input.strides[1] = 2, INVALID, "its column stride must be 1");
    ROW_REFUSES(KM_OP_SOFTMAX, args.input = kmint_matrices(address(1), KMINT_F32, 2, 3, 1000), INVALID,
                "with three dimensions it must have from 1 to 512 columns");
    ROW_REFUSES(KM_OP_SOFTMAX, args.input.shape[1] = 100, INVALID, "out is [3, 1000]; it must be [3, 100]");
}

Test(select, checks_and_completes_entries) {
    km_problem entry = {KM_OP_ARGMAX, {0}};
    KM_ASSERT_FAILS(km_op_argmax.complete(&entry), KMINT_ERROR_INVALID, "columns is missing");
    entry = (km_problem){KM_OP_TOPK, {[KM_TILES_COLUMNS] = 16}};
    KM_ASSERT_FAILS(km_op_topk.complete(&entry), KMINT_ERROR_INVALID, "k is missing");
    entry.field[KM_TILES_K] = 17;
    KM_ASSERT_FAILS(km_op_topk.complete(&entry), KMINT_ERROR_INVALID, "k is 17");
    entry = (km_problem){KM_OP_SOFTMAX, {[KM_TILES_COLUMNS] = 16, [KM_TILES_OPEN_SHAPE] = 1}};
    KM_ASSERT_FAILS(km_op_softmax.complete(&entry), KMINT_ERROR_INVALID, "columns must be left out");
    entry = (km_problem){KM_OP_LOG_SOFTMAX, {[KM_TILES_COLUMNS] = 16, [KM_TILES_OUT_DTYPE] = KMINT_F16}};
    KM_ASSERT_FAILS(km_op_log_softmax.complete(&entry), KMINT_ERROR_UNSUPPORTED, "output's dtype is f16");
    entry.field[KM_TILES_OUT_DTYPE] = KMINT_F32;
    KM_ASSERT_OK(km_op_log_softmax.complete(&entry));
    const km_problem canonical = {KM_OP_LOG_SOFTMAX, {[KM_TILES_COLUMNS] = 16, [KM_TILES_DTYPE] = KMINT_F32}};
    cr_assert_arr_eq(&entry, &canonical, sizeof entry);
}

typedef struct search {
    km_problem sought;
    int found;
} search;

static kmint_status count_matches(const km_problem *problem, void *user) {
    search *state = user;
    state->found += memcmp(problem, &state->sought, sizeof *problem) == 0;
    return KMINT_OK;
}

static int times_covered(km_problem entry, const km_problem *problem) {
    const km_op *op = km_op_at((km_op_id)entry.op);
    search state = {*problem, 0};
    KM_ASSERT_OK(op->complete(&entry));
    KM_ASSERT_OK(op->expand(&entry, count_matches, &state));
    return state.found;
}

/* From 1 to `most`, with every order of magnitude as likely as the next. */
static int64_t random_size(uint64_t *seed, int64_t most) {
    return km_random_between(
        seed, 1, km_max(most >> km_random_between(seed, 0, 63 - __builtin_clzll((uint64_t)most)), 1));
}

static void check_launch(km_call *call, const km_arch *arch) {
    km_recipe recipe = {0};
    const km_op *op = km_op_at((km_op_id)call->problem.op);
    KM_ASSERT_OK(op->choose(&call->problem, arch, &recipe));
    op->pack(&recipe, (km_capacity){arch->sms, 16}, call);
    if (strstr(recipe.entry, "short")) {
        const km_team_params *team = (const km_team_params *)call->params;
        cr_assert_geq((uint64_t)call->grid[0] * call->grid[1] * team->teams, team->all_rows);
        cr_assert_leq(team->team_size, (unsigned)arch->warp);
        return;
    }
    const km_tiles_params *params = (const km_tiles_params *)call->params;
    const uint64_t covered =
        (uint64_t)params->steps * call->grid[0] * recipe.block.threads[0] * KM_LANE_VALUES;
    const uint64_t rows = (uint64_t)call->grid[1] * call->grid[2];
    cr_assert(covered >= params->columns && rows >= params->rows && call->grid[1] <= UINT16_MAX &&
                  call->grid[2] <= UINT16_MAX &&
                  recipe.block.threads[0] <= (call->problem.op == KM_OP_SAMPLE ? KM_SAMPLE_THREADS : 1024) &&
                  recipe.block.shared_bytes <= (uint32_t)arch->shared_bytes &&
                  call->grid[0] <= (arch->clusters ? 16 : 1),
              "%s: op %d on [%u, %u]", arch->name, call->problem.op, params->rows, params->columns);
}

Test(select, entries_cover_their_calls_and_launches_fit_every_target) {
    uint64_t seed = 1;
    for (int turn = 0; turn < 1000; turn++) {
        const km_op_id op = ops[km_random(&seed) % KM_COUNT(ops)];
        const bool open = takes_row_args(op) && turn % 2;
        const int32_t columns = (int32_t)random_size(&seed, KM_TILES_MOST_COLUMNS);
        const int32_t most_k = (int32_t)km_min(random_size(&seed, KM_SELECT_MOST_K), columns);
        const int32_t max_rows = (int32_t)random_size(&seed, turn % 3 ? 1024 : KM_LARGEST_SIZE);
        const km_problem entry = {op,
                                  {[KM_TILES_COLUMNS] = open ? 0 : columns,
                                   [KM_TILES_K] = op == KM_OP_TOPK || op == KM_OP_SOFTMAX_TOPK ? most_k : 0,
                                   [KM_TILES_OPEN_SHAPE] = open,
                                   [KM_TILES_MAX_ROWS] = max_rows}};
        km_call call;
        KM_ASSERT_OK(describe(op, km_random_between(&seed, 1, max_rows), columns,
                              km_random_between(&seed, 1, most_k), open, &call));
        cr_assert_eq(times_covered(entry, &call.problem), 1, "turn %d", turn);
        cr_assert_eq(times_covered(km_op_at(op)->entry_of(&call.problem), &call.problem), 1, "turn %d", turn);
        for (size_t i = 0; km_arch_at(i); i++)
            check_launch(&call, km_arch_at(i));
    }
}

Test(select, only_ops_with_an_open_shape_fall_back_to_it) {
    for (size_t i = 0; i < KM_COUNT(ops); i++) {
        km_call closed, open;
        KM_ASSERT_OK(describe(ops[i], 3, 5000, 1, false, &closed));
        KM_ASSERT_OK(describe(ops[i], 3, 5000, 1, true, &open));
        cr_assert_eq(km_op_at(ops[i])->generalize != NULL, takes_row_args(ops[i]));
        if (!takes_row_args(ops[i]))
            continue;
        cr_assert(km_op_at(ops[i])->generalize(&closed.problem));
        cr_assert_arr_eq(&closed.problem, &open.problem, sizeof open.problem);
        cr_assert_not(km_op_at(ops[i])->generalize(&closed.problem));
    }
}

static km_key key_for(km_op_id op, int64_t rows, int64_t columns, int64_t k, bool open) {
    const km_arch *arch = NULL;
    km_call call;
    km_recipe recipe = {0};
    km_unit unit = {0};
    KM_ASSERT_OK(km_arch_find("h100", &arch));
    KM_ASSERT_OK(describe(op, rows, columns, k, open, &call));
    KM_ASSERT_OK(km_op_at(op)->choose(&call.problem, arch, &recipe));
    KM_ASSERT_OK(km_unit_from_recipe(&recipe, arch, &unit));
    const km_key key = km_unit_key(&unit);
    km_unit_free(&unit);
    return key;
}

static bool same_key(km_key x, km_key y) {
    return memcmp(&x, &y, sizeof x) == 0;
}

Test(select, rows_and_k_share_kernels) {
    cr_assert(same_key(key_for(KM_OP_ARGMAX, 1, 32000, 1, false), key_for(KM_OP_TOPK, 999, 32000, 1, false)));
    cr_assert(same_key(key_for(KM_OP_SOFTMAX_TOPK, 1, 32000, 2, false),
                       key_for(KM_OP_SOFTMAX_TOPK, 99, 32000, 256, false)));
    cr_assert(same_key(key_for(KM_OP_TOPK, 1, 16, 4, false), key_for(KM_OP_TOPK, 1, 100, 10, false)));
    cr_assert(same_key(key_for(KM_OP_LOG_SOFTMAX, 1, 513, 1, true),
                       key_for(KM_OP_LOG_SOFTMAX, 99, 999999, 1, true)));
    cr_assert(
        same_key(key_for(KM_OP_TOPK, 1, 5000, 257, false), key_for(KM_OP_TOPK, 99, 131072, 2048, false)));
    cr_assert(
        same_key(key_for(KM_OP_SAMPLE, 1, 32000, 1, false), key_for(KM_OP_SAMPLE, 999, 32000, 1, false)));
    cr_assert(
        same_key(key_for(KM_OP_SOFTMAX, 1, 500, 1, false), key_for(KM_OP_LOG_SOFTMAX, 1, 500, 1, false)));
    cr_assert_not(
        same_key(key_for(KM_OP_ARGMAX, 1, 32000, 1, false), key_for(KM_OP_ARGMAX, 1, 32001, 1, false)));
}
