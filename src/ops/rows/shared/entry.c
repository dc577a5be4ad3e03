#include "ops/rows/shared/entry.h"

#include "base/error.h"

kmint_status km_rows_check_width(const char *op, int32_t columns, bool open_shape) {
    if (open_shape && columns)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: open_shape covers every column count; columns must be left out", op);
    if (!open_shape && !columns)
        return km_fail(KMINT_ERROR_INVALID, "%s: columns is missing; it must be at least 1", op);
    return KMINT_OK;
}

kmint_status km_rows_complete_dtypes(const char *op, int32_t *dtype, int32_t *out_dtype) {
    if (!*dtype)
        *dtype = KMINT_F32;
    const kmint_dtype in = (kmint_dtype)*dtype, out = (kmint_dtype)*out_dtype;
    if (!km_dtype_is_float(in))
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: dtype is %s; it must be f32, bf16 or f16", op,
                       km_dtype_name(in));
    if (out == in)
        *out_dtype = 0;
    else if (out && out != KMINT_F32)
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       "%s: the output's dtype is %s; it must be f32 or the input's, %s", op,
                       km_dtype_name(out), km_dtype_name(in));
    return KMINT_OK;
}
