/* The formats of packed 4-bit weights, and the sizes of the layout in templates/gemm/formats/packed.h. */
#include "ops/gemm/packed.h"

#include "base/error.h"
#include "base/util.h"

#include <inttypes.h>

_Static_assert(KM_FORMAT_INT4 == KMINT_WEIGHT_INT4 && KM_FORMAT_INT4_ZEROS == KMINT_WEIGHT_INT4_ZEROS &&
                   KM_FORMAT_MXFP4 == KMINT_WEIGHT_MXFP4 && KM_FORMAT_NVFP4 == KMINT_WEIGHT_NVFP4,
               "the templates number the formats as the header does");

const char *const km_weight_formats[] = {"none", "int4", "int4_zeros", "mxfp4", "nvfp4", NULL};

kmint_status km_check_packing(const char *op, km_packing *packing, int64_t k) {
    if (!packing->format && packing->group)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: a group is given, but no format; only 4-bit weights have groups", op);
    if (!packing->format)
        return KMINT_OK;
    if ((unsigned)packing->format > KMINT_WEIGHT_NVFP4)
        return km_fail(KMINT_ERROR_INVALID, "%s: the format is %d; it must be a kmint_weight_format", op,
                       packing->format);
    const char *name = km_weight_formats[packing->format];
    if (km_is_int4(*packing)) {
        if (packing->group == k)
            packing->group = 0;
        if (packing->group && packing->group != 32 && packing->group != 64 && packing->group != 128)
            return km_fail(KMINT_ERROR_UNSUPPORTED,
                           "%s: a group is %d of K; in %s it must be 32, 64, 128 or all, and a shard must "
                           "hold whole groups",
                           op, packing->group, name);
    } else {
        const int fixed = packing->format == KMINT_WEIGHT_MXFP4 ? 32 : 16;
        if (packing->group && packing->group != fixed)
            return km_fail(KMINT_ERROR_INVALID, "%s: a group is %d of K; in %s it must be %d", op,
                           packing->group, name, fixed);
        packing->group = fixed;
    }
    if (k < 16 || k % 16 || k > KM_LARGEST_PACKED_K)
        return km_fail(
            KMINT_ERROR_UNSUPPORTED,
            "%s: K is %" PRId64 "; for a 4-bit weight it must be a multiple of 16, from 16 to 2^24", op, k);
    if (packing->group && k % packing->group)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: K is %" PRId64
                       ", which cuts a group of %d; a weight, or a shard of one, must hold whole groups",
                       op, k, packing->group);
    return KMINT_OK;
}

/* TMA copies multiples of 16 bytes. A stage has an even count of the smaller groups, so theirs need no
 * padding. */
int km_group_bytes(km_packing packing) {
    if (packing.format == KMINT_WEIGHT_INT4_ZEROS)
        return packing.group == 32 || packing.group == 64 ? 24 : 32;
    return packing.format == KMINT_WEIGHT_INT4 ? 16 : 8;
}

int64_t km_code_bytes(int64_t k) {
    return km_ceil_div(k, KM_CODE_BLOCK_K) * KM_CODE_BLOCK_BYTES;
}

int64_t km_scale_bytes(km_packing packing, int64_t k) {
    if (km_is_int4(packing) && packing.group == 32) /* these groups come in interleaved pairs */
        k = km_round_up(k, 64);
    return (packing.group ? km_ceil_div(k, packing.group) : 1) * km_group_bytes(packing);
}

/* A long octet is padded to whole cache lines, which then costs little. */
int64_t km_octet_bytes(km_packing packing, int64_t k) {
    return km_round_up(km_code_bytes(k) + km_scale_bytes(packing, k), k >= 2048 ? 128 : 16);
}

kmint_status km_check_packed_tensor(const char *op, const char *name, const kmint_tensor *packed,
                                    km_packing packing, int64_t n, int64_t k) {
    const int last = packed->rank - 1;
    const int64_t rows = km_round_up(n, 8), row_bytes = km_octet_bytes(packing, k) / 8;
    if (packed->dtype != KMINT_U8 || packed->shape[last - 1] != rows || packed->shape[last] != row_bytes)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: %s is %s in %s; a packed weight of %" PRId64 " by %" PRId64
                       " in this format must be %" PRId64 " by %" PRId64 " in u8",
                       op, name, km_shape_text(packed).text, km_dtype_name(packed->dtype), n, k, rows,
                       row_bytes);
    const bool experts_follow = last == 1 || packed->shape[0] <= 1 || packed->strides[0] == rows * row_bytes;
    if (rows && (packed->strides[last] != 1 || packed->strides[last - 1] != row_bytes || !experts_follow ||
                 (uintptr_t)packed->data % 16))
        return km_fail(
            KMINT_ERROR_INVALID,
            "%s: %s is at %p with strides %s; a packed weight must be contiguous and aligned to 16 bytes", op,
            name, packed->data, km_strides_text(packed).text);
    return KMINT_OK;
}

kmint_status km_view_packed_weight(const char *op, const char *name, const kmint_tensor *packed,
                                   km_packing *packing, kmint_dtype scale_dtype, kmint_tensor *weight) {
    const int last = weight->rank - 1;
    KM_TRY(km_check_packing(op, packing, weight->shape[last]));
    KM_TRY(km_check_packed_tensor(op, name, packed, *packing, weight->shape[last - 1], weight->shape[last]));
    if (km_is_int4(*packing) && scale_dtype != weight->dtype)
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       "%s: the scales of %s are %s but the input is %s; convert them to that before packing",
                       op, name, km_dtype_name(scale_dtype), km_dtype_name(weight->dtype));
    weight->data = packed->data;
    for (int i = 0; i <= last; i++)
        weight->strides[i] = packed->strides[i];
    return KMINT_OK;
}

kmint_status kmint_packed_row_bytes(kmint_weight_format format, int32_t group, int64_t k, int64_t *bytes) {
    km_packing packing = {(int)format, group};
    if (!format || !bytes)
        return km_fail(KMINT_ERROR_INVALID, "pack_weight: %s is missing", format ? "bytes" : "format");
    KM_TRY(km_check_packing("pack_weight", &packing, k));
    *bytes = km_octet_bytes(packing, k) / 8;
    return KMINT_OK;
}
