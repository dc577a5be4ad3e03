/* The caches and packs that commands work on. */
#pragma once

#include "cli/command.h"
#include "cli/output.h"
#include "jit/tiers.h"

typedef struct km_places {
    km_store **stores; /* the packs, then the cache */
    size_t count;
    km_store *cache; /* NULL if only packs were asked for */
    uint64_t cap_bytes;
} km_places;

typedef kmint_status (*km_places_work)(const km_args *args, const km_places *places);

/* Runs `work` on the packs that the operands name from `first_pack` on, and on the cache if --cache is given.
 * With no pack named, it runs on the packs and the cache that a call would use. */
kmint_status km_inspect(const km_args *args, size_t first_pack, km_places_work work);

/* Fails if the cache is on a network file system, and this role may not use the node's in its place. */
kmint_status km_refuse_network_cache(km_cache_role role, const km_args *args);

/* Fails if --cache or KMINT_CACHE names a folder that does not exist. */
kmint_status km_require_named_cache(const km_args *args, const km_store *cache);

/* Fails if KMINT_PACKS holds only colons, as "$A:$B" does when neither is set. */
kmint_status km_require_named_packs(const km_settings *settings);

/* A cache that does not exist yet is empty, which is no failure. */
static inline kmint_status km_outcome_status(km_outcome outcome) {
    return outcome <= KM_ABSENT ? KMINT_OK : KMINT_ERROR_CACHE;
}

/* Sets the members that describe a row in a --json report. */
void km_put_row(json_object *object, const km_row *row, const km_store *store);

typedef struct km_short_text {
    char text[32];
} km_short_text;

/* "1.5 MiB" */
km_short_text km_format_bytes(uint64_t bytes);

/* A row's last use in UTC, as ISO 8601 writes it; "-" if it has none. */
km_short_text km_format_use(const km_row *row);
