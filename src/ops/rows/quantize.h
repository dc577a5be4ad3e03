/* The FP8 quantiser. */
#pragma once

#include "ops/op.h"

enum {
    KM_QUANTIZE_COLUMNS,
    KM_QUANTIZE_DTYPE,
    KM_QUANTIZE_OUT_DTYPE,
    KM_QUANTIZE_SCALES /* zero for a scale per row */
};
