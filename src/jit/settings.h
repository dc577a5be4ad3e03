/* A context's options, completed from the environment. */
#pragma once

#include "base/log.h"
#include "store/store.h"

/* In seconds. docs/cache.md states them. */
typedef struct km_deadlines {
    double compile;     /* for another thread or process that is compiling the same key */
    double busy;        /* for another process's transaction */
    double remote;      /* for one request to the remote */
    double remote_rest; /* how long a remote that failed is left alone */
} km_deadlines;

/* The strings are those of the options or of the environment, not copies. */
typedef struct km_settings {
    const char *cache;  /* NULL for the default folder */
    bool cache_typed;   /* it came from the options, not the environment; see km_store_options */
    const char *packs;  /* "" for none */
    const char *remote; /* "" for none */
    uint64_t cache_bytes;
    bool may_compile;
    bool compiles_ahead;
    km_store_mode mode;
    km_deadlines deadlines;
    km_logger logger;
} km_settings;

/* `options` may be NULL. */
kmint_status km_settings_read(const kmint_options *options, km_settings *settings);

/* Reads a number of bytes such as 2048, 500M, 1.5 GiB or 2GB. `name` is for the message. */
kmint_status km_parse_bytes(const char *name, const char *text, uint64_t *bytes);

/* The writable cache that these settings name; NULL when out of memory. Warns if it was diverted. */
km_store *km_settings_open_cache(const km_settings *settings);
