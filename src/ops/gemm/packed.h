/* Packed 4-bit weights. A tensor holds one as U8 [N, bytes] or [E, N, bytes], with N rounded up to whole
 * octets. */
#pragma once

#include "gemm/formats/packed.h"
#include "ops/op.h"

enum { KM_LARGEST_PACKED_K = 1 << 24 };

/* Both are zero for a weight that is not packed. */
typedef struct km_packing {
    int format; /* a kmint_weight_format */
    int group;  /* the elements of K that share a scale; zero for all */
} km_packing;

/* The names of kmint_weight_format in manifests. */
extern const char *const km_weight_formats[];

static inline bool km_is_int4(km_packing packing) {
    return packing.format == KMINT_WEIGHT_INT4 || packing.format == KMINT_WEIGHT_INT4_ZEROS;
}

/* The entry of the kernel that packs such a weight. */
static inline km_problem km_pack_weight_entry(km_packing packing) {
    return (km_problem){KM_OP_PACK_WEIGHT, {packing.format, packing.group}};
}

/* Checks the packing of a weight with this K, and makes its group canonical. */
kmint_status km_check_packing(const char *op, km_packing *packing, int64_t k);

/* What an octet takes: for the scales of one group; for the codes and the scales of k; and in all. */
int km_group_bytes(km_packing packing);
int64_t km_code_bytes(int64_t k);
int64_t km_scale_bytes(km_packing packing, int64_t k);
int64_t km_octet_bytes(km_packing packing, int64_t k);

/* Checks that a tensor can hold packed weights of n by k. */
kmint_status km_check_packed_tensor(const char *op, const char *name, const kmint_tensor *packed,
                                    km_packing packing, int64_t n, int64_t k);

/* Does both checks for a product. `weight` arrives with the shape and dtype of the expanded weight, and gets
 * the address and the strides, in bytes, of the packed one. */
kmint_status km_view_packed_weight(const char *op, const char *name, const kmint_tensor *packed,
                                   km_packing *packing, kmint_dtype scale_dtype, kmint_tensor *weight);
