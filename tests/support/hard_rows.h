/* Rows of logits that are hard for the ops on whole rows, on the host. */
#pragma once

#include "support/test.h"

typedef enum logits_pattern {
    LOGITS_NORMAL,
    LOGITS_ASCENDING,
    LOGITS_ALL_NAN,
    LOGITS_WIDENED, /* from BF16, and so with many ties */
    LOGITS_DESCENDING,
    LOGITS_CONSTANT,
    LOGITS_THREE_LEVELS,
    LOGITS_ALL_MASKED,
    LOGITS_TIES_AT_EDGES, /* on both sides of where a thread's, warp's or block's columns end */
    LOGITS_FEW_FINITE,
    LOGITS_SOME_NAN,
    LOGITS_SOME_INFINITY,
    LOGITS_ZEROS,    /* of both signs, and one value barely above them */
    LOGITS_ONE_LANE, /* the best values all go to the same thread of each warp */
    LOGITS_EXTREME,
    LOGITS_LOWEST,
    LOGITS_PEAKED,
    LOGITS_PATTERNS
} logits_pattern;

/* Row i has pattern i, and repeats after LOGITS_PATTERNS. */
typedef struct logits {
    kmint_dtype dtype;
    int64_t distinct_rows, columns;
    void *host; /* packed */
} logits;

logits logits_make(kmint_dtype dtype, int64_t distinct_rows, int64_t columns);
double logits_at(const logits *source, int64_t row, int64_t column);
