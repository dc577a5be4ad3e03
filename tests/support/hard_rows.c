#include "support/hard_rows.h"

#include "base/dtype.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>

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
