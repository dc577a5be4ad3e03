/* The database's locks, as another copy of SQLite in the same process or a slow reader meets them. */
#include "unit/cache_support.h"

#include "store/connection.h"

#include <fcntl.h>
#include <unistd.h>

/* SQLite's lock-byte page. */
enum { PENDING_BYTE = 0x40000000, RESERVED_BYTE, SHARED_FIRST };

static km_store *open_with_one_record(void) {
    km_settings settings = km_cache_settings("cache");
    settings.deadlines.busy = 0.01;
    km_store *cache = km_settings_open_cache(&settings);
    const km_record record = km_made_up_record(0, 100);
    cr_assert_eq(km_store_put(cache, &record, false), KM_DONE);
    return cache;
}

static km_outcome put_another(km_store *cache) {
    const km_record record = km_made_up_record(1, 100);
    return km_store_put(cache, &record, false);
}

/* Takes a POSIX lock, as an SQLite that shares no state with the store's does. Returns the descriptor, or -1
 * if the byte is held. */
static int lock_as_other_sqlite(short type, off_t byte) {
    const int file = open(km_test_path("cache/kernels.db").text, O_RDWR);
    if (fcntl(file, F_SETLK, &(struct flock){.l_type = type, .l_start = byte, .l_len = 1}) == 0)
        return file;
    close(file);
    return -1;
}

Test(cache_locks, those_of_another_sqlite_in_the_process_are_honoured) {
    km_store *cache = open_with_one_record();
    const struct {
        short type;
        int byte;
        km_outcome read;
    } holders[] = {{F_RDLCK, SHARED_FIRST, KM_DONE},
                   {F_WRLCK, RESERVED_BYTE, KM_DONE},
                   {F_WRLCK, PENDING_BYTE, KM_UNAVAILABLE},
                   {F_WRLCK, SHARED_FIRST, KM_UNAVAILABLE}};
    for (size_t i = 0; i < sizeof holders / sizeof *holders; i++) {
        /* A failure closes the store's connection, which drops the POSIX lock, so it is taken twice. */
        int file = lock_as_other_sqlite(holders[i].type, holders[i].byte);
        cr_assert_eq(put_another(cache), KM_UNAVAILABLE, "holder %zu", i);
        close(file);
        cr_assert_eq(km_find_made_up(cache, 0), KM_DONE);
        file = lock_as_other_sqlite(holders[i].type, holders[i].byte);
        cr_assert_eq(km_find_made_up(cache, 0), holders[i].read, "holder %zu", i);
        close(file);
        cr_assert_eq(put_another(cache), KM_DONE);
    }
    km_store_close(cache);
}

static int meet_other_sqlite(km_store *store, void *excluded) {
    (void)store;
    /* The first try also closes a descriptor of the file, which would drop a POSIX lock of the store's. */
    *(bool *)excluded =
        lock_as_other_sqlite(F_WRLCK, RESERVED_BYTE) < 0 && lock_as_other_sqlite(F_WRLCK, SHARED_FIRST) < 0;
    return SQLITE_OK;
}

Test(cache_locks, a_transaction_excludes_another_sqlite_in_the_process) {
    km_store *cache = open_with_one_record();
    bool excluded = false;
    cr_assert_eq(km_store_run(cache, KM_UPDATE, meet_other_sqlite, &excluded), KM_DONE);
    cr_assert(excluded);
    cr_assert_geq(lock_as_other_sqlite(F_WRLCK, SHARED_FIRST), 0, "a lock outlived the transaction");
    km_store_close(cache);
}
