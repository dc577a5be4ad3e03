/* The argument of attention's kernels. Both the host and the templates include this file. */
#pragma once

/* A query's keys are summed in groups of this many, counted from the first one that it sees. */
enum { KM_KEY_GROUP = 16 };

/* Values of MASK_DTYPE beside F32, F16 and BF16. */
enum { KM_MASK_NONE = 0, KM_MASK_BOOL = -1 };

/* The bytes that follow each row in shared memory, so that successive rows start in different banks. */
enum { KM_ATTENTION_ROW_PADDING = 16 };

/* Strides count elements, and are 0 along a dimension that is shared or has size 1. */
typedef struct km_attention_view {
    void *data;
    long long batch_stride, head_stride, row_stride, column_stride;
} km_attention_view;

/* What one row of the mask lets a query see. */
typedef struct km_key_span {
    int first, end; /* no key outside [first, end) is visible; both are 0 if none is */
    float floor;    /* a key whose mask value is below this is hidden */
    int plain;      /* every key inside is visible and has no bias, so the mask need not be read again */
} __attribute__((aligned(16))) km_key_span;

/* A row of a tile, as listed in shared memory: one query of one head. */
typedef struct km_attention_row {
    km_key_span span;
    const void *query, *mask;
    void *out;
    int state;
} km_attention_row;

typedef struct km_attention_params {
    km_attention_view query, key, value, mask, out;
    /* With a mask: [span_batch, span_heads, span_queries]. Each size is 1 where the spans cannot differ. */
    km_key_span *spans;
    int *order; /* of the same shape: the order in which tiles take the queries, or null for their own */
    int span_batch, span_heads, span_queries;
    int batch, heads, queries, keys;
    int key_group, value_group; /* query heads to a head of key, and of value */
    int packed_heads;           /* successive query heads that share keys, values and mask, and so a tile */
    int tiles;                  /* to each set of packed heads */
    float scale;                /* times log2(e) */
    int causal;
    int query_aligned, key_aligned, value_aligned; /* rows are contiguous, and whole 16-byte packets */
    int out_aligned;                               /* rows are contiguous, and whole aligned words */
} km_attention_params;
