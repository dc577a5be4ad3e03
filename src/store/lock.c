/* Each key is one byte of a file with no data, locked with fcntl: the system frees it when its holder dies,
 * and a forked child does not inherit it.
 *
 * Such locks belong to the process, and closing any descriptor of the file drops them all. So a list of the
 * held ones keeps this process's threads apart, and lets them share one descriptor until the last is done. */
#include "store/lock.h"

#include "base/util.h"
#include "store/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { POLL_MICROSECONDS = 4000 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static km_lock *held;

static void forget_parents_locks(void) {
    pthread_mutex_init(&mutex, NULL);
    held = NULL;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_parents_locks);
}

static int set_byte(const km_lock *lock, short type) {
    const struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = lock->byte, .l_len = 1};
    return fcntl(lock->file, F_SETLK, &range);
}

static void drop_file(km_lock *lock) {
    bool shared = false;
    for (const km_lock *other = held; other; other = other->next)
        shared |= other->file == lock->file;
    if (!shared)
        close(lock->file);
    lock->file = -1;
}

/* False if someone else holds the byte. */
static bool try_acquire(const char *folder, km_lock *lock) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" KM_LOCK_FILE, folder);
    struct stat status;
    int file = -1;
    const bool exists = stat(path, &status) == 0;
    if (exists) {
        for (const km_lock *other = held; other; other = other->next) {
            if (other->device != status.st_dev || other->inode != status.st_ino)
                continue;
            if (other->byte == lock->byte)
                return false;
            file = other->file;
        }
    }
    lock->file = file >= 0 ? file : open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR);
    if (lock->file < 0)
        return true;
    if (!exists)
        fchmod(lock->file, km_folder_file_mode(folder));
    if (fstat(lock->file, &status) != 0 || set_byte(lock, F_WRLCK) != 0) {
        const bool taken = errno == EAGAIN || errno == EACCES;
        drop_file(lock);
        return !taken;
    }
    lock->device = status.st_dev;
    lock->inode = status.st_ino;
    lock->next = held;
    held = lock;
    return true;
}

bool km_lock_acquire(const char *folder, km_key key, double seconds, km_lock *lock) {
    uint64_t bits;
    memcpy(&bits, key.bytes, sizeof bits);
    *lock = (km_lock){.byte = (off_t)(bits >> 2), .file = -1};

    /* A waiting fcntl could be given a deadline only with a signal, which a library cannot claim. */
    for (const double deadline = km_now() + seconds;; usleep(POLL_MICROSECONDS)) {
        pthread_mutex_lock(&mutex);
        const bool acquired = try_acquire(folder, lock);
        pthread_mutex_unlock(&mutex);
        if (acquired || km_now() >= deadline)
            return acquired;
    }
}

void km_lock_release(km_lock *lock) {
    if (lock->file < 0)
        return;
    pthread_mutex_lock(&mutex);
    for (km_lock **link = &held; *link; link = &(*link)->next) {
        if (*link == lock) {
            *link = lock->next;
            set_byte(lock, F_UNLCK);
            drop_file(lock);
            break;
        }
    }
    pthread_mutex_unlock(&mutex);
}
