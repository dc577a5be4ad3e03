/* The places where code is looked for, as fetching and probing both see them. */
#pragma once

#include "jit/jit.h"
#include "jit/settings.h"
#include "store/remote.h"

#include <stdatomic.h>

enum { KM_WARNINGS_KEPT = 64 };

struct km_jit {
    km_store **packs;
    size_t pack_count;
    km_store *cache;
    km_remote *remote; /* NULL for none */

    bool may_compile;
    km_deadlines deadlines;
    km_logger logger;

    atomic_bool cache_examined; /* before the first kernel that must be stored */
    _Atomic uint64_t warned[KM_WARNINGS_KEPT];
    _Atomic int64_t counts[KM_COUNTER_COUNT];
};

kmint_status km_jit_open_with(const km_settings *settings, km_jit **jit);

/* Logs the thread's error message if `outcome` is a fault and the message is new. Returns `outcome`. */
km_outcome km_jit_report(km_jit *jit, km_outcome outcome);

/* What the cache and the remote must hold to serve a request: the installed compiler's code or, if there is
 * none or the driver is too old for it, any that the driver loads. The status says why this host cannot
 * compile, if it cannot; `compiler` is set if it can. */
kmint_status km_jit_query(const km_request *request, km_query *query, const km_compiler_info **compiler);

/* Tries each pack in turn. `pack` is set on a hit. */
km_outcome km_jit_find_in_packs(km_jit *jit, const km_query *query, km_buffer *sealed, km_record *record,
                                const km_store **pack);

/* A miss's reason, given those of two tiers. */
static inline km_outcome km_worse(km_outcome a, km_outcome b) {
    return a > b ? a : b;
}
