/* The rotary embedding. One kernel serves a dtype, at every shape and layout. */
#include "base/error.h"
#include "base/util.h"
#include "ops/rows/shared/entry.h"
#include "ops/rows/teams/team.h"

#include <inttypes.h>

/* A team has a thread for each run of pairs, up to the lanes of the narrowest warp. */
enum { RUN = 8, LARGEST_TEAM = 32 };

/* From MANY_HEADS in a call, which fill a GPU, a team takes SHARING_HEADS, so that they share a load of
 * angles. */
enum { MANY_HEADS = 8192, SHARING_HEADS = 4 };

enum { DTYPE };

static const km_field fields[] = {[DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE}, {0}};

static const km_operand operands[] = {
    KM_OPERAND(kmint_rotary_args, query, 3, 3, KM_READ | KM_FOLDS, .dtypes = KM_FLOAT_DTYPES),
    KM_OPERAND(kmint_rotary_args, key, 3, 3, KM_READ | KM_OPTIONAL | KM_FOLDS),
    KM_OPERAND(kmint_rotary_args, positions, 1, 1, KM_READ | KM_FOLDS,
               .dtypes = KM_DTYPE_SET(KMINT_I64) | KM_DTYPE_SET(KMINT_I32)),
    KM_OPERAND(kmint_rotary_args, table, 2, 2, KM_READ, .dtypes = KM_DTYPE_SET(KMINT_F32)),
    KM_OPERAND(kmint_rotary_args, query_out, 3, 3, KM_WRITTEN | KM_FOLDS, .may_be = {"query"}),
    KM_OPERAND(kmint_rotary_args, key_out, 3, 3, KM_WRITTEN | KM_OPTIONAL | KM_FOLDS, .may_be = {"key"}),
    KM_OPERAND(kmint_rotary_args, value, 3, 3, KM_READ | KM_OPTIONAL),
    KM_OPERAND(kmint_rotary_args, slots, 1, 1, KM_READ | KM_OPTIONAL,
               .dtypes = KM_DTYPE_SET(KMINT_I64) | KM_DTYPE_SET(KMINT_I32)),
    KM_OPERAND(kmint_rotary_args, key_cache, 3, 3, KM_WRITTEN | KM_OPTIONAL),
    KM_OPERAND(kmint_rotary_args, value_cache, 3, 3, KM_WRITTEN | KM_OPTIONAL),
    {0},
};

static const km_scalar scalars[] = {
    KM_FLAG(kmint_rotary_args, interleaved), KM_FLAG(kmint_rotary_args, inverse), {0}};

static kmint_status complete(km_problem *entry) {
    if (!entry->field[DTYPE])
        entry->field[DTYPE] = KMINT_BF16;
    return km_rows_complete_dtypes("rotary", &entry->field[DTYPE], &(int32_t){0});
}

/* Checks that a tensor has the query's width and dtype, and the given tokens and heads. */
static kmint_status check_like_query(const kmint_tensor *query, const char *name, const kmint_tensor *tensor,
                                     int64_t tokens, int64_t heads) {
    const int64_t wanted[] = {tokens, heads, query->shape[2]};
    if (tensor->dtype != query->dtype)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "rotary: %s is %s; it must be %s, as the query is", name,
                       km_dtype_name(tensor->dtype), km_dtype_name(query->dtype));
    if (tensor->shape[0] != wanted[0] || tensor->shape[1] != wanted[1] || tensor->shape[2] != wanted[2])
        return km_fail(KMINT_ERROR_INVALID, "rotary: query is %s but %s is %s; it must be %s",
                       km_shape_text(query).text, name, km_shape_text(tensor).text,
                       km_list_text(wanted, 3).text);
    return KMINT_OK;
}

static kmint_status check_one_for_each_token(const kmint_tensor *query, const char *name,
                                             const kmint_tensor *vector) {
    if (vector->shape[0] != query->shape[0])
        return km_fail(KMINT_ERROR_INVALID, "rotary: query is %s but %s is %s; the token counts must match",
                       km_shape_text(query).text, name, km_shape_text(vector).text);
    return KMINT_OK;
}

static kmint_status check_cache(const kmint_rotary_args *args) {
    const int given = km_tensor_given(&args->value) + km_tensor_given(&args->slots) +
                      km_tensor_given(&args->key_cache) + km_tensor_given(&args->value_cache);
    if (given == 0)
        return KMINT_OK;
    if (given < 4 || !km_tensor_given(&args->key))
        return km_fail(KMINT_ERROR_INVALID,
                       "rotary: writing a cache needs all of key, value, slots, key_cache and value_cache");
    const kmint_tensor *query = &args->query;
    const int64_t slots = args->key_cache.shape[0], heads = args->key.shape[1];
    KM_TRY(check_like_query(query, "value", &args->value, query->shape[0], heads));
    KM_TRY(check_like_query(query, "key_cache", &args->key_cache, slots, heads));
    KM_TRY(check_like_query(query, "value_cache", &args->value_cache, slots, heads));
    return check_one_for_each_token(query, "slots", &args->slots);
}

static kmint_status check_shapes(const kmint_rotary_args *args) {
    const kmint_tensor *query = &args->query, *table = &args->table;
    const int64_t tokens = query->shape[0];
    KM_TRY(check_like_query(query, "query_out", &args->query_out, tokens, query->shape[1]));
    if (km_tensor_given(&args->key) != km_tensor_given(&args->key_out))
        return km_fail(KMINT_ERROR_INVALID, "rotary: only one of key and key_out is given; they go together");
    if (km_tensor_given(&args->key)) {
        KM_TRY(check_like_query(query, "key", &args->key, tokens, args->key.shape[1]));
        KM_TRY(check_like_query(query, "key_out", &args->key_out, tokens, args->key.shape[1]));
    }
    KM_TRY(check_one_for_each_token(query, "positions", &args->positions));
    if (table->shape[0] < 1 || table->shape[1] < 2 || table->shape[1] % 2 ||
        table->shape[1] > query->shape[2])
        return km_fail(
            KMINT_ERROR_INVALID,
            "rotary: table is %s; it must have a row, and an even width from 2 to the heads' %" PRId64,
            km_shape_text(table).text, query->shape[2]);
    return KMINT_OK;
}

static kmint_status describe(const void *arguments, km_call *call) {
    const kmint_rotary_args *args = arguments;
    KM_TRY(km_check_operands("rotary", operands, args));
    KM_TRY(check_shapes(args));
    KM_TRY(check_cache(args));
    const bool has_key = km_tensor_given(&args->key);
    const bool has_cache = km_tensor_given(&args->slots);
    const int64_t tokens = args->query.shape[0], key_heads = has_key ? args->key.shape[1] : 0;
    const int64_t query_heads = args->query.shape[1], heads = query_heads + (1 + has_cache) * key_heads;
    const int64_t pairs = args->table.shape[1] / 2, runs = km_ceil_div(pairs, RUN);
    const int64_t team_size = km_min(km_ceil_pow2(runs), LARGEST_TEAM);
    /* Threads are counted in 32 bits. */
    if (tokens * heads > KM_LARGEST_SIZE / team_size)
        return km_fail(KMINT_ERROR_INVALID,
                       "rotary: %" PRId64 " tokens have %" PRId64
                       " heads each; at this width a call takes %" PRId64 " heads in all",
                       tokens, heads, KM_LARGEST_SIZE / team_size);

    const int64_t heads_per_team = tokens * heads < MANY_HEADS ? 1 : SHARING_HEADS;
    km_rotary_params *params = (km_rotary_params *)call->params;
    *params = (km_rotary_params){.team = km_team_start(&args->query, args->query.shape[2]),
                                 .positions = km_team_view_of(&(km_team_params){0}, &args->positions),
                                 .query_heads = (unsigned)query_heads,
                                 .key_heads = (unsigned)key_heads,
                                 .heads_per_team = (unsigned)heads_per_team,
                                 .query_teams = (unsigned)km_ceil_div(query_heads, heads_per_team),
                                 .key_teams = (unsigned)km_ceil_div(key_heads, heads_per_team),
                                 .pairs = (unsigned)pairs,
                                 .table_rows = (unsigned)args->table.shape[0],
                                 .positions_are_i64 = args->positions.dtype == KMINT_I64,
                                 .interleaved = args->interleaved != 0,
                                 .inverse = args->inverse != 0};
    km_team_params *team = &params->team;
    team->out = km_team_view_of(team, &args->query_out);
    params->table = km_team_view_of(team, &args->table);
    if (has_key) {
        params->key = km_team_view_of(team, &args->key);
        params->key_out = km_team_view_of(team, &args->key_out);
    }
    if (has_cache) {
        params->value = km_team_view_of(team, &args->value);
        params->key_cache = km_team_view_of(team, &args->key_cache);
        params->value_cache = km_team_view_of(team, &args->value_cache);
        params->slots = km_team_view_of(&(km_team_params){0}, &args->slots);
        params->slots_are_i64 = args->slots.dtype == KMINT_I64;
        params->cache_slots = (unsigned)args->key_cache.shape[0];
    }
    team->rows = params->query_teams + (1U + has_cache) * params->key_teams;
    team->all_rows = (uint64_t)tokens * team->rows;
    team->team_size = (unsigned)team_size;
    team->team_shift = (unsigned)__builtin_ctz(team->team_size);
    team->teams = KM_ROTARY_THREADS / team->team_size;
    team->steps = (unsigned)km_ceil_div(runs, team_size);
    team->held &= pairs % RUN == 0 && team->columns % RUN == 0 && team->steps == 1;
    call->empty = team->all_rows == 0;
    call->problem = (km_problem){KM_OP_ROTARY, {[DTYPE] = args->query.dtype}};
    return KMINT_OK;
}

static kmint_status choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe) {
    *recipe = (km_recipe){
        .template_name = "rows/teams/kernels/rotary.cuh",
        .entry = "kmint_rotary_kernel",
        .constants = {KM_TEAM_CONSTANTS(problem->field[DTYPE], KM_TEAM_PER_ROW, RUN, 1)},
        .block = {.threads = {KM_ROTARY_THREADS, 1, 1}, .dependent_launch = arch->dependent_launch}};
    return KMINT_OK;
}

static void pack(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    (void)recipe, (void)capacity;
    const km_team_params *team = (const km_team_params *)call->params;
    call->grid[0] = (uint32_t)km_ceil_div((int64_t)team->all_rows, team->teams);
    call->grid[1] = call->grid[2] = 1;
}

const km_op km_op_rotary = {.name = "rotary",
                            .fields = fields,
                            .operands = operands,
                            .scalars = scalars,
                            .complete = complete,
                            .expand = km_expand_as_is,
                            .entry_of = km_entry_as_is,
                            .describe = describe,
                            .choose = choose,
                            .pack = pack};
