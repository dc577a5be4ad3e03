/* Checks of attention that run both on a GPU and in the emulator. Each draws one sequence of tokens, compares
 * its attention with FP64, and then requires the same bits wherever and however the sequence is placed. */
#pragma once

#include "support/test.h"

typedef struct km_attention_rig km_attention_rig;

struct km_attention_rig {
    kmint_dtype dtype;
    int heads, key_heads, head_size, value_size;
    int length; /* of the sequence; at least 40 */
    /* Makes a call whose tensors, each a whole allocation, are in host memory. It brings its own workspace.
     */
    void (*run)(const km_attention_rig *rig, kmint_attention_args args);
    const char *target; /* for `run` */
};

/* Padding on either side, chunks, single queries, packing, a static cache and odd layouts. */
void km_check_causal_attention(const km_attention_rig *rig);

/* A sliding window, with and without the keys that it has passed. */
void km_check_windowed_attention(const km_attention_rig *rig);

/* Hidden keys between visible ones, whatever they hold. */
void km_check_attention_with_holes(const km_attention_rig *rig);

/* Additive masks: each stand-in for minus infinity, and a bias that differs between heads. */
void km_check_additive_attention(const km_attention_rig *rig);

/* A negative scale, and one so large that a logit's rounding error would overflow a weight. */
void km_check_attention_scales(const km_attention_rig *rig);

/* The bytes from a tensor's first element to the end of its last. */
size_t km_tensor4_bytes(const kmint_tensor4 *tensor);
