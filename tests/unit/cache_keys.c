/* What hits and what misses. */
#include "unit/cache_support.h"

#include "jit/probe.h"
#include "support/fake_cuda/state.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static km_fetched fetch_and_free(km_jit *jit, km_unit *unit) {
    const km_fetched fetched = km_fetch(jit, km_request_for(unit));
    km_unit_free(unit);
    return fetched;
}

Test(cache_keys, every_compile_input_misses) {
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_COMPILER);

    km_unit unit;
    km_tiny_unit(0, "sm_90a", &unit);
    *strchr(unit.headers[0].text, '3') = '4';
    KM_ASSERT_FROM(fetch_and_free(jit, &unit), KM_FROM_COMPILER);

    km_tiny_unit(0, "sm_90a", &unit);
    unit.options[0] = "--std=c++20";
    KM_ASSERT_FROM(fetch_and_free(jit, &unit), KM_FROM_COMPILER);

    km_tiny_unit(0, "sm_80", &unit);
    KM_ASSERT_FROM(fetch_and_free(jit, &unit), KM_FROM_COMPILER);

    const kmint_stats stats = km_stats_of(jit);
    cr_assert(stats.compiled == 5 && stats.misses_absent == 5 && stats.cache_hits == 1);
    cr_assert_gt(stats.compile_seconds, 0);
    cr_assert_eq(km_warning_count(), 0, "%s", km_warnings());
    km_jit_close(jit);
}

static km_record foreign_build_of(int number, int compiler_version) {
    km_unit unit;
    km_tiny_unit(number, "sm_90a", &unit);
    km_record record = km_made_up_record(number, 100);
    record.key = km_unit_key(&unit);
    record.compiler_version = compiler_version;
    km_unit_free(&unit);
    return record;
}

Test(cache_keys, another_compiler_build_misses_in_the_cache_but_is_served_from_a_pack) {
    km_record record = foreign_build_of(0, 13000);
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    cr_assert_eq(km_store_put(jit->cache, &record, false), KM_DONE);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    cr_assert_eq(km_stats_of(jit).misses_compiler, 1);
    km_store_totals totals;
    cr_assert_eq(km_store_total(jit->cache, &totals), KM_DONE);
    cr_assert_eq(totals.kernels, 2, "two builds share a cache");
    km_jit_close(jit);

    const km_path pack = km_test_path("pinned.pack");
    km_write_pack_of(pack.text, &record, 1);
    km_settings settings = km_cache_settings("empty");
    settings.packs = pack.text;
    jit = km_jit_of(settings);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_PACK);
    KM_ASSERT_FROM(km_warm_tiny(jit, 0), KM_FROM_COMPILER);
    km_jit_close(jit);
}

Test(cache_keys, with_no_compiler_any_loadable_build_serves) {
    setenv("KMINT_NVRTC", km_test_path("absent.so").text, 1);
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    const km_record record = foreign_build_of(0, 13000);
    cr_assert_eq(km_store_put(jit->cache, &record, false), KM_DONE);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
    KM_ASSERT_FAILS(km_fetch_tiny(jit, 1).status, KMINT_ERROR_NO_COMPILER, "absent.so");

    km_unit unit;
    km_tiny_unit(0, "sm_90a", &unit);
    km_request request = km_request_for(&unit);
    request.driver_version = 12080;
    KM_ASSERT_FAILS(km_fetch(jit, request).status, KMINT_ERROR_NO_COMPILER, "only for another compiler");
    km_unit_free(&unit);
    km_jit_close(jit);
}

Test(cache_keys, a_driver_older_than_the_compiler_gets_old_code_or_an_error) {
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    km_unit unit;
    km_tiny_unit(0, "sm_90a", &unit);
    km_request request = km_request_for(&unit);
    request.driver_version = 11080;
    KM_ASSERT_FAILS(km_fetch(jit, request).status, KMINT_ERROR_DRIVER, "version 11.8, which is older");
    const km_record record = foreign_build_of(0, 11080);
    cr_assert_eq(km_store_put(jit->cache, &record, false), KM_DONE);
    KM_ASSERT_FROM(km_fetch(jit, request), KM_FROM_CACHE);
    km_unit_free(&unit);
    km_jit_close(jit);
}

Test(cache_keys, a_moved_cache_and_every_hopper_card_hit) {
    km_jit *jit = km_jit_of(km_cache_settings("here"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    km_jit_close(jit);
    cr_assert_eq(rename(km_test_path("here").text, km_test_path("there 100%?#'").text), 0);

    jit = km_jit_of(km_cache_settings("there 100%?#'"));
    const char *cards[] = {"h100", "H200", "sm_90a"};
    for (size_t i = 0; i < 3; i++) {
        km_unit unit;
        km_tiny_unit(0, cards[i], &unit);
        KM_ASSERT_FROM(fetch_and_free(jit, &unit), KM_FROM_CACHE);
    }
    km_jit_close(jit);
}

Test(cache_keys, a_forbidden_compile_names_the_problem_and_the_command) {
    km_settings settings = km_cache_settings("cache");
    settings.may_compile = false;
    km_jit *jit = km_jit_of(settings);
    km_unit unit;
    km_tiny_unit(0, "h100", &unit);
    km_request request = km_request_for(&unit);
    request.entry = "{\"op\": \"argmax\", \"columns\": 8}";
    KM_ASSERT_FAILS(km_fetch(jit, request).status, KMINT_ERROR_NOT_CACHED, request.problem);
    cr_assert(strstr(kmint_last_error(), request.entry) &&
              strstr(kmint_last_error(), "kmint warm - --target sm_90a"));
    cr_assert_eq(km_stats_of(jit).compiled, 0);
    km_unit_free(&unit);
    km_jit_close(jit);
}

Test(cache_keys, a_failed_compile_stores_nothing_and_frees_its_lock) {
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    km_unit unit;
    km_tiny_unit(0, "sm_90a", &unit);
    km_buffer_printf(&unit.source, "\n#error broken on purpose\n");
    for (int attempt = 0; attempt < 2; attempt++)
        KM_ASSERT_FAILS(km_fetch(jit, km_request_for(&unit)).status, KMINT_ERROR_COMPILE,
                        "broken on purpose");
    km_store_totals totals;
    km_store_total(jit->cache, &totals);
    cr_assert(totals.kernels == 0 && km_warning_count() == 0);
    km_unit_free(&unit);
    km_jit_close(jit);
}

Test(cache_keys, warming_never_initialises_the_driver) {
    const km_fake_cuda *fake = km_fake_cuda_install();
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_warm_tiny(jit, 0), KM_FROM_COMPILER);
    cr_assert_eq(fake->inits, 0);
    km_jit_close(jit);
}

Test(cache_keys, a_probe_changes_nothing) {
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    km_jit_close(jit);
    km_buffer before = km_read_bytes(km_test_path("cache/kernels.db").text);

    const char *folders[] = {"cache", "nowhere"};
    for (int i = 0; i < 4; i++) {
        km_settings settings = km_cache_settings(folders[i / 2]);
        settings.mode = KM_STORE_FROZEN;
        jit = km_jit_of(settings);
        km_unit unit;
        km_tiny_unit(i % 2, "sm_90a", &unit);
        const km_request request = km_request_for(&unit);
        cr_assert_eq(km_jit_probe(jit, &request).outcome, i == 0 ? KM_DONE : KM_ABSENT);
        km_unit_free(&unit);
        km_jit_close(jit);
    }
    cr_assert(km_file_holds(km_test_path("cache/kernels.db").text, &before));
    cr_assert_neq(access(km_test_path("nowhere").text, F_OK), 0);
    km_buffer_free(&before);
}

/* A change here would make every stored cache, pack and remote entry fail its checksum. */
Test(cache_keys, the_sealed_form_is_fixed) {
    const km_record record = {{{1, 2, 3}}, 13000, 32, "cc", "sm", "f", "{}", "-o", "src", "hdr", "\0\1", 2};
    static const char expected[] = "\1\2\3\0\0\0\0\0\0\0\0\0\0\0\0\0\xc8\x32\0\0\x20\0\0\0"
                                   "cc\0sm\0f\0{}\0-o\0src\0hdr\0\0\1";
    km_buffer sealed = {0};
    km_record_seal(&record, &sealed);
    cr_assert_eq(sealed.size, sizeof(km_key) + sizeof expected - 1);
    cr_assert_arr_eq(sealed.data + sizeof(km_key), expected, sizeof expected - 1);
    const km_key checksum = km_checksum(expected, sizeof expected - 1);
    cr_assert_arr_eq(sealed.data, &checksum, sizeof checksum);
    const km_key_text of_nothing = km_key_format(km_checksum("", 0));
    cr_assert_str_eq(of_nothing.hex, "99aa06d3014798d86001c324468d497f");
    km_buffer_free(&sealed);
}
