/* What the quantiser, the gate and RMSNorm share: results that may be FP8, and the choice of their teams. */
#pragma once

#include "ops/rows/teams/quantize.h"
#include "ops/rows/teams/team.h"

extern const char *const km_scale_names[];

#define KM_TEAM_FIELDS                                                                                       \
    [KM_QUANTIZE_COLUMNS] = {"columns", KM_FIELD_SIZE, .largest = KM_LARGEST_SIZE},                          \
    [KM_QUANTIZE_DTYPE] = {.name = "dtype", .kind = KM_FIELD_DTYPE},                                         \
    [KM_QUANTIZE_OUT_DTYPE] = {.name = "out_dtype", .kind = KM_FIELD_DTYPE},                                 \
    [KM_QUANTIZE_SCALES] = {"scales", KM_FIELD_CHOICE, .choices = km_scale_names},                           \
    [KM_QUANTIZE_OPEN_SHAPE] = {.name = "open_shape", .kind = KM_FIELD_FLAG}

/* The operands `scales` and `static_scale`, one of which goes with FP8 codes. */
#define KM_SCALE_OPERANDS(type)                                                                              \
    KM_OPERAND(type, scales, 2, 3, KM_WRITTEN | KM_OPTIONAL | KM_FOLDS, .dtypes = KM_DTYPE_SET(KMINT_F32)),  \
        KM_OPERAND(type, static_scale, 0, 1, KM_READ | KM_OPTIONAL, .dtypes = KM_DTYPE_SET(KMINT_F32))

/* Checked operands, of which only `input` must be given. */
typedef struct km_team_operands {
    const kmint_tensor *input;
    int64_t columns; /* of each result */
    const kmint_tensor *out, *codes, *scales, *static_scale;
    const char *codes_name;
    bool ue8m0;
} km_team_operands;

/* The same, from the argument struct of an op that has both `out` and `codes`. */
#define KM_TEAM_OPERANDS(args, columns)                                                                      \
    (&(km_team_operands){&(args)->input, columns, &(args)->out, &(args)->codes, &(args)->scales,             \
                         &(args)->static_scale, "codes", (args)->ue8m0 != 0})

static inline km_layer_params *km_layer_params_of(km_call *call) {
    return (km_layer_params *)call->params;
}

/* Checks the results against the input, and sets all of the call that the three ops share. */
kmint_status km_team_describe(km_op_id op, const km_team_operands *operands, km_call *call);

/* Checks that a tensor, if it is given, has the shape of the results and the input's dtype, and adds it to
 * the call as `view`. */
kmint_status km_team_add_like_result(km_call *call, const kmint_tensor *input, const char *name,
                                     const kmint_tensor *tensor, km_team_view *view);

kmint_status km_team_complete(km_problem *entry);
kmint_status km_team_expand(const km_problem *entry, km_problem_visitor visit, void *user);

/* Sets all of a recipe but its template and entry, with `own` as the last constant. An op that reduces along
 * the row by itself asks for `whole_rows`. */
void km_team_choose(const km_problem *problem, const km_arch *arch, bool whole_rows, kmint_constant own,
                    km_recipe *recipe);
void km_team_pack(const km_recipe *recipe, km_capacity capacity, km_call *call);
