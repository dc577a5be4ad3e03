/* Connects to a store's file, runs work on it, and turns every way that can fail into an outcome.
 *
 * The cache uses SQLite's rollback journal, not WAL, which needs a writable folder even to read and fails
 * when many processes open a new file at once. It never syncs: a killed process loses nothing that it
 * committed, and what a power cut damages, the checksums catch. */
#include "store/connection.h"

#include "base/error.h"
#include "base/file.h"
#include "base/util.h"
#include "store/lock.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { APPLICATION_ID = 0x6b6d6974, BUSY_POLL_MICROSECONDS = 500 };

/* Results of connecting, beside SQLite's and KM_SQL_REFUSED. */
enum { NO_FILE = -2, NEWER_FORMAT = -3, FOREIGN_FILE = -4 };

/* A process that outlasted one wait for its lock is probably stopped, so later waits are this short. */
static const double stalled_wait_seconds = 0.02;

static uint32_t header_word(const char *head, size_t offset) {
    uint32_t word;
    memcpy(&word, head + offset, sizeof word);
    return be32toh(word);
}

/* It reads SQLite's header without SQLite, which on opening another program's database could roll back its
 * journal, or checkpoint its write-ahead log. */
bool km_is_store_file(const char *head) {
    enum { PAGE_SIZE_AND_VERSIONS = 16, SCHEMA_COOKIE = 40, AUTO_VACUUM = 52, APPLICATION = 68 };
    /* Between KM_LAYOUT_PRAGMAS and its tables, a new cache has those settings and no application ID yet. */
    const bool being_created = header_word(head, PAGE_SIZE_AND_VERSIONS) == (8192 << 16 | 0x0101) &&
                               header_word(head, AUTO_VACUUM) == 1 && header_word(head, SCHEMA_COOKIE) == 0;
    const uint32_t application = header_word(head, APPLICATION);
    return application == APPLICATION_ID || (application == 0 && being_created);
}

const km_folder *km_store_folder(const km_store *store) {
    return &store->folder;
}

const char *km_store_name(const km_store *store) {
    return store->is_pack ? store->path : store->folder.path;
}

void km_store_drop_pending(km_store *store) {
    km_buffer_free(&store->uses);
    memset(store->counts, 0, sizeof store->counts);
}

void km_store_disconnect(km_store *store) {
    sqlite3_close(store->db);
    store->db = NULL;
}

static int wait_while_busy(void *user, int attempts) {
    (void)attempts;
    km_store *store = user;
    const double now = km_now();
    if (store->busy_until == 0)
        store->busy_until = now + (store->stalled ? stalled_wait_seconds : store->options.busy_seconds);
    if (now >= store->busy_until)
        return 0;
    usleep(BUSY_POLL_MICROSECONDS);
    return 1;
}

static bool is_same_file(const km_store *store) {
    const struct stat *then = &store->file;
    struct stat now;
    if (stat(store->path, &now) != 0 || now.st_dev != then->st_dev || now.st_ino != then->st_ino)
        return false;
    /* SQLite does not look for changes to a pack, and cp writes over one in place. */
    return !store->is_pack || memcmp(&now.st_ctim, &then->st_ctim, sizeof now.st_ctim) == 0;
}

int km_sql_check_path(const char *path, const char *suffix) {
    /* SQLite's Unix VFS takes paths of 512 bytes, and keeps room to append "-journal". */
    const size_t limit = 512 - strlen("-journal") - strlen(suffix);
    char full[PATH_MAX];
    if (!realpath(path, full))
        km_path_absolute(path, full, sizeof full);
    const size_t length = strlen(full);
    if (length > limit)
        return km_sql_refuse("its full path has %zu bytes, and the limit is %zu", length, limit);
    return SQLITE_OK;
}

/* A URI, because only that can say `immutable`: no locks and no journal, so any file system will do. */
static int open_file(km_store *store, int flags) {
    km_buffer uri = {0};
    km_buffer_printf(&uri, "file://");
    for (const char *letter = store->path; *letter; letter++)
        km_buffer_printf(&uri, strchr("%?#", *letter) ? "%%%02x" : "%c", *letter);
    km_buffer_printf(&uri, "%s", store->is_pack ? "?immutable=1" : "");
    const char *vfs = store->is_pack ? NULL : km_sql_cache_vfs();
    const int result =
        uri.failed ? SQLITE_NOMEM : sqlite3_open_v2(uri.data, &store->db, flags | SQLITE_OPEN_URI, vfs);
    km_buffer_free(&uri);
    KM_SQL_TRY(result);
    sqlite3_extended_result_codes(store->db, true);
    sqlite3_busy_handler(store->db, wait_while_busy, store);
    return SQLITE_OK;
}

/* NO_FILE stands for a database that is still empty, too. */
static int check_format(sqlite3 *db) {
    int64_t application = 0, format = 0, changes = 0;
    KM_SQL_TRY(km_sql_integer(db, "PRAGMA application_id", 0, &application));
    KM_SQL_TRY(km_sql_integer(db, "PRAGMA user_version", 0, &format));
    if (application == APPLICATION_ID && format >= KM_STORE_FORMAT)
        return format == KM_STORE_FORMAT ? SQLITE_OK : NEWER_FORMAT;
    KM_SQL_TRY(km_sql_integer(db, "PRAGMA schema_version", 0, &changes));
    return application == 0 && changes == 0 ? NO_FILE : SQLITE_NOTADB;
}

static int create_tables(km_store *store) {
    chmod(store->path, km_folder_file_mode(store->folder.path));
    KM_SQL_TRY(km_sql_exec(store->db, "PRAGMA synchronous = OFF;" KM_LAYOUT_PRAGMAS "BEGIN IMMEDIATE"));
    const int format = check_format(store->db); /* another process may have been quicker */
    KM_SQL_TRY(format == NO_FILE ? km_sql_exec(store->db, km_schema) : format);
    return km_sql_exec(store->db, "COMMIT");
}

static bool is_trusted(const km_store *store, const char *path, const struct stat *status) {
    /* Root may look into any user's cache. But a probe of the environment's cache must predict a call by
     * root, which would refuse to run that user's code. */
    const km_store_options *options = &store->options;
    const bool inspecting =
        options->mode == KM_STORE_INSPECT || (options->mode == KM_STORE_FROZEN && options->typed);
    return km_folder_trust(&store->folder, path, status, inspecting && geteuid() == 0) == KMINT_OK;
}

static int connect_file(km_store *store, bool create) {
    const bool exists = stat(store->path, &store->file) == 0;
    if (!exists && (store->is_pack || errno != ENOENT))
        return km_sql_refuse("%s", strerror(errno));
    if (!exists && !create)
        return NO_FILE;
    if (exists && !S_ISREG(store->file.st_mode))
        return km_sql_refuse("%s is not a regular file", store->path);
    const int error = km_file_check_own(store->path, km_is_store_file);
    if (error == EEXIST)
        return store->is_pack ? SQLITE_NOTADB : FOREIGN_FILE;
    if (error != 0)
        return km_sql_refuse("%s", strerror(error));
    if (exists && !store->is_pack && !is_trusted(store, store->path, &store->file))
        return KM_SQL_REFUSED;

    KM_SQL_TRY(open_file(store, store->options.mode == KM_STORE_FROZEN
                                    ? SQLITE_OPEN_READONLY
                                    : SQLITE_OPEN_READWRITE | (create ? SQLITE_OPEN_CREATE : 0)));
    if (!exists && stat(store->path, &store->file) != 0)
        return km_sql_refuse("%s", strerror(errno));
    KM_SQL_TRY(km_sql_exec(store->db, "BEGIN"));
    const int format = check_format(store->db);
    km_sql_exec(store->db, "COMMIT");
    if (format == NO_FILE && store->is_pack)
        return SQLITE_NOTADB;
    KM_SQL_TRY(format);
    /* A record is read once. A small page cache reuses its memory, where a large one faults in new pages. */
    return km_sql_exec(store->db,
                       "PRAGMA synchronous = OFF; PRAGMA cell_size_check = ON; PRAGMA cache_size = 32");
}

static int connect_or_create(km_store *store, bool create) {
    const int result = connect_file(store, create);
    if (result != NO_FILE || !create)
        return result;
    KM_SQL_TRY(create_tables(store));
    /* Reconnect: if another process made the tables, this connection has cached a schema without them. */
    km_store_disconnect(store);
    const int again = connect_file(store, false);
    return again == NO_FILE ? km_sql_refuse("it was removed as it was being created") : again;
}

static int connect_cache(km_store *store, bool create) {
    const km_folder *folder = &store->folder;
    if (!folder->path[0])
        return km_sql_refuse("HOME is not set; name a folder with KMINT_CACHE");
    KM_SQL_TRY(km_sql_check_path(folder->path, "/" KM_STORE_FILE));
    if (create && km_folder_create(folder) != KMINT_OK)
        return KM_SQL_REFUSED;
    struct stat status;
    if (stat(folder->path, &status) != 0)
        return errno == ENOENT && !create ? NO_FILE : km_sql_refuse("%s", strerror(errno));
    if (!S_ISDIR(status.st_mode))
        return km_sql_refuse("it is a file, but a cache is a folder; a pack goes in KMINT_PACKS");
    if (!is_trusted(store, folder->path, &status))
        return KM_SQL_REFUSED;

    snprintf(store->path, sizeof store->path, "%s/" KM_STORE_FILE, folder->path);
    const int result = connect_or_create(store, create);
    if (result != NEWER_FORMAT && result != FOREIGN_FILE)
        return result;
    /* That file is a later release's or another program's, so this release keeps its own beside it. */
    km_store_disconnect(store);
    snprintf(store->path, sizeof store->path, "%s/" KM_STORE_SECOND_FILE, folder->path);
    const int second = connect_or_create(store, create);
    if (second == NO_FILE && result == FOREIGN_FILE)
        return km_sql_refuse(
            "its " KM_STORE_FILE
            " is not kmint's, and is left alone; the next compile starts " KM_STORE_SECOND_FILE " beside it");
    return second;
}

static int connect_store(km_store *store, bool create) {
    if (store->db && is_same_file(store))
        return SQLITE_OK;
    if (store->db)
        km_buffer_free(&store->uses); /* they name rows of the file that is gone */
    km_store_disconnect(store);
    if (!store->is_pack)
        return connect_cache(store, create);
    KM_SQL_TRY(km_sql_check_path(store->path, ""));
    return connect_file(store, false);
}

static bool is_damage(const km_store *store, int result) {
    switch (result & 0xff) {
    case SQLITE_CORRUPT: /* which is also what SQLite calls a sector that cannot be read */
    case SQLITE_NOTADB:
    case SQLITE_ERROR: /* our SQL is fixed, so the tables are not what they should be */
    case SQLITE_CONSTRAINT:
    case SQLITE_MISMATCH: return true;
    case SQLITE_READONLY: /* a damaged version byte makes SQLite treat a writable file as read-only */
        return result == SQLITE_READONLY && store->options.mode != KM_STORE_FROZEN &&
               faccessat(AT_FDCWD, store->path, W_OK, AT_EACCESS) == 0;
    default: return false;
    }
}

/* Moves a damaged database out of the way, and returns a clause for the message. Many processes may find the
 * same damage. Only the first may move the file: the others would move its replacement. */
static const char *set_aside(const km_store *store) {
    char aside[PATH_MAX], journal[PATH_MAX + 16];
    snprintf(aside, sizeof aside, "%s/" KM_ASIDE_NAME, store->folder.path);
    snprintf(journal, sizeof journal, "%s-journal", store->path);
    const char *remedy = "";
    km_lock lock;
    /* Another program may have written over the file since it was opened. */
    if (km_lock_acquire(store->folder.path, KM_FOLDER_KEY, store->options.busy_seconds, &lock) &&
        is_same_file(store) && km_file_check_own(store->path, km_is_store_file) == 0) {
        unlink(journal);
        if (km_file_check_own(aside, km_is_store_file) != 0)
            remedy = unlink(store->path) == 0 ? "; it was removed" : "";
        else if (rename(store->path, aside) == 0)
            remedy = "; it was set aside as " KM_ASIDE_NAME;
    }
    km_lock_release(&lock);
    return remedy;
}

static void describe_fault(const km_store *store, int result) {
    if (result == NEWER_FORMAT)
        km_set_error("a later release wrote it; this one reads format %d", KM_STORE_FORMAT);
    else if (result == FOREIGN_FILE)
        km_set_error("%s is not kmint's, and is left alone; move it, or name another folder", store->path);
    else if (result == SQLITE_READONLY_ROLLBACK)
        km_set_error("a write was interrupted; the next process that may write there will undo it");
    else if ((result & 0xff) == SQLITE_BUSY)
        km_set_error("another process kept it locked for %g s", store->options.busy_seconds);
    else if (result == SQLITE_READONLY_DIRECTORY || result == SQLITE_READONLY ||
             ((result & 0xff) == SQLITE_CANTOPEN && !store->is_pack &&
              access(store->folder.path, W_OK | X_OK) != 0))
        km_set_error("it is read-only");
    else if (result != KM_SQL_REFUSED)
        km_set_error("%s", sqlite3_errstr(result));
}

static km_outcome outcome_of_failure(km_store *store, int result) {
    const bool damaged = result > 0 && is_damage(store, result);
    km_store_disconnect(store); /* which rolls back */
    if (result == NO_FILE)
        return KM_ABSENT;
    if (!damaged) {
        describe_fault(store, result);
        km_set_error("cannot use the %s%s%.600s: %s", store->is_pack ? "pack" : "cache",
                     km_store_name(store)[0] ? " " : "", km_store_name(store), kmint_last_error());
        return KM_UNAVAILABLE;
    }
    km_buffer_free(&store->uses);
    const char *remedy = store->options.mode == KM_STORE_USE ? set_aside(store) : "";
    km_set_error("%s is damaged%s%s", store->path, store->is_pack ? ", or is not a pack" : "", remedy);
    return KM_DAMAGED;
}

static int transact(km_store *store, const char *ending, km_sql_work work, void *user) {
    /* A transaction that reads first can fail at once when it comes to write, whatever the time-out. */
    KM_SQL_TRY(km_sql_exec(store->db, "BEGIN IMMEDIATE"));
    KM_SQL_TRY(work(store, user));
    KM_SQL_TRY(km_sql_exec(store->db, ending));
    km_store_drop_pending(store);
    return SQLITE_OK;
}

km_outcome km_store_run_locked(km_store *store, km_access access, km_sql_work work, void *user) {
    store->busy_until = 0;
    const bool writes = access != KM_READ && access != KM_OPEN;
    int result = connect_store(store, access == KM_OPEN || access == KM_CREATE);
    if (result == SQLITE_OK)
        result = writes ? transact(store, access == KM_ROLL_BACK ? "ROLLBACK" : "COMMIT", work, user)
                        : work(store, user);
    /* A stopped writer may still let reads through, so only a successful write ends the short waits. */
    if (result == SQLITE_OK && writes)
        store->stalled = false;
    else if (result > 0 && (result & 0xff) == SQLITE_BUSY)
        store->stalled = true;
    /* Without a free inode the journal cannot be opened, and a quota gives an I/O error. */
    const int kind = result > 0 ? result & 0xff : SQLITE_OK;
    store->disk_failed = kind == SQLITE_FULL || kind == SQLITE_CANTOPEN || kind == SQLITE_IOERR;
    return result == SQLITE_OK ? KM_DONE : outcome_of_failure(store, result);
}
