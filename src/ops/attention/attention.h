/* Attention: what its table, its checks and its recipes share. */
#pragma once

#include "ops/sequence.h"

enum { KM_LARGEST_HEAD_SIZE = 256 };

/* The fields of an entry, and then those that pick one of its kernels. */
enum {
    KM_ATTENTION_HEAD_SIZE,
    KM_ATTENTION_VALUE_SIZE,
    KM_ATTENTION_DTYPE,
    KM_ATTENTION_MASK_DTYPE, /* zero for no mask */
    KM_ATTENTION_KERNEL
};

/* No result depends on which of the two tiles computes it. */
typedef enum km_attention_kernel {
    KM_ATTENTION_TALL_TILES,  /* each warp has rows of its own */
    KM_ATTENTION_SHORT_TILES, /* for decoding: a pipeline of warps shares KM_SHORT_TILE_ROWS rows */
    KM_ATTENTION_SPANS,       /* before either, if there is a mask */
    KM_ATTENTION_ORDER        /* after the spans, if the mask differs between queries */
} km_attention_kernel;

enum { KM_SHORT_TILE_ROWS = 16 };

/* compose.c */
kmint_status km_attention_compose(const void *arguments, km_sequence *sequence);

/* recipe.c */
kmint_status km_attention_choose(const km_problem *problem, const km_arch *arch, km_recipe *recipe);
void km_attention_pack(const km_recipe *recipe, km_capacity capacity, km_call *call);
