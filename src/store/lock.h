/* One lock per key, among the threads and processes that share a cache folder. */
#pragma once

#include "base/key.h"

#include <stdbool.h>
#include <sys/types.h>

/* The file in a cache's folder whose bytes are locked. */
#define KM_LOCK_FILE "kernels.lock"

/* No kernel has this key. It guards changes to the folder's files that are made outside SQLite. */
#define KM_FOLDER_KEY ((km_key){{0}})

/* It must stay where it is from km_lock_acquire to km_lock_release. */
typedef struct km_lock {
    struct km_lock *next;
    dev_t device;
    ino_t inode;
    off_t byte;
    int file; /* the open lock file while the lock is held, else -1 */
} km_lock;

/* False if the key was still held after `seconds`. Where the folder offers no locks there is nobody to wait
 * for, and this succeeds. Call km_lock_release either way. */
bool km_lock_acquire(const char *folder, km_key key, double seconds, km_lock *lock);
void km_lock_release(km_lock *lock);
