#include "base/dtype.h"

#include "base/util.h"

#include <strings.h>

/* Our name first, then others in common use. */
static const char *const names[][4] = {
    [KMINT_DTYPE_NONE] = {"none"},
    [KMINT_F32] = {"f32", "fp32", "float32", "float"},
    [KMINT_F16] = {"f16", "fp16", "float16", "half"},
    [KMINT_BF16] = {"bf16", "bfloat16"},
    [KMINT_E4M3] = {"e4m3", "e4m3fn", "float8_e4m3fn", "fp8_e4m3"},
    [KMINT_E5M2] = {"e5m2", "float8_e5m2", "fp8_e5m2"},
    [KMINT_E4M3FNUZ] = {"e4m3fnuz", "float8_e4m3fnuz"},
    [KMINT_E5M2FNUZ] = {"e5m2fnuz", "float8_e5m2fnuz"},
    [KMINT_I64] = {"i64", "int64"},
    [KMINT_I32] = {"i32", "int32"},
    [KMINT_U8] = {"u8", "uint8"},
    [KMINT_BOOL] = {"bool"},
};

const char *km_dtype_name(kmint_dtype dtype) {
    return (size_t)dtype < KM_COUNT(names) ? names[dtype][0] : "unknown";
}

kmint_dtype km_dtype_parse(const char *text) {
    static const char prefix[] = "torch.";
    if (strncasecmp(text, prefix, sizeof prefix - 1) == 0)
        text += sizeof prefix - 1;
    for (size_t dtype = 0; dtype < KM_COUNT(names); dtype++)
        for (size_t i = 0; i < KM_COUNT(names[0]) && names[dtype][i]; i++)
            if (strcasecmp(text, names[dtype][i]) == 0)
                return (kmint_dtype)dtype;
    return KMINT_DTYPE_NONE;
}
