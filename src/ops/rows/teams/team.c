#include "ops/rows/teams/team.h"

#include "base/error.h"
#include "base/util.h"

km_team_params km_team_start(const kmint_tensor *input, int64_t columns) {
    const int64_t rows = input->shape[input->rank - 2];
    km_team_params team = {.all_rows = (uint64_t)(input->rank == 3 ? input->shape[0] * rows : rows),
                           .rows = (unsigned)rows,
                           .columns = (unsigned)columns,
                           .held = true};
    team.input = km_team_view_of(&team, input);
    return team;
}

km_team_view km_team_view_of(km_team_params *team, const kmint_tensor *tensor) {
    const int last = tensor->rank - 1;
    const int64_t bytes = km_dtype_bytes(tensor->dtype);
    const km_team_view view = {
        tensor->data, last == 2 && tensor->shape[0] > 1 ? tensor->strides[0] * bytes : 0,
        last > 0 && tensor->shape[last - 1] > 1 ? tensor->strides[last - 1] * bytes : 0,
        tensor->shape[last] > 1 ? tensor->strides[last] * bytes : 0};
    const uint64_t strides = (uint64_t)(view.batch_stride | view.row_stride),
                   access_mask = bytes == 1 ? 7 : 15;
    team->held &= tensor->strides[last] == 1 && strides <= UINT32_MAX &&
                  !(((uintptr_t)view.data | strides) & access_mask);
    return view;
}

bool km_team_has_shape(const kmint_tensor *input, const kmint_tensor *tensor, int64_t columns) {
    return tensor->rank == input->rank && tensor->shape[0] == input->shape[0] &&
           (input->rank == 2 || tensor->shape[1] == input->shape[1]) && km_columns_of(tensor) == columns;
}

kmint_status km_team_check_dtype(const char *op, const kmint_tensor *input, const char *name,
                                 const kmint_tensor *tensor) {
    if (km_tensor_given(tensor) && tensor->dtype != input->dtype)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: %s is %s; it must be %s, as the input is", op, name,
                       km_dtype_name(tensor->dtype), km_dtype_name(input->dtype));
    return KMINT_OK;
}

kmint_status km_team_add(const char *op, km_team_params *team, const kmint_tensor *input, const char *name,
                         const kmint_tensor *tensor, int64_t columns, km_team_view *view) {
    if (!km_tensor_given(tensor))
        return KMINT_OK;
    if (!km_team_has_shape(input, tensor, columns)) {
        kmint_tensor wanted = *input;
        wanted.shape[input->rank - 1] = columns;
        return km_fail(KMINT_ERROR_INVALID, "%s: the input is %s but %s is %s; it must be %s", op,
                       km_shape_text(input).text, name, km_shape_text(tensor).text,
                       km_shape_text(&wanted).text);
    }
    *view = km_team_view_of(team, tensor);
    return KMINT_OK;
}

kmint_status km_team_add_vector(const char *op, km_team_params *team, const kmint_tensor *input,
                                const char *name, const kmint_tensor *vector, km_team_view *view) {
    if (!km_tensor_given(vector))
        return KMINT_OK;
    if (vector->shape[0] != team->columns)
        return km_fail(KMINT_ERROR_INVALID, "%s: the input is %s but %s is %s; it must be [%u]", op,
                       km_shape_text(input).text, name, km_shape_text(vector).text, team->columns);
    *view = km_team_view_of(team, vector);
    return KMINT_OK;
}

void km_spaced_choose(const km_spaced_kernel *kernel, int32_t dtype, int32_t out_dtype, const km_arch *arch,
                      km_recipe *recipe) {
    *recipe =
        (km_recipe){.template_name = kernel->template_name,
                    .entry = kernel->entry,
                    .constants = {KM_TEAM_CONSTANTS(dtype, KM_TEAM_SPACED, kernel->run, kernel->held_steps),
                                  {"OUT_DTYPE", out_dtype ? out_dtype : dtype},
                                  kernel->constant},
                    .block = {.threads = {KM_SPACED_THREADS, 1, 1},
                              .shared_bytes = KM_TEAM_BUFFERS * sizeof(float) * KM_SPACED_THREADS,
                              .dependent_launch = arch->dependent_launch}};
}

bool km_rows_are_adjacent(const km_team_params *team) {
    return team->input.row_stride > 0 && team->input.row_stride < team->input.column_stride;
}

void km_spaced_pack(int64_t size, int run, int64_t span, int few_columns, km_call *call) {
    enum { MOST_GRID_X = 1 << 20 }; /* HIP counts a grid's threads along each dimension in 32 bits */
    km_team_params *team = (km_team_params *)call->params;
    const int64_t teams = KM_SPACED_THREADS / size;
    const int64_t spacing = km_rows_are_adjacent(team) ? km_min(km_ceil_pow2(team->rows), teams) : 1;
    team->team_size = (unsigned)size;
    team->team_shift = (unsigned)__builtin_ctzll((uint64_t)size);
    team->spacing_shift = (unsigned)__builtin_ctzll((uint64_t)spacing);
    team->teams = (unsigned)teams * (team->columns <= (unsigned)few_columns ? KM_ROWS_PER_THREAD : 1);
    team->steps = (unsigned)km_ceil_div(span, size * run);

    const int64_t blocks = km_ceil_div((int64_t)team->all_rows, team->teams);
    call->grid[1] = (uint32_t)km_ceil_div(blocks, MOST_GRID_X);
    call->grid[0] = (uint32_t)km_ceil_div(blocks, call->grid[1]);
    call->grid[2] = (uint32_t)km_ceil_div(team->columns, span);
}
