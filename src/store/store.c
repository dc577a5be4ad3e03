/* The process's stores, and what happens to them at a fork and at exit.
 *
 * One mutex covers all SQLite work, which is brief beside a compile. A fork takes it and closes every
 * connection, because a child may neither use nor close one that it inherits. */
#include "store/connection.h"

#include "base/file.h"
#include "base/util.h"

#include <pthread.h>
#include <stdlib.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static km_store *stores;

static void lock_stores(void) {
    pthread_mutex_lock(&mutex);
}

static void unlock_stores(void) {
    pthread_mutex_unlock(&mutex);
}

static void before_fork(void) {
    lock_stores();
    for (km_store *store = stores; store; store = store->next)
        km_store_disconnect(store);
}

static void in_child(void) {
    for (km_store *store = stores; store; store = store->next)
        km_store_drop_pending(store); /* the parent will write them */
    unlock_stores();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, unlock_stores, in_child);
}

/* Many programs, and Python, exit without destroying their context. */
__attribute__((destructor)) static void flush_at_exit(void) {
    /* The exit may have interrupted store work, from a signal handler. */
    if (pthread_mutex_trylock(&mutex) != 0)
        return;
    for (km_store *store = stores; store; store = store->next)
        km_store_flush_locked(store);
    unlock_stores();
}

static km_store *add_to_list(km_store *store) {
    lock_stores();
    store->next = stores;
    stores = store;
    unlock_stores();
    return store;
}

km_store *km_store_open_cache(const km_store_options *options) {
    km_store *store = calloc(1, sizeof *store);
    if (!store)
        return NULL;
    store->options = *options;
    store->options.folder = NULL;
    store->opened_at = km_wall_clock();
    km_folder_locate(options->folder, &store->folder);
    if (options->mode == KM_STORE_USE || !options->typed)
        km_folder_divert(&store->folder);
    else if (store->folder.on_network) /* without reliable locks, even rolling back a journal is unsafe */
        store->options.mode = KM_STORE_FROZEN;
    return add_to_list(store);
}

km_store *km_store_open_pack(const char *path) {
    km_store *store = calloc(1, sizeof *store);
    if (!store)
        return NULL;
    store->is_pack = true;
    store->options.mode = KM_STORE_FROZEN;
    km_path_absolute(path, store->path, sizeof store->path);
    return add_to_list(store);
}

void km_store_close(km_store *store) {
    if (!store)
        return;
    lock_stores();
    km_store_flush_locked(store);
    km_store_disconnect(store);
    km_store **link = &stores;
    while (*link != store)
        link = &(*link)->next;
    *link = store->next;
    unlock_stores();
    km_store_drop_pending(store);
    free(store);
}

km_outcome km_store_run(km_store *store, km_access access, km_sql_work work, void *user) {
    lock_stores();
    const km_outcome outcome = km_store_run_locked(store, access, work, user);
    unlock_stores();
    return outcome;
}

void km_store_flush(km_store *store) {
    lock_stores();
    km_store_flush_locked(store);
    unlock_stores();
}

void km_store_count(km_store *store, km_counter counter, int64_t amount) {
    lock_stores();
    if (!(counter == KM_STORE_FAILURES && store->disk_failed && km_failures_add(&store->folder, amount)))
        store->counts[counter] += amount;
    unlock_stores();
}
