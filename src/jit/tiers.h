/* A km_jit's tiers, which are the places that hold compiled code: packs, the writable cache and the remote.
 */
#pragma once

#include "jit/jit.h"
#include "jit/settings.h"
#include "store/remote.h"

#include <stdatomic.h>

enum { KM_WARNINGS_KEPT = 64 };

typedef struct km_pack_summary km_pack_summary;

struct km_jit {
    km_store **packs;
    _Atomic(km_pack_summary *) *pack_summaries; /* one for each pack; NULL until it has been reviewed */
    size_t pack_count;
    km_store *cache;
    km_remote *remote; /* NULL for none */

    bool may_compile;
    bool compiles_ahead;
    km_deadlines deadlines;
    km_logger logger;

    atomic_bool cache_examined; /* km_jit_prepare_to_warm has run */
    /* Hashes of KM_WARNINGS_KEPT messages, in memory shared with forked workers so that they warn once. */
    _Atomic uint64_t *warned;
    _Atomic int64_t counts[KM_COUNTER_COUNT];
};

kmint_status km_jit_open_with(const km_settings *settings, km_jit **jit);

/* Logs a warning, unless it has been logged before. */
void km_jit_warn(km_jit *jit, const char *message);

/* Warns with the thread's error message if `outcome` is a fault. Returns `outcome`. */
km_outcome km_jit_report(km_jit *jit, km_outcome outcome);

/* Makes the query for the cache and the remote. It asks for the installed compiler's code, and sets
 * `compiler`. If there is no compiler, or the driver is too old for it, it asks for any code that the driver
 * loads, and fails with that reason. */
kmint_status km_jit_query(const km_request *request, km_query *query, const km_compiler_info **compiler);

/* Tries each pack in turn. After a fault, the error message is the last one's. */
km_outcome km_jit_find_in_packs(km_jit *jit, const km_query *query, km_buffer *sealed, km_record *record);

/* Of two tiers' reasons for a miss, the more serious one, which is the one to report. */
static inline km_outcome km_worse(km_outcome a, km_outcome b) {
    return a > b ? a : b;
}
