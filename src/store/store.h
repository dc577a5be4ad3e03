/* Records in an SQLite file: the writable cache, or a pack.
 *
 * A store connects when it is used, and follows its file if that is replaced. It is thread-safe and works in
 * a forked child. It never logs: a fault is an outcome and a message. Visitors run with no lock held,
 * so they may block. */
#pragma once

#include "store/folder.h"
#include "store/record.h"

enum { KM_STORE_FORMAT = 1 };

/* The database in a cache's folder, and its second name, used if the first is another's file. */
#define KM_STORE_FILE "kernels.db"
#define KM_STORE_SECOND_FILE "kernels-v1.db"

typedef struct km_store km_store;

typedef enum km_store_mode {
    KM_STORE_USE,     /* creates the cache on the first write, and renames a damaged one */
    KM_STORE_INSPECT, /* only rolls back a write that a killed process left unfinished */
    KM_STORE_FROZEN   /* changes nothing at all */
} km_store_mode;

typedef struct km_store_options {
    const char *folder; /* NULL for the default */
    km_store_mode mode;
    uint64_t cap_bytes;
    double busy_seconds; /* the longest wait for another process's transaction */
    /* The folder was given as an option, not in the environment. The two modes that only read then use it
     * even on a network file system, where a cache is otherwise diverted to a folder on the node. */
    bool typed;
} km_store_options;

/* These open no file, and return NULL only when out of memory. */
km_store *km_store_open_cache(const km_store_options *options);
km_store *km_store_open_pack(const char *path);

/* Flushes first. Accepts NULL. */
void km_store_close(km_store *store);

/* Where a cache is. Its path is empty if there is no default folder. */
const km_folder *km_store_folder(const km_store *store);

/* A pack's file or a cache's folder. */
const char *km_store_name(const km_store *store);

/* ---- Reading. A cache that does not exist yet gives KM_ABSENT. ---- */

/* Seals the best match into `sealed`, and points `record` into it. Writes nothing. */
km_outcome km_store_find(km_store *store, const km_query *query, km_buffer *sealed, km_record *record);

typedef struct km_row {
    km_record record; /* if the row is not intact, its fields may hold anything but NULL */
    bool intact;
    int64_t used_at; /* microseconds since 1970; 0 in a pack */
} km_row;

typedef void (*km_row_visitor)(const km_row *row, void *user);
typedef void (*km_text_visitor)(const char *text, void *user);

/* Visits, in order of key, the rows whose key starts with these hexadecimal digits; "" for all. */
km_outcome km_store_each(km_store *store, const char *key_prefix, km_row_visitor visit, void *user);

/* Visits the recorded manifest entries in sorted order. KM_DAMAGED if any had to be left out. */
km_outcome km_store_each_seen(km_store *store, km_text_visitor visit, void *user);

/* Reads the whole file to check SQLite's own structures, which checksums do not cover. */
km_outcome km_store_check_structure(km_store *store);

typedef enum km_counter {
    KM_PACK_HITS,
    KM_CACHE_HITS,
    KM_REMOTE_HITS,
    KM_MISSES_ABSENT,
    KM_MISSES_COMPILER,
    KM_MISSES_DAMAGED,
    KM_MISSES_UNAVAILABLE,
    KM_COMPILED,
    KM_STORE_FAILURES,
    KM_COMPILE_MICROSECONDS,
    KM_EVICTED,
    KM_FALLBACKS,
    KM_COUNTER_COUNT
} km_counter;

const char *km_counter_name(km_counter counter);

typedef struct km_store_totals {
    int64_t kernels;
    int64_t seen;
    int64_t bytes;
    int64_t counters[KM_COUNTER_COUNT];
} km_store_totals;

km_outcome km_store_total(km_store *store, km_store_totals *totals);

/* ---- Writing a cache. KM_DAMAGED means that the file was renamed, so a retry starts a new one. ---- */

/* Creates the folder and the file if they are missing, and waits for no writer if they are there. */
km_outcome km_store_create(km_store *store);

/* Renames the database to kernels.damaged unless its structure is sound and it takes writes. */
km_outcome km_store_heal(km_store *store);

/* Stores a record, and evicts the least recently used down to the cap. With `keep_recent`, it fails rather
 * than evict one that has been used since the store was opened. */
km_outcome km_store_put(km_store *store, const km_record *record, bool keep_recent);

/* Records a manifest entry that a call used, for `kmint plan --seen`. Writes only if the entry is new. */
km_outcome km_store_note_seen(km_store *store, const char *entry);

/* Counts and the times of hits wait in memory for the next write, a flush, or the process's exit. A failure
 * to store on a full disk is recorded at once. */
void km_store_count(km_store *store, km_counter counter, int64_t amount);
void km_store_flush(km_store *store);

typedef struct km_pruning {
    uint64_t keep_bytes;
    double keep_seconds; /* since the last use */
    bool forget_seen;
    bool zero_counters;
    bool dry_run; /* do the same work, and roll it back */
} km_pruning;

/* Also removes damaged rows, and the file kernels.damaged. `left` gets the totals that remain. Close the
 * store afterwards: on a full disk it is left without a journal. */
km_outcome km_store_prune(km_store *store, const km_pruning *pruning, km_store_totals *left);

/* ---- Writing a pack ---- */

/* Fails unless a pack may be written at `path`: its folder is writable, and no file but a pack is there. */
kmint_status km_pack_check_output(const char *path);

/* Gives one record, which must stay valid until the next call. */
typedef kmint_status (*km_pack_source)(size_t index, km_record *record, void *user);

/* Takes `count` records with distinct keys, one at a time, and replaces `path` in one step. The same records
 * in the same order give the same bytes. */
kmint_status km_pack_write(const char *path, size_t count, km_pack_source source, void *user);
