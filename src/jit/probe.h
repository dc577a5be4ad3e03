/* What a fetch would find, without compiling, counting, asking the remote, or, in a jit whose mode is
 * KM_STORE_FROZEN, touching any file. */
#pragma once

#include "jit/jit.h"
#include "store/store.h"

typedef struct km_probe {
    km_outcome outcome;   /* KM_DONE for a hit, whose checksum held; else why it would miss */
    km_origin origin;     /* of a hit: a pack or the cache */
    const char *compiler; /* the build that the cache was asked for; NULL for any, or after a hit in a pack */
    int compiler_version; /* of a hit's code */
} km_probe;

/* Reads the request's unit, key and driver version. Each distinct fault is logged once, as a warning. */
km_probe km_jit_probe(km_jit *jit, const km_request *request);

/* The same, as if the cache were empty. */
km_probe km_jit_probe_packs(km_jit *jit, const km_request *request);

/* Hashes of a unit's parts, which tell what has changed between two units of one target. */
typedef struct km_fingerprint {
    uint64_t recipe;    /* the stub: constants, prelude and the template's name */
    uint64_t templates; /* the text of the template and of what it includes */
} km_fingerprint;

km_fingerprint km_unit_fingerprint(const km_unit *unit);
km_fingerprint km_record_fingerprint(const km_record *record);

/* Visits every row of the packs, and of the cache if asked to. A record's problem is only one of those that
 * share its key. */
void km_jit_survey(km_jit *jit, bool with_cache, km_row_visitor visit, void *user);

/* Visits the manifest entries, each a JSON object, that calls recorded in a cache. `folder` is NULL for the
 * one that the environment names. Fails if there is no cache there, or if it cannot all be read. */
kmint_status km_seen_each(const char *folder, km_text_visitor visit, void *user);
