/* Writes a pack. Its bytes depend on the records alone: no time or path is in it. */
#include "store/connection.h"

#include "base/error.h"
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static kmint_status refuse(const char *path, const char *reason) {
    return km_fail(KMINT_ERROR_INVALID, "cannot write the pack %s: %s", path, reason);
}

#define DRAFT_SUFFIX ".XXXXXX"

static int count_cache_rows(km_store *store, void *rows) {
    return km_sql_integer(store->db,
                          "SELECT (SELECT count(*) FROM uses) + (SELECT count(*) FROM seen) + "
                          "(SELECT count(*) FROM counters)",
                          0, rows);
}

/* A cache's database has the header of a pack, but rows in tables that a pack leaves empty. */
static bool is_cache(const char *path) {
    int64_t rows = 0;
    km_store *store = km_store_open_pack(path);
    if (store)
        km_store_run(store, KM_READ, count_cache_rows, &rows);
    km_store_close(store);
    return rows > 0;
}

/* Sets `target` to the file that is to be replaced. A symbolic link is the user's, so it is followed. */
static kmint_status resolve_output(const char *path, char target[PATH_MAX]) {
    struct stat status;
    if (lstat(path, &status) != 0)
        snprintf(target, PATH_MAX, "%s", path);
    else if (!realpath(path, target) || stat(target, &status) != 0 || !S_ISREG(status.st_mode))
        return refuse(path, "it exists and is not a regular file");
    if (km_sql_check_path(target, DRAFT_SUFFIX) != SQLITE_OK)
        return refuse(path, kmint_last_error());

    char copy[PATH_MAX];
    const char *name = basename(memcpy(copy, target, sizeof copy));
    if (strcmp(name, KM_STORE_FILE) == 0 || fnmatch("kernels-v[0-9].db", name, 0) == 0)
        return refuse(path, "that is the name of a cache's database; try kernels.pack");
    const int error = km_file_check_own(target, km_is_store_file);
    if (error != 0)
        return refuse(path, error == EEXIST ? "that file exists and is not a pack, so it is not overwritten"
                                            : strerror(error));
    if (is_cache(target))
        return refuse(path, "that file is a cache's database, not a pack, so it is not overwritten");
    const char *folder = dirname(copy);
    if (access(folder, W_OK | X_OK) != 0)
        return km_fail(KMINT_ERROR_INVALID, "cannot write in %s: %s", folder, strerror(errno));
    return KMINT_OK;
}

kmint_status km_pack_check_output(const char *path) {
    char target[PATH_MAX] = "";
    return resolve_output(path, target);
}

static int fill(sqlite3 *db, size_t count, km_pack_source source, void *user) {
    KM_SQL_TRY(
        km_sql_exec(db, "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;" KM_LAYOUT_PRAGMAS "BEGIN"));
    KM_SQL_TRY(km_sql_exec(db, km_schema));
    for (size_t i = 0; i < count; i++) {
        km_record record;
        if (source(i, &record, user) != KMINT_OK)
            return KM_SQL_REFUSED;
        KM_SQL_TRY(km_sql_insert_record(db, &record));
    }
    return km_sql_exec(db, "COMMIT");
}

/* Nobody else knows the draft's name, so it needs no lock, and any file system will do. */
static bool write_draft(const char *draft, size_t count, km_pack_source source, void *user) {
    sqlite3 *db;
    int result = sqlite3_open_v2(draft, &db, SQLITE_OPEN_READWRITE, "unix-none");
    if (result == SQLITE_OK)
        result = fill(db, count, source, user);
    sqlite3_close(db);
    if (result > 0)
        km_set_error("%s", sqlite3_errstr(result));
    return result == SQLITE_OK;
}

static bool system_call(bool succeeded) {
    if (!succeeded)
        km_set_error("%s", strerror(errno));
    return succeeded;
}

/* Servers may have the old pack open, and take it to be immutable, so it is replaced and never rewritten. */
kmint_status km_pack_write(const char *path, size_t count, km_pack_source source, void *user) {
    char target[PATH_MAX] = "", draft[PATH_MAX + 8];
    KM_TRY(resolve_output(path, target));
    snprintf(draft, sizeof draft, "%s" DRAFT_SUFFIX, target);
    /* A signal such as SIGTERM takes effect once the draft has been renamed or removed. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    const int file = mkostemp(draft, O_CLOEXEC);
    /* Mode 644 whatever the umask: the user who bakes a pack is seldom the one who serves from it. */
    const bool written =
        system_call(file >= 0) && write_draft(draft, count, source, user) &&
        system_call(fchmod(file, 0644) == 0 && fsync(file) == 0 && rename(draft, target) == 0);
    if (file >= 0)
        close(file);
    if (file >= 0 && !written)
        unlink(draft);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return written ? KMINT_OK
                   : km_fail(KMINT_ERROR_CACHE, "cannot write the pack %s: %s", path, kmint_last_error());
}
