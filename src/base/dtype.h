/* Names and sizes of element types. */
#pragma once

#include <kmint.h>
#include <stdbool.h>

/* "bf16", "e4m3" and so on; "none" for zero and "unknown" for a value outside the enum. */
const char *km_dtype_name(kmint_dtype dtype);

/* Reads our names and PyTorch's, in any case, with or without "torch."; zero if the text is neither. */
kmint_dtype km_dtype_parse(const char *text);

/* Zero for a value that names no type. */
static inline int km_dtype_bytes(kmint_dtype dtype) {
    switch (dtype) {
    case KMINT_I64: return 8;
    case KMINT_I32:
    case KMINT_F32: return 4;
    case KMINT_F16:
    case KMINT_BF16: return 2;
    case KMINT_U8:
    case KMINT_BOOL:
    case KMINT_E4M3:
    case KMINT_E5M2:
    case KMINT_E4M3FNUZ:
    case KMINT_E5M2FNUZ: return 1;
    default: return 0;
    }
}

static inline bool km_dtype_is_fp8(kmint_dtype dtype) {
    return dtype >= KMINT_E4M3 && dtype <= KMINT_E5M2FNUZ;
}

static inline bool km_dtype_is_fnuz(kmint_dtype dtype) {
    return dtype == KMINT_E4M3FNUZ || dtype == KMINT_E5M2FNUZ;
}

/* FP32, FP16 or BF16. */
static inline bool km_dtype_is_float(kmint_dtype dtype) {
    return dtype == KMINT_F32 || dtype == KMINT_F16 || dtype == KMINT_BF16;
}
