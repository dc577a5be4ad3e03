/* Hard rows on the device, and what FP64 on the host makes of them. */
#pragma once

#include "ops/rows/tiles/tiles.h"
#include "support/gpu.h"
#include "support/hard_rows.h"

/* Rows on the device, with NaN before and between them. Row i is the source's row i + first_row, wrapped. */
typedef struct logits_layout {
    int64_t rows, first_row;
    int64_t offset, gap; /* elements before the first row, and between rows */
} logits_layout;

kmint_tensor logits_upload(const logits *source, logits_layout layout);
void logits_release(kmint_tensor uploaded, logits_layout layout);

/* A row's log_softmax is (x - peak) / temperature - log_sum. */
typedef struct logits_mass {
    double peak, log_sum, temperature;
} logits_mass;

logits_mass logits_mass_of(const logits *source, int64_t row, double temperature);
double logits_log_probability(logits_mass mass, double value);

/* Fails the test unless a result is within `bound` of the reference, or is the same infinity, or both are
 * NaN. */
void logits_assert_close(double found, double wanted, double bound, const logits *source, int64_t row);

/* Fails the test unless the hash of some results is the one that this numerics version has on sm_90. */
void logits_assert_golden(const void *results, size_t bytes, uint64_t hash);

/* The blocks that share a row, and the warps in each. */
typedef struct logits_geometry {
    int blocks, warps;
} logits_geometry;

/* Runs an op as its public function does, but with the given geometry. */
void logits_launch_with(kmint_context *context, km_op_id op, const void *args, logits_geometry geometry);

/* The geometries that the device allows, from one warp for a whole row to the most blocks; then no blocks. */
logits_geometry logits_geometry_at(size_t index);
