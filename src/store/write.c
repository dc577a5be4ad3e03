/* Writes to the cache. Each is one transaction, which also carries the counts and uses that were waiting. */
#include "store/connection.h"

#include "base/error.h"
#include "base/file.h"
#include "base/util.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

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
            return km_sql_add_count(db, KM_EVICTED, evicted);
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
    return km_sql_write_pending(store, user);
}

km_outcome km_store_heal(km_store *store) {
    const km_outcome outcome = km_store_check_structure(store);
    return outcome == KM_DONE ? km_store_run(store, KM_UPDATE, try_writing, NULL) : outcome;
}

typedef struct put_request {
    const km_record *record;
    bool keep_recent;
} put_request;

static int put(km_store *store, void *user) {
    const put_request *request = user;
    KM_SQL_TRY(km_sql_write_pending(store, NULL));
    sqlite3_stmt *removal;
    KM_SQL_TRY(sqlite3_prepare_v2(store->db, "DELETE FROM kernels WHERE key = ? AND compiler = ?", -1,
                                  &removal, NULL));
    sqlite3_bind_blob(removal, 1, &request->record->key, sizeof(km_key), SQLITE_STATIC);
    sqlite3_bind_text(removal, 2, request->record->compiler, -1, SQLITE_STATIC);
    KM_SQL_TRY(km_sql_finish(removal, sqlite3_step(removal)));
    KM_SQL_TRY(km_sql_insert_record(store->db, request->record));

    /* Eviction goes by `uses`, where the new record has no row yet, so it is safe whatever the clock did. */
    const km_use use = {sqlite3_last_insert_rowid(store->db), km_wall_clock()};
    const int64_t evict_before = request->keep_recent ? store->opened_at : INT64_MAX;
    KM_SQL_TRY(keep_under_cap(store, evict_before));
    KM_SQL_TRY(km_sql_write_uses(store->db, &use, 1));
    return keep_under_cap(store, evict_before); /* that row may have grown the file */
}

km_outcome km_store_put(km_store *store, const km_record *record, bool keep_recent) {
    put_request request = {record, keep_recent};
    return km_store_run(store, KM_CREATE, put, &request);
}

typedef struct seen_entry {
    const char *entry;
    bool known;
} seen_entry;

static int find_seen(km_store *store, void *user) {
    seen_entry *seen = user;
    sqlite3_stmt *row;
    KM_SQL_TRY(
        sqlite3_prepare_v2(store->db, "SELECT entry, checksum FROM seen WHERE entry = ?", -1, &row, NULL));
    sqlite3_bind_text(row, 1, seen->entry, -1, SQLITE_STATIC);
    const int step = sqlite3_step(row);
    seen->known = step == SQLITE_ROW && km_sql_seen_is_intact(row);
    return km_sql_finish(row, step);
}

static int add_seen(km_store *store, void *user) {
    const seen_entry *seen = user;
    const km_key checksum = km_checksum(seen->entry, strlen(seen->entry));
    KM_SQL_TRY(km_sql_write_pending(store, NULL));
    sqlite3_stmt *add;
    KM_SQL_TRY(sqlite3_prepare_v2(store->db, "INSERT OR REPLACE INTO seen (entry, checksum) VALUES (?, ?)",
                                  -1, &add, NULL));
    sqlite3_bind_text(add, 1, seen->entry, -1, SQLITE_STATIC);
    sqlite3_bind_blob(add, 2, &checksum, sizeof checksum, SQLITE_STATIC);
    KM_SQL_TRY(km_sql_finish(add, sqlite3_step(add)));
    return keep_under_cap(store, INT64_MAX);
}

km_outcome km_store_note_seen(km_store *store, const char *entry) {
    seen_entry seen = {entry, false};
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

typedef struct prune_job {
    const km_pruning *pruning;
    km_store_totals *left;
} prune_job;

static int prune(km_store *store, void *user) {
    const prune_job *job = user;
    const km_pruning *pruning = job->pruning;
    sqlite3 *db = store->db;
    KM_SQL_TRY(km_sql_write_pending(store, NULL));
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
    if (pruning->zero_counters)
        KM_SQL_TRY(km_sql_exec(db, "DELETE FROM counters"));
    return km_sql_total(store, job->left);
}

/* Without secure_delete, which some builds of SQLite turn on, freed pages are not copied into the journal.
 * Without spilling, nothing reaches the file before a commit. */
static int journal_in_memory(km_store *store, void *user) {
    (void)user;
    return km_sql_exec(store->db,
                       "PRAGMA journal_mode = MEMORY; PRAGMA secure_delete = OFF; PRAGMA cache_spill = OFF");
}

/* A full disk has no room for the journal. Going without comes last, as a crash then damages the cache; but a
 * dry run writes nothing, and so needs none. */
static km_outcome prune_on_any_disk(km_store *store, prune_job *job) {
    const bool dry_run = job->pruning->dry_run;
    if (!dry_run) {
        const km_outcome outcome = km_store_run(store, KM_UPDATE, prune, job);
        if (outcome != KM_UNAVAILABLE || !store->disk_failed)
            return outcome;
    }
    const km_outcome outcome = km_store_run(store, KM_READ, journal_in_memory, NULL);
    return outcome == KM_DONE ? km_store_run(store, dry_run ? KM_ROLL_BACK : KM_UPDATE, prune, job) : outcome;
}

km_outcome km_store_prune(km_store *store, const km_pruning *pruning, km_store_totals *left) {
    *left = (km_store_totals){0};
    km_outcome outcome = km_store_check_structure(store);
    if (outcome == KM_DONE)
        outcome = prune_on_any_disk(store, &(prune_job){pruning, left});
    if (outcome == KM_UNAVAILABLE || pruning->dry_run)
        return outcome;
    if (pruning->zero_counters)
        km_failures_reset(&store->folder);
    char aside[PATH_MAX];
    snprintf(aside, sizeof aside, "%s/" KM_ASIDE_NAME, store->folder.path);
    if (km_file_check_own(aside, km_is_store_file) == 0)
        unlink(aside);
    return outcome;
}
