/* A cache's counts, and the times of hits. New ones wait in memory, so that a hit writes nothing, and are
 * written with the store's next transaction. */
#include "store/connection.h"

#include <string.h>

const char *km_counter_name(km_counter counter) {
    /* Stored in the cache, so they never change. */
    static const char *const names[KM_COUNTER_COUNT] = {
        [KM_PACK_HITS] = "pack_hits",
        [KM_CACHE_HITS] = "cache_hits",
        [KM_REMOTE_HITS] = "remote_hits",
        [KM_MISSES_ABSENT] = "misses_absent",
        [KM_MISSES_COMPILER] = "misses_compiler",
        [KM_MISSES_DAMAGED] = "misses_damaged",
        [KM_MISSES_UNAVAILABLE] = "misses_unavailable",
        [KM_COMPILED] = "compiled",
        [KM_STORE_FAILURES] = "store_failures",
        [KM_COMPILE_MICROSECONDS] = "compile_microseconds",
        [KM_EVICTED] = "evicted",
        [KM_FALLBACKS] = "fallbacks",
    };
    return names[counter];
}

int km_sql_add_count(sqlite3 *db, km_counter counter, int64_t amount) {
    if (amount == 0)
        return SQLITE_OK;
    sqlite3_stmt *add;
    KM_SQL_TRY(sqlite3_prepare_v2(db,
                                  "INSERT INTO counters (name, value) VALUES (?1, ?2) ON CONFLICT (name) DO "
                                  "UPDATE SET value = value + ?2",
                                  -1, &add, NULL));
    sqlite3_bind_text(add, 1, km_counter_name(counter), -1, SQLITE_STATIC);
    sqlite3_bind_int64(add, 2, amount);
    return km_sql_finish(add, sqlite3_step(add));
}

int km_sql_write_uses(sqlite3 *db, const km_use *uses, size_t count) {
    sqlite3_stmt *stamp;
    KM_SQL_TRY(sqlite3_prepare_v2(
        db,
        "INSERT OR REPLACE INTO uses (kernel, used_at) SELECT id, max(?2, "
        "ifnull((SELECT used_at FROM uses WHERE kernel = ?1), 0)) FROM kernels WHERE id = ?1",
        -1, &stamp, NULL));
    int step = SQLITE_DONE;
    for (size_t i = 0; i < count && step == SQLITE_DONE; i++) {
        sqlite3_reset(stamp);
        sqlite3_bind_int64(stamp, 1, uses[i].kernel);
        sqlite3_bind_int64(stamp, 2, uses[i].at);
        step = sqlite3_step(stamp);
    }
    return km_sql_finish(stamp, step);
}

int km_sql_write_pending(km_store *store, void *user) {
    (void)user;
    for (km_counter counter = 0; counter < KM_COUNTER_COUNT; counter++)
        KM_SQL_TRY(km_sql_add_count(store->db, counter, store->counts[counter]));
    return km_sql_write_uses(store->db, (const km_use *)store->uses.data, store->uses.size / sizeof(km_use));
}

int km_sql_total(km_store *store, void *user) {
    km_store_totals *totals = user;
    KM_SQL_TRY(km_sql_integer(store->db, "SELECT count(*) FROM kernels", 0, &totals->kernels));
    KM_SQL_TRY(km_sql_integer(store->db, "SELECT count(*) FROM seen", 0, &totals->seen));
    KM_SQL_TRY(km_sql_size(store->db, &totals->bytes));
    sqlite3_stmt *rows;
    KM_SQL_TRY(sqlite3_prepare_v2(store->db, "SELECT name, value FROM counters", -1, &rows, NULL));
    int step;
    while ((step = sqlite3_step(rows)) == SQLITE_ROW)
        for (km_counter counter = 0; counter < KM_COUNTER_COUNT; counter++)
            if (strcmp(km_sql_text(rows, 0), km_counter_name(counter)) == 0)
                totals->counters[counter] = sqlite3_column_int64(rows, 1);
    return km_sql_finish(rows, step);
}

void km_store_flush_locked(km_store *store) {
    static const int64_t no_counts[KM_COUNTER_COUNT];
    if (store->options.mode != KM_STORE_USE ||
        (store->uses.size == 0 && memcmp(store->counts, no_counts, sizeof no_counts) == 0))
        return;
    /* This runs as a context is destroyed, perhaps between a failure and the reading of its message. */
    km_buffer message = {0};
    km_buffer_printf(&message, "%s", kmint_last_error());
    if (km_store_run_locked(store, KM_UPDATE, km_sql_write_pending, NULL) != KM_DONE)
        km_set_error("%s", km_buffer_text(&message));
    km_buffer_free(&message);
}
