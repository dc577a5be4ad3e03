/* A database in the cache's folder that is another program's, or a later release's, is left untouched. */
#include "unit/cache_support.h"

#include "store/connection.h"

#include <unistd.h>

Test(cache_foreign, a_foreign_file_is_left_where_it_is) {
    const km_path database = km_test_path("cache/kernels.db");
    cr_assert_eq(mkdir(km_test_path("cache").text, 0700), 0);
    for (int kind = 0; kind < 2; kind++) {
        unlink(database.text);
        unlink(km_test_path("cache/kernels-v1.db").text);
        if (kind == 0)
            km_write_bytes(database.text, "These are somebody's notes.\n", 28);
        else
            km_run_sql(database.text, "CREATE TABLE kernels (name); INSERT INTO kernels VALUES ('corn')");
        km_buffer foreign = km_read_bytes(database.text);
        km_jit *jit = km_jit_of(km_cache_settings("cache"));
        KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
        km_assert_one_warning("is not kmint's");
        KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
        cr_assert(km_file_holds(database.text, &foreign));
        km_buffer_free(&foreign);
        km_jit_close(jit);
    }
}

Test(cache_foreign, a_cache_whose_creator_was_killed_is_not_taken_for_a_foreign_file) {
    cr_assert_eq(mkdir(km_test_path("cache").text, 0700), 0);
    km_run_sql(km_test_path("cache/kernels.db").text, KM_LAYOUT_PRAGMAS);
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    cr_assert(km_warning_count() == 0 && access(km_test_path("cache/kernels-v1.db").text, F_OK) != 0);
    km_jit_close(jit);
}

Test(cache_foreign, a_foreign_file_written_over_an_open_cache_is_left_too) {
    const km_path database = km_test_path("cache/kernels.db");
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    km_write_bytes(database.text, "These are somebody's notes.\n", 28);
    km_buffer foreign = km_read_bytes(database.text);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
    cr_assert(km_file_holds(database.text, &foreign));
    km_buffer_free(&foreign);
    km_jit_close(jit);
}

Test(cache_foreign, a_newer_format_is_left_untouched) {
    const km_path database = km_test_path("cache/kernels.db");
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    km_jit_close(jit);
    km_run_sql(database.text, "PRAGMA user_version = 2; ALTER TABLE kernels RENAME TO modules");
    km_buffer newer = km_read_bytes(database.text);

    km_settings settings = km_cache_settings("cache");
    settings.packs = database.text;
    jit = km_jit_of(settings);
    KM_ASSERT_FROM(km_warm_tiny(jit, 0), KM_FROM_COMPILER);
    km_assert_one_warning("a later release wrote it"); /* of the same file, read as a pack */
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
    cr_assert_eq(km_store_prune(jit->cache, &(km_pruning){0}, &(km_store_totals){0}), KM_DONE);
    km_jit_close(jit);
    cr_assert(km_file_holds(database.text, &newer));
    km_buffer_free(&newer);
}
