/* A record: compiled code, what it was made from, and one checksum over all of it. A *sealed* record is the
 * same serialised into one run of bytes. */
#pragma once

#include "base/buffer.h"
#include "base/key.h"

/* A view: it owns nothing. cache/schema.sql describes the fields. */
typedef struct km_record {
    km_key key;
    int compiler_version;
    int registers;
    const char *compiler;
    const char *target;
    const char *function;
    const char *problem;
    const char *options;
    const char *source;
    const char *headers;
    const void *code;
    size_t code_size;
} km_record;

/* The texts in their stored order: values with `record->` as the prefix, addresses with `&record->`. */
#define KM_RECORD_TEXTS(of)                                                                                  \
    { of compiler, of target, of function, of problem, of options, of source, of headers }

/* Which of a key's records will do. */
typedef struct km_query {
    km_key key;
    const char *compiler;  /* an exact build; NULL for any */
    int driver_version;    /* 0 for any */
    const km_key *refused; /* the checksums of code that the driver has refused to load */
    size_t refused_count;
} km_query;

/* How a request to a tier ended. The last two set the thread's error message. Where a look-up has several
 * reasons to miss, the greatest is reported. */
typedef enum km_outcome { KM_DONE, KM_ABSENT, KM_OTHER_COMPILER, KM_UNAVAILABLE, KM_DAMAGED } km_outcome;

km_key km_checksum(const void *bytes, size_t size);

/* Replaces the contents of `sealed` with the record as one run of bytes, led by its checksum. */
void km_record_seal(const km_record *record, km_buffer *sealed);

/* Points `record` into sealed bytes, unless they fail their checksum. */
bool km_record_unseal(const void *sealed, size_t size, km_record *record);

/* A driver loads the code of every compiler up to its own major version. */
static inline bool km_driver_loads(int driver_version, int compiler_version) {
    return driver_version == 0 || compiler_version / 1000 <= driver_version / 1000;
}

/* KM_DONE, or KM_OTHER_COMPILER for code that will not do; KM_DAMAGED, with no message, for a record filed
 * under the wrong key. */
km_outcome km_query_judge(const km_query *query, const km_record *record);
