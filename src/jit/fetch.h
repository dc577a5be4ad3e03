/* The state of one fetch, shared by jit.c and miss.c. */
#pragma once

#include "jit/tiers.h"

enum { KM_MOST_REFUSALS = 8 };

typedef struct km_fetch_job {
    km_jit *jit;
    const km_request *request;
    bool caller_waits; /* a call or a preload is waiting to load the code */
    km_query query;
    const km_compiler_info *compiler; /* NULL if this host cannot compile */
    km_outcome reason;                /* why the tiers tried so far missed */
    km_buffer faults;                 /* what was wrong with them, for the error if the fetch fails */
    km_key refused[KM_MOST_REFUSALS]; /* the checksums of code that the driver would not load */
    size_t refused_count;
    km_buffer *sealed;
    km_record *record;
    km_origin origin;
} km_fetch_job;

/* Fails a fetch that every tier missed and that may not or cannot compile, saying why and what to do. */
kmint_status km_fail_miss(const km_fetch_job *job);
