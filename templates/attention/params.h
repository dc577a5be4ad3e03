/* The argument of attention's kernels. Both the host and the templates include this file. */
#pragma once

#include "primitives/divisor.h"

/* The units in which a query takes its keys. They are part of the definition in attention/numerics.cuh. */
enum { KM_KEY_GROUP = 16, KM_SEGMENT_KEYS = 512 };

/* Up to this size of head and value, every kernel folds segments on the chip. */
enum { KM_WIDEST_SHARED_FOLD = 128 };
#define KM_BLOCK_KEYS(head_size, value_size) ((head_size) <= 128 && (value_size) <= 128 ? 128 : 64)

/* The floats from one row of `partial_sums` to the next. */
#define KM_PARTIAL_PITCH(value_size) (((value_size) + 63) / 64 * 64)

/* Strides count elements. In a paged cache, a "batch" is a page and a "row" is a slot of that page. Packed
 * tensors have a batch stride of 0. */
typedef struct km_attention_view {
    void *data;
    long long batch_stride, head_stride, row_stride, column_stride;
} km_attention_view;

/* The same two strides of keys or values as multiples of a common unit, so that 32 bits number every row. */
typedef struct km_row_numbering {
    unsigned unit_bytes, batch_units, row_units;
} km_row_numbering;

/* A sequence: some queries, and the keys that they attend to. Keys are counted from `first_key`. */
typedef struct km_request {
    int first_token, queries; /* rows of query and out */
    int first_key, keys;      /* rows of key and value; the first is 0 in a paged cache */
    int first_position;       /* query i sees no key after first_position + i, which may be out of range */
} km_request;

/* int32 values in device memory. */
typedef struct km_int_vector {
    const int *data;
    long long stride;
} km_int_vector;

/* Values of MASK_DTYPE beside F32, F16 and BF16. */
enum { KM_MASK_NONE = 0, KM_MASK_BOOL = -1 };

/* Masked rows can share matrix instructions if their first visible keys are equal modulo this. */
enum { KM_MASK_PHASES = 32 };

/* The most runs of one entry's queries that are taken from a mask, and computed without it. */
enum { KM_MOST_PLAIN_REQUESTS = 64 };

/* What a mask does inside a span: nothing, hide some keys, or add a bias to some visible ones. A plain span
 * becomes "requested" when its query is given to the kernels that take no mask. */
enum { KM_SPAN_PLAIN, KM_SPAN_HOLES, KM_SPAN_BIASED, KM_SPAN_REQUESTED };

/* What one row of a mask lets a query see. */
typedef struct km_key_span {
    int first, end; /* no key outside [first, end) is visible; both are 0 if none is */
    float floor;    /* a key whose mask value is below this is hidden */
    int kind;
} __attribute__((aligned(16))) km_key_span;

/* A dense call's mask, and what the kernels in attention/mask/ make of it. */
typedef struct km_attention_mask {
    km_attention_view view;
    int batch, heads, queries; /* the shape of `spans` and `order`: 1 where the spans cannot differ */
    km_key_span *spans;
    int *order;                  /* the queries in the order in which masked tiles take them, or null */
    km_request *plain_requests;  /* of each entry: the queries that need no mask; null if heads differ */
    km_request *masked_requests; /* of each entry: just the count of the others, which `order` lists */
    int requests_per_entry;      /* plain ones; 1 in a batch, where a request's index must be its entry's */
} km_attention_mask;

typedef struct km_attention_params {
    km_attention_view query, key, value, out;
    km_attention_view query_tail; /* holds the query's columns from query_columns on, if there are any */
    int query_columns;
    int batch, heads;
    km_divisor key_heads, group; /* `group` successive query heads share a key head */
    /* Only for the portable kernel: if not 0, so many of those key heads are one head of key, and of value.
     */
    int key_repeats, value_repeats;

    /* Where the requests come from: attention/keys/requests.cuh. */
    km_request bounds;          /* every request of a dense call; otherwise the most queries and keys */
    const km_request *requests; /* of a dense call whose entries differ */
    km_int_vector starts;       /* [batch + 1], for packed queries */
    km_int_vector lengths;      /* [batch], for a paged cache */
    km_int_vector page_table;   /* the stride is that between a request's pages */
    long long page_table_row_stride;
    km_divisor page_size;
    unsigned last_page;
    km_row_numbering key_rows, value_rows; /* only for Hopper's kernel */

    int window;                           /* the most keys that a query sees; INT_MAX for no limit */
    float scale;                          /* times log2(e) */
    float softcap, two_over_softcap;      /* the first is times log2(e) */
    const float *key_scale, *value_scale; /* of an FP8 cache; null for 1 */
    const void *sinks;                    /* [heads], or null */
    long long sink_stride;
    int sink_dtype;

    /* Splitting: attention/schedule.cuh. A request is split if it has at most split_queries queries and more
     * than whole_segments segments, and its results fit into what is left of partial_rows. */
    int split_queries, whole_segments;
    /* If not 0, none is split where all together have as many segments as this number of the longest. */
    int even_requests;
    unsigned partial_rows; /* under 2^24 */
    float *partial_sums;   /* [partial_rows, KM_PARTIAL_PITCH] */
    float *partial_states; /* [partial_rows, 2]: the reference and the total */
    float *folded_sums;    /* for each thread block, where a kernel has no room for them on the chip */

    km_attention_mask mask;
    km_attention_view log_sums; /* one FP32 value for each row, or null. Always null with a mask. */
} km_attention_params;
