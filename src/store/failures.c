/* On a full disk the database can take neither a kernel nor the count of such failures. So that count is
 * kept as the length of the lock file instead: it holds no data, so lengthening it needs no disk block. */
#include "store/connection.h"

#include "base/file.h"
#include "store/lock.h"

#include <unistd.h>

static const double lock_wait_seconds = 0.1;

/* Recognises kmint's lock file. Another program's lock file would hold text, such as a process ID. */
static bool holds_no_data(const char *head) {
    return head[0] == '\0';
}

static bool set_length(const km_folder *folder, bool from_zero, int64_t count) {
    km_lock lock;
    struct stat status;
    char first = '\0';
    const bool done = km_lock_acquire(folder->path, KM_FOLDER_KEY, lock_wait_seconds, &lock) &&
                      pread(lock.file, &first, 1, 0) >= 0 && holds_no_data(&first) &&
                      fstat(lock.file, &status) == 0 &&
                      ftruncate(lock.file, (from_zero ? 0 : status.st_size) + count) == 0;
    km_lock_release(&lock);
    return done;
}

bool km_failures_add(const km_folder *folder, int64_t count) {
    return set_length(folder, false, count);
}

void km_failures_reset(const km_folder *folder) {
    if (km_failures_read(folder) > 0)
        set_length(folder, true, 0);
}

int64_t km_failures_read(const km_folder *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" KM_LOCK_FILE, folder->path);
    struct stat status;
    return stat(path, &status) == 0 && km_file_check_own(path, holds_no_data) == 0 ? status.st_size : 0;
}
