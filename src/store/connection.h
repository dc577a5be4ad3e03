/* What the files of src/store share: a store's state, and the one way to run SQL on it. Each file below
 * uses only those that follow it. */
#pragma once

#include "base/error.h"
#include "store/store.h"

#include <sqlite3.h>

/* The text of cache/schema.sql. */
extern const char km_schema[];

/* A hit: the kernel's row id, and the time in microseconds since 1970. */
typedef struct km_use {
    int64_t kernel;
    int64_t at;
} km_use;

struct km_store {
    km_store *next; /* in the process's list */
    bool is_pack;
    km_store_options options;
    km_folder folder;
    char path[PATH_MAX];
    int64_t opened_at;

    sqlite3 *db;
    struct stat file;  /* as it was when `db` was opened */
    double busy_until; /* when the current wait for another process's lock ends; 0 if none has begun */
    bool stalled;      /* the last wait for another process's lock timed out */
    bool disk_failed;  /* the last work failed in the way that it does on a full disk */

    /* Not yet written: */
    km_buffer uses; /* of km_use */
    int64_t counts[KM_COUNTER_COUNT];
};

/* Work returns an SQLite result, or this once it has set a message of its own. */
enum { KM_SQL_REFUSED = -1 };
#define km_sql_refuse(...) (km_set_error(__VA_ARGS__), KM_SQL_REFUSED)

typedef int (*km_sql_work)(km_store *store, void *user);

typedef enum km_access {
    KM_READ,
    KM_OPEN,      /* a read, once the cache has been created */
    KM_UPDATE,    /* a transaction, if the cache exists */
    KM_ROLL_BACK, /* the same, but it is undone in the end */
    KM_CREATE     /* a transaction */
} km_access;

/* ---- store.c ---- */

/* Connects and runs `work` while holding the process's store mutex. */
km_outcome km_store_run(km_store *store, km_access access, km_sql_work work, void *user);

/* ---- counts.c. The caller holds the mutex. ---- */

int km_sql_add_count(sqlite3 *db, km_counter counter, int64_t amount);
int km_sql_write_uses(sqlite3 *db, const km_use *uses, size_t count);

/* A km_sql_work that writes the store's `uses` and `counts`. */
int km_sql_write_pending(km_store *store, void *user);
void km_store_flush_locked(km_store *store);

/* A km_sql_work that fills a km_store_totals from the database. */
int km_sql_total(km_store *store, void *user);

/* ---- connection.c. The caller of the first three holds the mutex. ---- */

km_outcome km_store_run_locked(km_store *store, km_access access, km_sql_work work, void *user);
void km_store_disconnect(km_store *store);
void km_store_drop_pending(km_store *store);

/* Refuses a path that, with its links resolved, is too long for SQLite once `suffix` is appended. */
int km_sql_check_path(const char *path, const char *suffix);

/* Recognises, by its first bytes, a cache's database or a pack, of any release, even a damaged one. */
bool km_is_store_file(const char *head);

/* What a damaged file is renamed to, inside the folder. */
#define KM_ASIDE_NAME "kernels.damaged"

/* Takes effect only before a database's first table. Large pages make a hit a few reads; vacuuming at each
 * commit makes the file shrink when records are evicted. */
#define KM_LAYOUT_PRAGMAS "PRAGMA page_size = 8192; PRAGMA auto_vacuum = FULL;"

/* ---- failures.c: the count of kernels that a full disk kept out of the database ---- */

/* False if even this could not be recorded. */
bool km_failures_add(const km_folder *folder, int64_t count);
void km_failures_reset(const km_folder *folder);

/* Not for a process that is compiling into the folder: it would lose its key locks. */
int64_t km_failures_read(const km_folder *folder);

/* ---- vfs.c ---- */

/* The name of the SQLite VFS that caches are opened with. */
const char *km_sql_cache_vfs(void);

/* ---- sql.c ---- */

/* The columns of `kernels` that km_sql_read_record and km_sql_insert_record handle, in their order. */
#define KM_RECORD_COLUMNS                                                                                    \
    "key, compiler_version, registers, compiler, target, function, problem, options, source, headers, "      \
    "code, checksum"
enum { KM_RECORD_COLUMN_COUNT = 12 };

#define KM_SQL_TRY(call)                                                                                     \
    do {                                                                                                     \
        const int km_result = (call);                                                                        \
        if (km_result != SQLITE_OK)                                                                          \
            return km_result;                                                                                \
    } while (0)

int km_sql_exec(sqlite3 *db, const char *sql);

/* Runs one statement with an integer as its ?1, if it has one. `result`, which may be NULL, gets the first
 * value of the first row, and is left alone if there is none. */
int km_sql_integer(sqlite3 *db, const char *sql, int64_t parameter, int64_t *result);

/* Finalises a statement whose last step returned `result`. */
int km_sql_finish(sqlite3_stmt *statement, int result);

/* Never NULL. */
const char *km_sql_text(sqlite3_stmt *row, int column);
bool km_sql_equals(sqlite3_stmt *row, int column, const km_key *key);

/* Points `record` into the row and seals it into `sealed`. False if the row's checksum is another. */
bool km_sql_read_record(sqlite3_stmt *row, km_record *record, km_buffer *sealed);
int km_sql_insert_record(sqlite3 *db, const km_record *record);

/* Whether the row's first two columns are an entry of `seen` and its checksum. */
bool km_sql_seen_is_intact(sqlite3_stmt *row);

/* The size that the file has once the current transaction is committed. */
int km_sql_size(sqlite3 *db, int64_t *bytes);
