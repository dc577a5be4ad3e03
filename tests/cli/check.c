/* kmint check: its verdict, its reasons and its reports. */
#include "jit/probe.h"
#include "jit/settings.h"
#include "support/program.h"
#include "support/test.h"

#include <string.h>
#include <unistd.h>

TestSuite(cli_check, .init = km_enter_scratch, .fini = km_leave_scratch);

#define CHECK "kmint check m.json --target h100 --json"

static void write_entry(const char *entry) {
    km_exited(km_shell("echo '{\"problems\": [%s]}' > m.json", entry), 0);
}

static const km_run *assert_miss(const char *command, const char *reason, const char *part) {
    const km_run *run = km_exited(km_shell("%s", command), 1);
    cr_assert_eq(km_report_count(run, "/misses"), 1);
    cr_assert_str_eq(km_report_text(run, "/missing/0/reason"), reason, "%s", run->out);
    km_assert_contains(km_report_text(run, "/missing/0/message"), part);
    return run;
}

static void seal_row(const km_row *row, void *sealed) {
    km_record_seal(&row->record, sealed);
}

/* Copies the cache's one kernel into the cache "other", as a different build would have stored it. */
static void store_altered(void (*alter)(km_record *record)) {
    km_settings settings;
    km_buffer sealed = {0};
    km_record record;
    KM_ASSERT_OK(km_settings_read(NULL, &settings));
    km_store *store = km_settings_open_cache(&settings);
    cr_assert_eq(km_store_each(store, "", seal_row, &sealed), KM_DONE);
    km_store_close(store);
    cr_assert(km_record_unseal(sealed.data, sealed.size, &record));
    alter(&record);
    km_exited(km_shell("rm -rf other"), 0);
    settings.cache = "other";
    store = km_settings_open_cache(&settings);
    cr_assert_eq(km_store_put(store, &record, false), KM_DONE);
    km_store_close(store);
    km_buffer_free(&sealed);
}

static void older_compiler(km_record *record) {
    record->compiler = "nvrtc 12.0 older";
}

static void older_template(km_record *record) {
    record->key.bytes[0] ^= 1;
    record->headers = "older";
}

static void older_options(km_record *record) {
    record->key.bytes[0] ^= 1;
    record->options = "older";
}

Test(cli_check, changes_nothing_and_names_what_it_assumed) {
    km_write_tiny_manifest("m.json", 2);
    const km_run *run = km_exited(km_shell(CHECK), 1);
    cr_assert_eq(km_report_count(run, "/misses"), 2);
    cr_assert_str_eq(km_report_text(run, "/missing/1/reason"), "never warmed");
    cr_assert_neq(access("cache", F_OK), 0);

    km_exited(km_shell("kmint pack m.json --target h100 -o a.pack"), 0);
#define STATE "stat -c '%%n %%y' cache cache/*; cksum cache/*"
    const char *before = km_shell(STATE)->out;
    run = km_exited(km_shell(CHECK), 0);
    cr_assert(km_report_count(run, "/kernels") == 2 && km_report_count(run, "/hits") == 2);
    km_assert_contains(km_report_text(run, "/compilers/NVRTC"), "nvrtc 1");
    cr_assert_str_eq(km_shell(STATE)->out, before);

    run = km_exited(
        km_shell("KMINT_NVRTC=/absent.so KMINT_PACKS=a.pack kmint check m.json --target h100 --cache none"),
        0);
    km_assert_contains(run->out, "no NVRTC is installed");
    km_assert_contains(run->out, "a.pack\n");
    km_assert_contains(run->out, "2 found (2 in packs), 0 missing");
    run = km_exited(km_shell("KMINT_PACKS=typo.pack kmint check m.json --target h100"), 1);
    km_assert_contains(run->out, "typo.pack, which CANNOT BE READ");
}

Test(cli_check, says_why_each_kernel_is_missing) {
    write_entry("{\"op\": \"argmax\", \"columns\": 1000}");
    km_exited(km_shell("kmint warm m.json --target h100"), 0);
    assert_miss("kmint check m.json --target a100 --json", "target changed", "warmed for sm_90a");
    store_altered(older_compiler);
    assert_miss(CHECK " --cache other", "compiler changed", "stored by nvrtc 12.0 older, not by nvrtc");
    km_exited(km_shell("KMINT_NVRTC=/absent.so " CHECK " --cache other"), 0);
    store_altered(older_options);
    assert_miss(CHECK " --cache other", "compiler changed", "options");
    store_altered(older_template);
    assert_miss(CHECK " --cache other", "template changed", "templates");

    write_entry("{\"op\": \"argmax\", \"columns\": 9000, \"dtype\": \"f16\"}");
    km_exited(km_shell("kmint warm m.json --target h100"), 0);
    write_entry("{\"op\": \"argmax\", \"columns\": 1001, \"dtype\": \"f16\"}");
    const km_run *run = assert_miss(CHECK, "never warmed", "differs in columns");
    cr_assert_eq(km_report_count(run, "/missing/0/nearest/columns"), 9000);
    cr_assert_str_eq(km_report_text(run, "/missing/0/differs/0"), "columns");
}

Test(cli_check, sees_an_edited_source_and_a_flipped_bit) {
    km_write_tiny_manifest("m.json", 1);
    km_exited(km_shell("kmint warm m.json --target h100"), 0);
    assert_miss("sed 's/VALUE;/-VALUE;/' m.json | kmint check - --target h100 --json", "template changed",
                "source");
    km_exited(km_shell("LC_ALL=C sed -i 's/\\x7fELF/\\x7fELG/' cache/kernels.db"), 0);
    assert_miss(CHECK, "damaged", "");
}

Test(cli_check, keeps_users_text_as_text_in_its_reports) {
    km_write_tiny_manifest("one.json", 1);
    km_write_tiny_manifest("m.json", 2);
    setenv("KMINT_CACHE", "<a b=\"'&amp;]]>\x01\xFF\xC3\xA9", 1);
    km_exited(km_shell("kmint warm one.json --target h100"), 0);
    km_exited(km_shell(CHECK " --junit report.xml > report.json"), 1);
    km_write_file(
        "read.py",
        "import json, xml.etree.ElementTree as xml\n"
        "wanted = '<a b=\"\\'&amp;]]>\\ufffd\\ufffd\\xe9'\n"
        "suite = xml.parse('report.xml').find('testsuite')\n"
        "assert suite.find('.//property[@name=\"cache\"]').get('value').endswith(wanted)\n"
        "assert json.loads(open('report.json', 'rb').read())['cache'].endswith(wanted)\n"
        "names = {case.get('name') for case in suite.iter('testcase')}\n"
        "print(suite.get('tests'), suite.get('failures'), len(names), len(suite.findall('*/failure')))\n");
    cr_assert_str_eq(km_exited(km_shell("python3 read.py"), 0)->out, "2 1 2 1\n");
    km_assert_contains(km_exited(km_shell("kmint check --junit m.json one.json --target h100"), 2)->err,
                       "not overwritten");
    km_exited(km_shell("kmint check m.json --target h100 --junit report.xml"), 1);
    km_assert_contains(
        km_exited(km_shell("kmint check one.json --target h100 --junit absent/report.xml"), 2)->err,
        "absent/report.xml");
}

Test(cli_check, a_run_that_fails_early_leaves_no_green_report) {
    km_write_tiny_manifest("m.json", 1);
    succeeds("kmint warm m.json --target h100");
    for (const char *const *bad =
             (const char *[]){"absent.json --target h100", "m.json --target h101", "--typo", NULL};
         *bad; bad++) {
        succeeds(CHECK " --junit report.xml && grep 'failures=\"0\"' report.xml");
        km_exited(km_shell("kmint check %s --junit report.xml", *bad), 2);
        km_assert_contains(succeeds("cat report.xml")->out, "did not finish");
    }
}

Test(cli_check, says_so_when_memory_runs_out) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    cr_skip_test("a sanitizer needs more address space than this leaves");
#endif
    succeeds("seq -f '{\"op\": \"argmax\", \"columns\": %%g},' 1000 4000 | (echo '{\"problems\": ['; cat; "
             "echo ']}') >m.json");
    int failures = 0;
    for (int kib = 6000; kib < 60000; kib += 2000) {
        if (km_shell("ulimit -v %d; kmint --version", kib)->status != 0)
            continue;
        const km_run *run = km_exited(km_shell("ulimit -v %d; " CHECK, kib), 1);
        if (run->json)
            break;
        km_assert_contains(run->err, "out of memory");
        failures++;
    }
    cr_assert_gt(failures, 0);
}
