/* SQLite's Unix VFS, with open file description (OFD) locks in place of POSIX ones.
 *
 * POSIX locks belong to the process, so SQLite tracks its own connections to tell them apart. That fails when
 * a process holds two copies of SQLite, as with the Python wheel beside libkmint.so: each ignores the other's
 * locks, and drops them when it closes the file. OFD locks belong to one descriptor. They still conflict with
 * POSIX locks, and are taken here on SQLite's usual bytes, so other programs are excluded as before. */
#include "store/connection.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

/* The lock-byte page of SQLite's file format. */
enum {
    PENDING_BYTE = 0x40000000, /* held by a writer that is waiting for readers, to keep new ones out */
    RESERVED_BYTE,             /* held by the one connection that intends to write */
    SHARED_FIRST,              /* a range that readers share, and that a writer takes alone */
    SHARED_BYTES = 510
};

/* It follows the Unix VFS's own state in the memory of a database's sqlite3_file. */
typedef struct locked_file {
    sqlite3_io_methods methods;
    int (*unix_close)(sqlite3_file *);
    int descriptor; /* used for locks alone */
    int level;      /* SQLITE_LOCK_NONE to SQLITE_LOCK_EXCLUSIVE */
} locked_file;

static sqlite3_vfs *unix_vfs;
static sqlite3_vfs vfs;

static locked_file *locks_of(sqlite3_file *file) {
    return (locked_file *)((char *)file + unix_vfs->szOsFile);
}

static int set_range(const locked_file *file, short type, off_t start, off_t bytes) {
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = bytes};
    if (fcntl(file->descriptor, F_OFD_SETLK, &range) == 0)
        return SQLITE_OK;
    return errno == EAGAIN || errno == EACCES ? SQLITE_BUSY : SQLITE_IOERR_LOCK;
}

static int lock_shared(const locked_file *file) {
    KM_SQL_TRY(set_range(file, F_RDLCK, PENDING_BYTE, 1));
    const int result = set_range(file, F_RDLCK, SHARED_FIRST, SHARED_BYTES);
    KM_SQL_TRY(set_range(file, F_UNLCK, PENDING_BYTE, 1));
    return result;
}

static int lock(sqlite3_file *base, int level) {
    locked_file *file = locks_of(base);
    if (level <= file->level)
        return SQLITE_OK;
    if (level == SQLITE_LOCK_SHARED) {
        KM_SQL_TRY(lock_shared(file));
    } else if (level == SQLITE_LOCK_RESERVED) {
        KM_SQL_TRY(set_range(file, F_WRLCK, RESERVED_BYTE, 1));
    } else {
        KM_SQL_TRY(set_range(file, F_WRLCK, PENDING_BYTE, 1));
        file->level = SQLITE_LOCK_PENDING;
        KM_SQL_TRY(set_range(file, F_WRLCK, SHARED_FIRST, SHARED_BYTES));
    }
    file->level = level;
    return SQLITE_OK;
}

/* `level` is SQLITE_LOCK_SHARED or SQLITE_LOCK_NONE. */
static int unlock(sqlite3_file *base, int level) {
    locked_file *file = locks_of(base);
    if (level >= file->level)
        return SQLITE_OK;
    const bool keep_shared = level == SQLITE_LOCK_SHARED;
    if (keep_shared)
        KM_SQL_TRY(set_range(file, F_RDLCK, SHARED_FIRST, SHARED_BYTES));
    KM_SQL_TRY(set_range(file, F_UNLCK, PENDING_BYTE, keep_shared ? 2 : 2 + SHARED_BYTES));
    file->level = level;
    return SQLITE_OK;
}

/* Sets `holder` to F_UNLCK unless another descriptor holds the reserved byte. */
static bool query_reserved(int descriptor, short *holder) {
    struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = RESERVED_BYTE, .l_len = 1};
    const bool answered = fcntl(descriptor, F_OFD_GETLK, &range) == 0;
    *holder = range.l_type;
    return answered;
}

static int check_reserved(sqlite3_file *base, int *reserved) {
    const locked_file *file = locks_of(base);
    short holder;
    if (!query_reserved(file->descriptor, &holder))
        return SQLITE_IOERR_CHECKRESERVEDLOCK;
    *reserved = file->level > SQLITE_LOCK_SHARED || holder != F_UNLCK;
    return SQLITE_OK;
}

static int close_file(sqlite3_file *base) {
    const locked_file *file = locks_of(base);
    close(file->descriptor);
    return file->unix_close(base);
}

static int open_file(sqlite3_vfs *self, const char *path, sqlite3_file *base, int flags, int *granted) {
    (void)self;
    KM_SQL_TRY(unix_vfs->xOpen(unix_vfs, path, base, flags, granted));
    if (!(flags & SQLITE_OPEN_MAIN_DB))
        return SQLITE_OK;
    /* After a failure SQLite closes `base` itself. */
    const int descriptor = open(path, (*granted & SQLITE_OPEN_READWRITE ? O_RDWR : O_RDONLY) | O_CLOEXEC);
    if (descriptor < 0)
        return SQLITE_CANTOPEN;
    short holder;
    if (!query_reserved(descriptor, &holder)) { /* a sandbox without OFD locks keeps SQLite's own */
        close(descriptor);
        return SQLITE_OK;
    }
    locked_file *file = locks_of(base);
    *file = (locked_file){*base->pMethods, base->pMethods->xClose, descriptor, SQLITE_LOCK_NONE};
    file->methods.xLock = lock;
    file->methods.xUnlock = unlock;
    file->methods.xCheckReservedLock = check_reserved;
    file->methods.xClose = close_file;
    base->pMethods = &file->methods;
    return SQLITE_OK;
}

static void register_vfs(void) {
    unix_vfs = sqlite3_vfs_find("unix");
    vfs = *unix_vfs;
    vfs.zName = "kmint-ofd";
    vfs.szOsFile += (int)sizeof(locked_file);
    vfs.xOpen = open_file;
    sqlite3_vfs_register(&vfs, false);
}

const char *km_sql_cache_vfs(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_vfs);
    return vfs.zName;
}
