#include "gpu/logits.h"

#include "base/dtype.h"
#include "base/util.h"
#include "runtime/runtime.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static bool is_edge(int64_t column, int64_t columns) {
    return column == columns - 1 ||
           (column > 2 && ((column & (column - 1)) == 0 || (column & (column + 1)) == 0));
}

static double pattern_value(logits_pattern pattern, kmint_dtype dtype, int64_t column, int64_t columns,
                            uint64_t *seed) {
    const double normal = km_random_normal(seed);
    const double along = (double)column / (double)columns;
    const bool rare = km_random_between(seed, 0, columns) < 3 || column == columns * 2 / 3;
    const double largest = dtype == KMINT_F16 ? 65504 : 0x1.fep127;
    switch (pattern) {
    case LOGITS_ASCENDING: return 40 * along - 20;
    case LOGITS_ALL_NAN: return column % 2 ? NAN : -NAN;
    case LOGITS_WIDENED: return km_decode(KMINT_BF16, km_encode(KMINT_BF16, normal));
    case LOGITS_DESCENDING: return -9 * along;
    case LOGITS_CONSTANT: return 3.25;
    case LOGITS_THREE_LEVELS: return (double)km_random_between(seed, -1, 1);
    case LOGITS_ALL_MASKED: return -INFINITY;
    case LOGITS_TIES_AT_EDGES: return is_edge(column, columns) ? 7 : normal;
    case LOGITS_FEW_FINITE: return rare ? normal : -INFINITY;
    case LOGITS_SOME_NAN: return rare ? -NAN : column == 0 ? INFINITY : normal;
    case LOGITS_SOME_INFINITY: return rare ? INFINITY : normal;
    case LOGITS_ZEROS:
        return column == columns - 1 ? (dtype == KMINT_F16 ? 0x1p-24 : 1e-8) : copysign(0, normal);
    case LOGITS_ONE_LANE: return normal + (column % 128 < 4 ? 10 : 0);
    case LOGITS_EXTREME: return rare ? largest : largest * tanh(normal);
    case LOGITS_LOWEST: return -largest;
    case LOGITS_PEAKED: return normal + (rare ? 1028 : 1000);
    default: return 4 * normal;
    }
}

logits logits_make(kmint_dtype dtype, int64_t distinct_rows, int64_t columns) {
    cr_assert(km_dtype_is_float(dtype));
    const logits made = {dtype, distinct_rows, columns,
                         malloc((size_t)(distinct_rows * columns * km_dtype_bytes(dtype)))};
    cr_assert_not_null(made.host);
    uint64_t seed = (uint64_t)columns;
    for (int64_t row = 0; row < distinct_rows; row++)
        for (int64_t column = 0; column < columns; column++)
            km_put(made.host, dtype, (size_t)(row * columns + column),
                   pattern_value((logits_pattern)(row % LOGITS_PATTERNS), dtype, column, columns, &seed));
    return made;
}

double logits_at(const logits *source, int64_t row, int64_t column) {
    return km_get(source->host, source->dtype,
                  (size_t)(row % source->distinct_rows * source->columns + column));
}

kmint_tensor logits_upload(const logits *source, logits_layout layout) {
    const int64_t bytes = km_dtype_bytes(source->dtype);
    const int64_t stride = source->columns + layout.gap;
    const size_t size = (size_t)((layout.offset + layout.rows * stride - layout.gap) * bytes);
    cr_assert_gt(size, 0);
    char *image = malloc(size);
    cr_assert_not_null(image);
    memset(image, KM_POISON, size);
    for (int64_t row = 0; row < layout.rows; row++)
        memcpy(image + (layout.offset + row * stride) * bytes,
               (char *)source->host +
                   (row + layout.first_row) % source->distinct_rows * source->columns * bytes,
               (size_t)(source->columns * bytes));
    char *memory = km_gpu_copy_of(image, size);
    free(image);
    return (kmint_tensor){
        memory + layout.offset * bytes, source->dtype, 2, {layout.rows, source->columns}, {stride, 1}};
}

void logits_release(kmint_tensor uploaded, logits_layout layout) {
    km_gpu_free((char *)uploaded.data - layout.offset * km_dtype_bytes(uploaded.dtype));
}

logits_mass logits_mass_of(const logits *source, int64_t row, double temperature) {
    double peak = -INFINITY;
    double sum = 0;
    for (int64_t column = 0; column < source->columns; column++)
        peak = fmax(peak, logits_at(source, row, column));
    for (int64_t column = 0; column < source->columns; column++)
        sum += exp((logits_at(source, row, column) - peak) / temperature);
    return (logits_mass){peak, temperature > 0 ? log(sum) : NAN, temperature};
}

double logits_log_probability(logits_mass mass, double value) {
    return (value - mass.peak) / mass.temperature - mass.log_sum;
}

void logits_assert_close(double found, double wanted, double bound, const logits *source, int64_t row) {
    if (isfinite(wanted) ? !(fabs(found - wanted) <= bound) : isnan(wanted) ? !isnan(found) : found != wanted)
        cr_assert_fail("row %ld of %ld %s columns: %.9g is not within %g of %.9g", row, source->columns,
                       km_dtype_name(source->dtype), found, bound, wanted);
}

void logits_assert_golden(const void *results, size_t bytes, uint64_t hash) {
    if (km_gpu_device()->arch->version != 90)
        cr_skip_test("the hashes are those of sm_90, and this is %s", km_gpu_device()->arch->name);
    cr_assert_eq(kmint_numerics_version(), 1, "a new numerics version needs its hashes");
    const uint64_t found = XXH3_64bits(results, bytes);
    cr_expect_eq(found, hash, "the hash is 0x%016lx, not 0x%016lx", found, hash);
}

void logits_launch_with(kmint_context *context, km_op_id op, const void *args, km_select_geometry geometry) {
    km_call call;
    km_recipe recipe = {0};
    const km_plan *plan = NULL;
    KM_ASSERT_OK(km_op_at(op)->describe(args, &call));
    km_select_recipe(&call.problem, km_gpu_device()->arch, geometry, &recipe);
    KM_ASSERT_OK(km_plan_from_recipe(context, &call.problem, &recipe, &plan));
    KM_ASSERT_OK(km_plan_launch(plan, &call, NULL));
}

km_select_geometry logits_geometry(size_t index) {
    static const int shapes[][2] = {{1, 1}, {1, 3}, {1, 16}, {2, 8}, {4, 5}, {8, 1}, {16, 16}};
    if (index >= KM_COUNT(shapes) || (shapes[index][0] > 1 && !km_gpu_device()->arch->clusters))
        return (km_select_geometry){0};
    return (km_select_geometry){.blocks = shapes[index][0], .warps = shapes[index][1], .kept_steps = 2};
}
