#include "gpu/logits.h"

#include "base/dtype.h"
#include "base/util.h"
#include "runtime/runtime.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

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
    return (logits_mass){peak, log(sum), temperature};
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
    cr_assert_eq(kmint_numerics_version(), 3, "a new numerics version needs its hashes");
    const uint64_t found = XXH3_64bits(results, bytes);
    cr_expect_eq(found, hash, "the hash is 0x%016lx, not 0x%016lx", found, hash);
}

void logits_launch_with(kmint_context *context, km_op_id op, const void *args, logits_geometry geometry) {
    km_call call;
    km_recipe recipe = {0};
    const km_plan *plan = NULL;
    KM_ASSERT_OK(km_op_at(op)->describe(args, &call));
    call.problem.field[KM_TILES_BLOCKS] = geometry.blocks;
    call.problem.field[KM_TILES_WARPS] = geometry.warps;
    KM_ASSERT_OK(km_op_at(op)->choose(&call.problem, km_gpu_device()->arch, &recipe));
    KM_ASSERT_OK(km_plan_from_recipe(context, &call.problem, &recipe, &plan));
    KM_ASSERT_OK(km_plan_launch(plan, &call, NULL));
}

logits_geometry logits_geometry_at(size_t index) {
    static const int shapes[][2] = {{1, 1}, {1, 3}, {1, 16}, {2, 8}, {4, 5}, {8, 1}, {16, 16}};
    if (index >= KM_COUNT(shapes) || (shapes[index][0] > 1 && !km_gpu_device()->arch->clusters))
        return (logits_geometry){0};
    return (logits_geometry){.blocks = shapes[index][0], .warps = shapes[index][1]};
}
