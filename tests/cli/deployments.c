/* The commands on a full disk, beside a reader that has stopped reading, and in another user's cache. */
#include "store/store.h"
#include "support/program.h"
#include "support/test.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

TestSuite(cli_deployments, .init = km_enter_scratch, .fini = km_leave_scratch);

/* Runs a script with a 4 MiB file system of its own at "disk", which `fill` fills. Any failure ends it. */
static void run_on_small_disk(const char *script) {
    if (km_shell("mkdir disk && unshare -Urm mount -t tmpfs none disk")->status != 0)
        cr_skip_test("this user may not mount a file system in a namespace");
    km_write_tiny_manifest("two.json", 2);
    km_write_tiny_manifest("m.json", 4);
    km_write_file("script", script);
    km_write_file("start", "set -ex\n"
                           "mount -t tmpfs -o size=4m,mode=700 none disk\n"
                           "export KMINT_CACHE=$PWD/disk/cache\n"
                           "fill() { cat /dev/zero >>disk/filler || true; }\n"
                           "fails() { if \"$@\"; then exit 1; fi; }\n"
                           ". ./script\n");
    succeeds("unshare -Urm sh start");
}

Test(cli_deployments, a_full_disk_is_reported_and_pack_and_prune_work_on_it) {
    run_on_small_disk("kmint warm two.json --target h100; kmint doctor; fill\n"
                      "kmint pack m.json --target h100 -o a.pack -j 2 --json >pack.json 2>pack.log\n"
                      "kmint stats --json >full.json\n"
                      "fails kmint doctor >doctor.txt\n"
                      "fails kmint warm m.json --target h100\n"
                      "fails kmint pack m.json --target h100 -o disk/a.pack 2>refusal.txt\n"
                      "test \"$(ls disk)\" = \"$(printf 'cache\\nfiller')\"\n"
                      "kmint prune --max-size 10M\n"
                      "kmint prune --all --zero-stats --json >prune.json; kmint verify\n"
                      "rm disk/filler; kmint stats --json >after.json; kmint doctor\n");
    succeeds("KMINT_PACKS=a.pack kmint check m.json --target h100");
    cr_assert_eq(km_report_count(succeeds("cat pack.json"), "/hits"), 2);
    cr_assert_str_eq(succeeds("grep -c 'disk is full' pack.log")->out, "1\n");
    const km_run *full = succeeds("cat full.json"), *after = succeeds("cat after.json");
    cr_assert(km_report_count(full, "/store_failures") == 2 &&
              km_report_count(after, "/store_failures") == 0);
    km_assert_contains(full->out, "\"disk_full\": true");
    km_assert_contains(after->out, "\"disk_full\": false");
    succeeds("grep 'No space left' doctor.txt && grep 'No space left' refusal.txt");
    cr_assert(km_report_count(succeeds("cat prune.json"), "/removed") == 2 &&
              km_report_count(after, "/kernels") == 0);
}

Test(cli_deployments, a_disk_that_was_full_from_the_start_is_reported_too) {
    run_on_small_disk(
        "fill; kmint pack two.json --target h100 -o a.pack\n"
        "fails kmint doctor; kmint stats --json >full.json; kmint prune -n; kmint prune --all\n");
    cr_assert_eq(km_report_count(succeeds("cat full.json"), "/store_failures"), 2);
}

Test(cli_deployments, ls_into_a_pipe_that_nobody_reads_keeps_no_writer_waiting) {
    km_store *cache =
        km_store_open_cache(&(km_store_options){.folder = "cache", .cap_bytes = 1 << 30, .busy_seconds = 2});
    static char problem[1 << 18]; /* a line that no pipe can hold */
    memset(problem, 'x', sizeof problem - 1);
    const km_record record = {{{1}}, 0, 0, "", "", "", problem, "", "", "", "code", 4};
    cr_assert_eq(km_store_put(cache, &record, false), KM_DONE);
    FILE *listing = popen("kmint ls", "r");
    cr_assert_eq(fgetc(listing), 'K');
    cr_assert_eq(km_store_put(cache, &record, false), KM_DONE, "%s", kmint_last_error());
    pclose(listing);
    km_store_close(cache);
}

Test(cli_deployments, root_inspects_any_users_cache_but_does_not_run_its_code) {
    if (geteuid() != 0)
        cr_skip_test("this is about root");
    km_write_tiny_manifest("m.json", 1);
    succeeds("kmint warm m.json --target h100 && chown -R 1000:2000 cache && chmod -R g+w cache");
    const char *before = succeeds("ls -ln cache")->out;
    cr_assert_eq(km_report_count(succeeds("kmint ls --json"), "/kernels"), 1);
    succeeds("kmint stats && kmint verify && kmint doctor --cache cache");
    succeeds("kmint check m.json --target h100 --cache cache");
    km_exited(km_shell("kmint check m.json --target h100"), 1);
    km_exited(km_shell("kmint warm m.json --target h100 --cache cache"), 1);
    cr_assert_str_eq(succeeds("ls -ln cache")->out, before);
    km_assert_contains(km_exited(km_shell("chmod o+w cache; kmint ls"), 1)->err, "other users may write");
}
