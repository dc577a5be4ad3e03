/* Writes a pack. Its bytes depend on the records alone: it is built in memory, in order of key, with no
 * time or path in it. */
#include "store/connection.h"

#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int compare_keys(const void *left, const void *right) {
    return memcmp(&((const km_record *)left)->key, &((const km_record *)right)->key, sizeof(km_key));
}

static int fill(sqlite3 *db, const km_record *records, size_t count) {
    KM_SQL_TRY(km_sql_exec(db, KM_LAYOUT_PRAGMAS "BEGIN"));
    KM_SQL_TRY(km_sql_exec(db, km_schema));
    for (size_t i = 0; i < count; i++)
        KM_SQL_TRY(km_sql_insert_record(db, &records[i]));
    return km_sql_exec(db, "COMMIT");
}

/* Servers may have the old pack open, and take it to be immutable, so it is replaced and never rewritten. */
static kmint_status replace_file(const char *path, const void *bytes, size_t size) {
    struct stat old;
    if (stat(path, &old) == 0 && !S_ISREG(old.st_mode))
        return km_fail(KMINT_ERROR_CACHE, "cannot write the pack %s: it is not a regular file", path);
    char draft[PATH_MAX];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    const int file = mkostemp(draft, O_CLOEXEC);
    FILE *stream = file < 0 ? NULL : fdopen(file, "wb");
    /* Whatever the umask: the user who bakes a pack is seldom the one who serves from it. */
    const bool written = stream && fwrite(bytes, 1, size, stream) == size && fflush(stream) == 0 &&
                         fchmod(file, 0644) == 0 && fsync(file) == 0 && rename(draft, path) == 0;
    const int error = errno;
    if (stream)
        fclose(stream);
    if (written)
        return KMINT_OK;
    if (file >= 0)
        unlink(draft);
    return km_fail(KMINT_ERROR_CACHE, "cannot write the pack %s: %s", path, strerror(error));
}

kmint_status km_pack_write(const char *path, km_record *records, size_t count) {
    qsort(records, count, sizeof *records, compare_keys);
    sqlite3 *db;
    int result = sqlite3_open(":memory:", &db);
    if (result == SQLITE_OK)
        result = fill(db, records, count);
    sqlite3_int64 size = 0;
    unsigned char *bytes = result == SQLITE_OK ? sqlite3_serialize(db, "main", &size, 0) : NULL;
    sqlite3_close(db);
    if (!bytes)
        return km_fail(KMINT_ERROR_CACHE, "cannot build the pack %s: %s", path,
                       sqlite3_errstr(result == SQLITE_OK ? SQLITE_NOMEM : result));
    const kmint_status status = replace_file(path, bytes, (size_t)size);
    sqlite3_free(bytes);
    return status;
}
