/* The size cap, and the order of eviction. */
#include "unit/cache_support.h"

enum { CAP = 1 << 20, RECORD_BYTES = 50000 };

static km_store *open_capped(void) {
    km_settings settings = km_cache_settings("cache");
    settings.cache_bytes = CAP;
    return km_settings_open_cache(&settings);
}

static km_outcome put(km_store *cache, int number, size_t bytes, bool keep_recent) {
    const km_record record = km_made_up_record(number, bytes);
    return km_store_put(cache, &record, keep_recent);
}

static off_t file_size(void) {
    struct stat status;
    return stat(km_test_path("cache/kernels.db").text, &status) == 0 ? status.st_size : -1;
}

Test(cache_eviction, ten_times_the_cap_stays_under_it_and_keeps_what_is_used) {
    km_store *cache = open_capped();
    int count = 0;
    for (size_t inserted = 0; inserted < 10 * (size_t)CAP; count++) {
        const size_t bytes = 1000 + (size_t)count * 7919 % 100000;
        cr_assert_eq(put(cache, count, bytes, false), KM_DONE, "%s", kmint_last_error());
        cr_assert_leq(file_size(), CAP);
        cr_assert_eq(km_find_made_up(cache, 0), KM_DONE, "evicted the one in use");
        inserted += bytes;
    }
    cr_assert_gt(file_size(), CAP * 3 / 4, "evicted more than was needed");
    cr_assert_eq(km_find_made_up(cache, 1), KM_ABSENT);
    cr_assert_eq(km_find_made_up(cache, count - 2), KM_DONE);
    km_store_totals totals;
    cr_assert_eq(km_store_total(cache, &totals), KM_DONE);
    cr_assert(totals.kernels + totals.counters[KM_EVICTED] == count && totals.bytes == file_size());
    km_store_close(cache);
}

Test(cache_eviction, a_hit_writes_nothing_but_counts_once_its_process_is_done) {
    km_store *cache = open_capped();
    for (int i = 0; i < 10; i++)
        cr_assert_eq(put(cache, i, RECORD_BYTES, false), KM_DONE);
    km_buffer before = km_read_bytes(km_test_path("cache/kernels.db").text);
    km_store *reader = open_capped();
    for (int i = 0; i < 100; i++)
        km_find_made_up(reader, 0);
    cr_assert(km_file_holds(km_test_path("cache/kernels.db").text, &before));
    km_buffer_free(&before);
    km_store_close(reader);

    for (int i = 10; i < 24; i++)
        cr_assert_eq(put(cache, i, RECORD_BYTES, false), KM_DONE);
    cr_assert_eq(km_find_made_up(cache, 1), KM_ABSENT);
    cr_assert_eq(km_find_made_up(cache, 0), KM_DONE);
    km_store_close(cache);
}

Test(cache_eviction, a_record_over_the_cap_evicts_nothing) {
    km_store *cache = open_capped();
    cr_assert_eq(put(cache, 0, RECORD_BYTES, false), KM_DONE);
    cr_assert_eq(put(cache, 1, CAP, false), KM_UNAVAILABLE);
    cr_assert_eq(km_find_made_up(cache, 0), KM_DONE);
    cr_assert_leq(file_size(), CAP);
    km_store_close(cache);
}

Test(cache_eviction, warming_evicts_older_work_but_never_its_own) {
    km_store *cache = open_capped();
    for (int i = 100; i < 115; i++)
        cr_assert_eq(put(cache, i, RECORD_BYTES, false), KM_DONE);
    km_store_close(cache);

    cache = open_capped();
    cr_assert_eq(km_find_made_up(cache, 100), KM_DONE);
    int stored = 0;
    while (stored < 100 && put(cache, stored, RECORD_BYTES, true) == KM_DONE)
        stored++;
    cr_assert(stored > 15 && stored < CAP / RECORD_BYTES, "stored %d", stored);
    for (int i = 0; i < stored; i++)
        cr_assert_eq(km_find_made_up(cache, i), KM_DONE);
    cr_assert(km_find_made_up(cache, 100) == KM_DONE && km_find_made_up(cache, 114) == KM_ABSENT);
    km_store_close(cache);
}
