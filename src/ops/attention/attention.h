/* What the three attention ops share: dense, paged and packed calls all run the same kinds of kernel. */
#pragma once

#include "ops/sequence.h"

typedef struct km_attention_params km_attention_params; /* templates/attention/params.h */

enum { KM_LARGEST_HEAD_SIZE = 256 };

/* The only wider heads: those of multi-head latent attention, whose values are its keys' first columns. */
enum { KM_MLA_HEAD_SIZE = 576, KM_MLA_VALUE_SIZE = 512 };

/* The fields of an entry, and then those that pick one of its kernels. */
enum {
    KM_ATTENTION_HEAD_SIZE,
    KM_ATTENTION_VALUE_SIZE,
    KM_ATTENTION_DTYPE,
    KM_ATTENTION_CACHE_DTYPE, /* of FP8 keys and values; zero where they have the query's */
    KM_ATTENTION_SOFTCAP,
    KM_ATTENTION_MASK_DTYPE, /* zero for no mask */
    KM_ATTENTION_KERNEL
};

/* No result depends on which kind of tile computes it. */
typedef enum km_attention_kernel {
    KM_ATTENTION_TALL_TILES,    /* for prefills and mixed batches */
    KM_ATTENTION_MEDIUM_TILES,  /* for verifying: no request has over KM_MEDIUM_TILE_ROWS rows for a key head
                                 */
    KM_ATTENTION_SHORT_TILES,   /* for decoding: none has over KM_SHORT_TILE_ROWS */
    KM_ATTENTION_GENERAL_TILES, /* for any alignment and strides, which the three above need not take */
    KM_ATTENTION_GENERAL_SHORT_TILES, /* the same, for up to two short tiles */
    KM_ATTENTION_MERGE,               /* after the tiles, if a request may be split */
    KM_ATTENTION_SPANS,               /* before the tiles, if there is a mask */
    KM_ATTENTION_ORDER                /* after the spans, if they differ between queries */
} km_attention_kernel;

enum { KM_SHORT_TILE_ROWS = 16, KM_MEDIUM_TILE_ROWS = 64 };

/* The thread blocks for which `folded_sums` has room, each for 128 rows of up to 256 columns. */
enum { KM_MOST_ATTENTION_BLOCKS = 144 };

/* True if the view of the values is that of the keys, so that a kernel need only load the keys. */
static inline bool km_attention_values_are_keys(const int32_t *field) {
    return field[KM_ATTENTION_HEAD_SIZE] == KM_MLA_HEAD_SIZE;
}

static inline kmint_dtype km_attention_cache_dtype(const int32_t *field) {
    return (
        kmint_dtype)field[field[KM_ATTENTION_CACHE_DTYPE] ? KM_ATTENTION_CACHE_DTYPE : KM_ATTENTION_DTYPE];
}

/* Whether a row of keys, and one of values, is a whole number of 16-byte packets. */
static inline bool km_attention_has_whole_packets(const int32_t *field) {
    const int32_t sizes = field[KM_ATTENTION_HEAD_SIZE] | field[KM_ATTENTION_VALUE_SIZE];
    return sizes * km_dtype_bytes(km_attention_cache_dtype(field)) % 16 == 0;
}

/* ---- entries.c: for the ops' tables ---- */
extern const km_field km_attention_fields[], km_paged_attention_fields[], km_varlen_attention_fields[];
kmint_status km_attention_complete(km_problem *entry);
kmint_status km_attention_expand_unmasked(const km_problem *entry, km_problem_visitor visit, void *user);
kmint_status km_attention_expand_dense(const km_problem *entry, km_problem_visitor visit, void *user);

/* ---- launches.c: from a call's checked arguments to its launches. The sequence's entry must be set. ---- */

/* What the host knows of a call's requests. These only affect speed. */
typedef struct km_attention_load {
    int64_t tokens;      /* the queries of all requests together */
    int64_t max_queries; /* of one request */
    int64_t max_keys;    /* likewise */
} km_attention_load;

/* Decides which requests may be split, and takes the workspace: it sets split_queries and all after it. */
void km_attention_take_workspace(km_sequence *sequence, km_attention_params *p, km_attention_load load);

/* Appends the unmasked tiles' kernel and, if a request may be split, the merge. It sets key_rows and
 * value_rows. The views must have a stride of 0 along any dimension of size 1. Without the folded_sums that
 * they need, the tiles are general. */
void km_attention_add_launches(km_sequence *sequence, km_attention_params *p, km_attention_load load);

/* Appends one launch. */
void km_attention_add_kernel(km_sequence *sequence, const km_attention_params *p, km_attention_kernel kernel,
                             kmint_dtype mask_dtype);

/* ---- hopper.c: tall, medium and short tiles of 16 bits without a mask, by a template in attention/hopper/
 * ---- */
void km_attention_choose_hopper(const int32_t *field, const km_arch *arch, km_recipe *recipe);
void km_attention_pack_hopper(const km_recipe *recipe, km_capacity capacity, km_call *call);

/* ---- portable.c: all other tiles ---- */
void km_attention_choose_portable(const int32_t *field, const km_arch *arch, km_recipe *recipe);
void km_attention_pack_portable(const km_recipe *recipe, km_capacity capacity, km_call *call);

/* ---- mask.c: the spans and the order ---- */
void km_attention_choose_mask(const int32_t *field, const km_arch *arch, km_recipe *recipe);
void km_attention_pack_mask(km_call *call);

/* The templates' MASK_DTYPE. */
int64_t km_attention_mask_constant(const int32_t *field);
