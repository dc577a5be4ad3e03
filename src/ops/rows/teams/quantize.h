/* The fields of the FP8 quantiser. The gate and RMSNorm, which can quantise their results, start with the
 * same. */
#pragma once

#include "ops/op.h"
#include "rows/teams/params.h"

enum {
    KM_QUANTIZE_COLUMNS, /* of the result */
    KM_QUANTIZE_DTYPE,
    KM_QUANTIZE_OUT_DTYPE,  /* of the codes; zero for none */
    KM_QUANTIZE_SCALES,     /* KM_SCALE_* */
    KM_QUANTIZE_OPEN_SHAPE, /* in entries only: the kernels of every column count */
    KM_QUANTIZE_FIELDS
};

enum { KM_ACT_AND_MUL_ACTIVATION = KM_QUANTIZE_FIELDS }; /* 0 for SiLU, 1 for GELU */
enum { KM_RMS_NORM_WEIGHT_DTYPE = KM_QUANTIZE_FIELDS };  /* zero for the input's, or no weight */

extern const km_field km_quantize_fields[];
