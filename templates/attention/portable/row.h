/* What the host needs to know of the portable kernel's shared memory. The templates include this file too. */
#pragma once

#include "attention/params.h"

/* The bytes that follow each row of a matrix, so that successive rows start in different banks. */
enum { KM_ATTENTION_ROW_PADDING = 16 };

/* The room for what a thread block keeps of its item, outside its registers. */
enum { KM_ATTENTION_ITEM_BYTES = 64 };

/* A row of a tile: one query of one head. */
typedef struct km_attention_row {
    km_key_span span;
    union {
        const void *mask; /* in a kernel that takes one */
        float *log_sum;   /* in any other */
    };
    void *out;
    int head, token;
    unsigned partial_row; /* where its results go instead of `out`, if its request is split */
    int state;
} km_attention_row;
