/* The host's side of the kernels in which a team of threads takes a row: see templates/rows/teams/params.h.
 * No such kernel is compiled for one row count or layout. */
#pragma once

#include "ops/op.h"
#include "rows/teams/params.h"

/* The constants of templates/rows/teams/team.cuh, for the start of a recipe's list. */
#define KM_TEAM_CONSTANTS(dtype, kind, run, held_steps)                                                      \
    {"IN_DTYPE", dtype}, {"TEAM_KIND", kind}, {"RUN", run}, {                                                \
        "HELD_STEPS", held_steps                                                                             \
    }

static inline int64_t km_columns_of(const kmint_tensor *tensor) {
    return tensor->shape[tensor->rank - 1];
}

/* The parameters for walking `columns` columns of each row of a checked input. Launches set the rest. */
km_team_params km_team_start(const kmint_tensor *input, int64_t columns);

/* The view of a tensor whose runs the kernel loads or stores. It clears `held` if they are not aligned. */
km_team_view km_team_view_of(km_team_params *team, const kmint_tensor *tensor);

/* Checks that a tensor has the input's dtype, or is absent. */
kmint_status km_team_check_dtype(const char *op, const kmint_tensor *input, const char *name,
                                 const kmint_tensor *tensor);

/* Whether a tensor has the input's shape, but with `columns` columns. */
bool km_team_has_shape(const kmint_tensor *input, const kmint_tensor *tensor, int64_t columns);

/* Sets the view of a tensor that must have that shape, or be absent. */
kmint_status km_team_add(const char *op, km_team_params *team, const kmint_tensor *input, const char *name,
                         const kmint_tensor *tensor, int64_t columns, km_team_view *view);

/* Sets the view of a vector that must have an element for each column, or be absent. */
kmint_status km_team_add_vector(const char *op, km_team_params *team, const kmint_tensor *input,
                                const char *name, const kmint_tensor *vector, km_team_view *view);

typedef struct km_spaced_kernel {
    const char *template_name, *entry;
    int run, held_steps;
    kmint_constant constant; /* its own, if it has one */
} km_spaced_kernel;

/* The recipe of a kernel of spaced teams. `out_dtype` is zero for the input's. */
void km_spaced_choose(const km_spaced_kernel *kernel, int32_t dtype, int32_t out_dtype, const km_arch *arch,
                      km_recipe *recipe);

/* Whether a team's threads must be spaced out for loads to coalesce. */
bool km_rows_are_adjacent(const km_team_params *team);

/* Launches teams of `size` threads, a power of two, with runs of `run` columns. Each walks `span` columns: a
 * whole row, or a slice of a power of two. A thread takes several rows if they have at most `few_columns`. */
void km_spaced_pack(int64_t size, int run, int64_t span, int few_columns, km_call *call);
