/* Checks of manifest entries that several row ops share. */
#pragma once

#include "ops/op.h"

/* An entry names its column count or has an open shape, but not both. */
kmint_status km_rows_check_width(const char *op, int32_t columns, bool open_shape);

/* Completes the dtypes of an op that computes in FP32 and writes the input's dtype or FP32. The input's is
 * FP32 by default, and the output's becomes zero if it is the same. */
kmint_status km_rows_complete_dtypes(const char *op, int32_t *dtype, int32_t *out_dtype);
