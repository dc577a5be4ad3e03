/* The arguments of the kernels in gemm_reference.cu. Both the host and the device include this file. */
#pragma once

/* Three dimensions of any dtype. A stride of 0 repeats an element. */
typedef struct ref_view {
    void *data;
    int dtype;
    long long shape[3];
    long long strides[3];
} ref_view;

/* Every byte of a buffer starts as this, which makes a NaN in each dtype, and one that no arithmetic gives.
 */
enum { REF_POISON = 0xff };

typedef enum ref_values {
    REF_NORMAL,       /* nearly: a sum of eight uniform numbers, which is the same on every compiler */
    REF_SAME_SIGN,    /* their magnitudes */
    REF_INTEGERS,     /* from -3 to 3 */
    REF_SCALES,       /* from 1/4 to 4 */
    REF_POWERS_OF_TWO /* from 1/2 to 2 */
} ref_values;

/* A window, starting at `first`, onto an endless array of random values. */
typedef struct ref_fill {
    ref_view to;
    long long first[3];
    unsigned seed;
    ref_values values;
    int delay_cycles; /* lets a dependent kernel start, then waits so long before it writes */
} ref_fill;

typedef struct ref_mismatch {
    long long at[3];
    double found, wanted, tolerance;
} ref_mismatch;

enum { REF_EXAMPLES = 4 };

typedef struct ref_report {
    unsigned long long wrong;
    unsigned long long unwritten;   /* of the wrong ones */
    unsigned long long touched;     /* elements of the whole buffer that are no longer poison */
    unsigned long long residues[2]; /* bit i: a wrong element's row, or column, is i modulo 64 */
    unsigned end[3];                /* the box around the wrong elements, with */
    unsigned inverted_start[3];     /* its start inverted, so that a report begins as zeros */
    float largest_c;                /* the least c that every element would have met */
    ref_mismatch examples[REF_EXAMPLES];
} ref_report;

typedef struct ref_product {
    ref_view a, b, out; /* b is [batch, N, K] */
    ref_view bias, a_scale, b_scale;
    int columns_per_scale;
    double c; /* 0 demands the exact result, rounded once */
} ref_product;
