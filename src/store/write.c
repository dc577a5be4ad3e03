/* Writes to the cache. Each is one transaction, which also carries the counts and uses that were waiting. */
#include "store/connection.h"

#include "base/error.h"
#include "base/file.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

static int add_count(sqlite3 *db, km_counter counter, int64_t amount) {
    if (amount == 0)
        return SQLITE_OK;
    sqlite3_stmt *add;
    KM_SQL_TRY(sqlite3_prepare_v2(db,
                                  "INSERT INTO counters (name, value) VALUES (?1, ?2) ON CONFLICT (name) DO "
                                  "UPDATE SET value = value + ?2",
                                  -1, &add, NULL));
    sqlite3_bind_text(add, 1, km_counter_name(counter), -1, SQLITE_STATIC);
    sqlite3_bind_int64(add, 2, amount);
    return km_sql_finish(add, sqlite3_step(add));
}

static int write_uses(sqlite3 *db, const km_use *uses, size_t count) {
    sqlite3_stmt *stamp;
    KM_SQL_TRY(sqlite3_prepare_v2(
        db,
        "INSERT OR REPLACE INTO uses (kernel, used_at) SELECT id, max(?2, "
        "ifnull((SELECT used_at FROM uses WHERE kernel = ?1), 0)) FROM kernels WHERE id = ?1",
        -1, &stamp, NULL));
    int step = SQLITE_DONE;
    for (size_t i = 0; i < count && step == SQLITE_DONE; i++) {
        sqlite3_reset(stamp);
        sqlite3_bind_int64(stamp, 1, uses[i].kernel);
        sqlite3_bind_int64(stamp, 2, uses[i].at);
        step = sqlite3_step(stamp);
    }
    return km_sql_finish(stamp, step);
}

static int write_pending(km_store *store, void *user) {
    (void)user;
    for (km_counter counter = 0; counter < KM_COUNTER_COUNT; counter++)
        KM_SQL_TRY(add_count(store->db, counter, store->counts[counter]));
    return write_uses(store->db, (const km_use *)store->uses.data, store->uses.size / sizeof(km_use));
}

void km_store_flush_locked(km_store *store) {
    static const int64_t no_counts[KM_COUNTER_COUNT];
    if (store->options.mode != KM_STORE_USE ||
        (store->uses.size == 0 && memcmp(store->counts, no_counts, sizeof no_counts) == 0))
        return;
    /* This runs as a context is destroyed, perhaps between a failure and the reading of its message. */
    km_buffer message = {0};
    km_buffer_printf(&message, "%s", kmint_last_error());
    if (km_store_run_locked(store, KM_UPDATE, write_pending, NULL) != KM_DONE)
        km_set_error("%s", km_buffer_text(&message));
    km_buffer_free(&message);
}

/* Evicts, oldest first, records last used before `before`, until the file fits or none is left. */
static int evict(sqlite3 *db, uint64_t cap_bytes, int64_t before, bool *fits) {
    for (int64_t evicted = 0;; evicted++) {
        int64_t bytes, oldest = -1;
        KM_SQL_TRY(km_sql_size(db, &bytes));
        *fits = (uint64_t)bytes <= cap_bytes;
        if (!*fits)
            KM_SQL_TRY(km_sql_integer(
                db, "SELECT kernel FROM uses WHERE used_at < ? ORDER BY used_at LIMIT 1", before, &oldest));
        if (oldest < 0)
            return add_count(db, KM_EVICTED, evicted);
        KM_SQL_TRY(km_sql_integer(db, "DELETE FROM kernels WHERE id = ?", oldest, NULL));
        if (sqlite3_changes(db) == 0)
            return SQLITE_CORRUPT;
    }
}

static int keep_under_cap(km_store *store, int64_t evict_before) {
    bool fits;
    KM_SQL_TRY(evict(store->db, store->options.cap_bytes, evict_before, &fits));
    if (fits)
        return SQLITE_OK;
    return km_sql_refuse("its cap of %" PRIu64 " bytes is too small for this work; raise KMINT_CACHE_SIZE",
                         store->options.cap_bytes);
}

static int do_nothing(km_store *store, void *user) {
    (void)store;
    (void)user;
    return SQLITE_OK;
}

km_outcome km_store_create(km_store *store) {
    return km_store_run(store, KM_OPEN, do_nothing, NULL);
}

/* SQLite begins a write transaction on a read-only file without complaint; only a statement shows it. */
static int try_writing(km_store *store, void *user) {
    KM_SQL_TRY(km_sql_exec(store->db, "DELETE FROM counters WHERE name IS NULL"));
    return write_pending(store, user);
}

km_outcome km_store_heal(km_store *store) {
    const km_outcome outcome = km_store_check_structure(store);
    return outcome == KM_DONE ? km_store_run(store, KM_UPDATE, try_writing, NULL) : outcome;
}

typedef struct insertion {
    const km_record *record;
    bool spare_own;
} insertion;

static int put(km_store *store, void *user) {
    const insertion *adding = user;
    KM_SQL_TRY(write_pending(store, NULL));
    sqlite3_stmt *removal;
    KM_SQL_TRY(sqlite3_prepare_v2(store->db, "DELETE FROM kernels WHERE key = ? AND compiler = ?", -1,
                                  &removal, NULL));
    sqlite3_bind_blob(removal, 1, &adding->record->key, sizeof(km_key), SQLITE_STATIC);
    sqlite3_bind_text(removal, 2, adding->record->compiler, -1, SQLITE_STATIC);
    KM_SQL_TRY(km_sql_finish(removal, sqlite3_step(removal)));
    KM_SQL_TRY(km_sql_insert_record(store->db, adding->record));

    /* Eviction goes by `uses`, where the new record has no row yet, so it is safe whatever the clock did. */
    const km_use use = {sqlite3_last_insert_rowid(store->db), km_wall_clock()};
    const int64_t evict_before = adding->spare_own ? store->opened_at : INT64_MAX;
    KM_SQL_TRY(keep_under_cap(store, evict_before));
    KM_SQL_TRY(write_uses(store->db, &use, 1));
    return keep_under_cap(store, evict_before); /* that row may have grown the file */
}

km_outcome km_store_put(km_store *store, const km_record *record, bool spare_own) {
    insertion adding = {record, spare_own};
    return km_store_run(store, KM_CREATE, put, &adding);
}

typedef struct sighting {
    const char *entry;
    bool known;
} sighting;

static int find_seen(km_store *store, void *user) {
    sighting *seen = user;
    sqlite3_stmt *row;
    KM_SQL_TRY(
        sqlite3_prepare_v2(store->db, "SELECT entry, checksum FROM seen WHERE entry = ?", -1, &row, NULL));
    sqlite3_bind_text(row, 1, seen->entry, -1, SQLITE_STATIC);
    const int step = sqlite3_step(row);
    seen->known = step == SQLITE_ROW && km_sql_seen_is_intact(row);
    return km_sql_finish(row, step);
}

static int add_seen(km_store *store, void *user) {
    const sighting *seen = user;
    const km_key checksum = km_checksum(seen->entry, strlen(seen->entry));
    KM_SQL_TRY(write_pending(store, NULL));
    sqlite3_stmt *add;
    KM_SQL_TRY(sqlite3_prepare_v2(store->db, "INSERT OR REPLACE INTO seen (entry, checksum) VALUES (?, ?)",
                                  -1, &add, NULL));
    sqlite3_bind_text(add, 1, seen->entry, -1, SQLITE_STATIC);
    sqlite3_bind_blob(add, 2, &checksum, sizeof checksum, SQLITE_STATIC);
    KM_SQL_TRY(km_sql_finish(add, sqlite3_step(add)));
    return keep_under_cap(store, INT64_MAX);
}

km_outcome km_store_note_seen(km_store *store, const char *entry) {
    sighting seen = {entry, false};
    const km_outcome outcome = km_store_run(store, KM_OPEN, find_seen, &seen);
    if (seen.known || outcome != KM_DONE)
        return outcome;
    return km_store_run(store, KM_CREATE, add_seen, &seen);
}

/* SQLite lets a statement go on after the row that it has just read is deleted. */
static int remove_damaged(sqlite3 *db, const char *select, bool (*is_intact)(sqlite3_stmt *),
                          const char *delete) {
    sqlite3_stmt *rows, *removal = NULL;
    KM_SQL_TRY(sqlite3_prepare_v2(db, select, -1, &rows, NULL));
    int step = sqlite3_prepare_v2(db, delete, -1, &removal, NULL);
    while (step == SQLITE_OK && (step = sqlite3_step(rows)) == SQLITE_ROW) {
        if (!is_intact(rows)) {
            sqlite3_bind_value(removal, 1, sqlite3_column_value(rows, sqlite3_column_count(rows) - 1));
            sqlite3_step(removal);
        }
        step = sqlite3_reset(removal);
    }
    sqlite3_finalize(removal);
    return km_sql_finish(rows, step);
}

static bool kernel_is_intact(sqlite3_stmt *row) {
    km_record record;
    km_buffer sealed = {0};
    const bool intact = km_sql_read_record(row, &record, &sealed) || sealed.failed;
    km_buffer_free(&sealed);
    return intact;
}

static int prune(km_store *store, void *user) {
    const km_pruning *pruning = user;
    sqlite3 *db = store->db;
    KM_SQL_TRY(write_pending(store, NULL));
    KM_SQL_TRY(remove_damaged(db, "SELECT " KM_RECORD_COLUMNS ", id FROM kernels", kernel_is_intact,
                              "DELETE FROM kernels WHERE id = ?"));
    KM_SQL_TRY(remove_damaged(db, "SELECT entry, checksum, entry FROM seen", km_sql_seen_is_intact,
                              "DELETE FROM seen WHERE entry = ?"));
    if (pruning->forget_seen)
        KM_SQL_TRY(km_sql_exec(db, "DELETE FROM seen"));
    const double oldest_kept = (double)km_wall_clock() - 1e6 * pruning->keep_seconds;
    bool fits;
    KM_SQL_TRY(evict(db, 0, oldest_kept > 0 ? (int64_t)oldest_kept : 0, &fits));
    KM_SQL_TRY(evict(db, pruning->keep_bytes, INT64_MAX, &fits));
    return pruning->zero_counters ? km_sql_exec(db, "DELETE FROM counters") : SQLITE_OK;
}

/* Without secure_delete, which some builds of SQLite turn on, freed pages are not copied into the journal. */
static int journal_in_memory(km_store *store, void *user) {
    (void)user;
    return km_sql_exec(store->db, "PRAGMA journal_mode = MEMORY; PRAGMA secure_delete = OFF");
}

/* A full disk has no room for the journal. Going without comes last, as a crash then damages the cache. */
static km_outcome prune_on_any_disk(km_store *store, const km_pruning *pruning) {
    km_outcome outcome = km_store_run(store, KM_UPDATE, prune, (void *)pruning);
    if (outcome != KM_UNAVAILABLE || !store->disk_failed)
        return outcome;
    outcome = km_store_run(store, KM_READ, journal_in_memory, NULL);
    return outcome == KM_DONE ? km_store_run(store, KM_UPDATE, prune, (void *)pruning) : outcome;
}

km_outcome km_store_prune(km_store *store, const km_pruning *pruning) {
    km_outcome outcome = km_store_check_structure(store);
    if (outcome == KM_DONE)
        outcome = prune_on_any_disk(store, pruning);
    if (outcome == KM_UNAVAILABLE)
        return outcome;
    if (pruning->zero_counters)
        km_failures_reset(&store->folder);
    char aside[PATH_MAX];
    snprintf(aside, sizeof aside, "%s/" KM_ASIDE_NAME, store->folder.path);
    if (km_file_check_own(aside, km_is_store_file) == 0)
        unlink(aside);
    return outcome;
}
