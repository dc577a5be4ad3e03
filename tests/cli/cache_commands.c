/* pack, ls, show, stats, verify and prune, and many warms on one cache. */
#include "support/program.h"

#include "support/fake_cuda/state.h"
#include "support/hiprtc.h"
#include "support/test.h"

#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>

TestSuite(cache_commands, .init = km_enter_scratch, .fini = km_leave_scratch);

static void warm_tiny(int count) {
    km_write_tiny_manifest("m.json", count);
    succeeds("kmint warm m.json --target h100 -j 1");
}

static void edit(const char *path, const char *sql) {
    sqlite3 *db;
    cr_assert(sqlite3_open(path, &db) == SQLITE_OK && sqlite3_exec(db, sql, NULL, NULL, NULL) == SQLITE_OK);
    sqlite3_close(db);
}

static int64_t kernels_left(void) {
    return km_report_count(succeeds("kmint ls --json"), "/kernels");
}

Test(cache_commands, thirty_two_cold_warms_compile_each_kernel_once) {
    km_write_tiny_manifest("m.json", 4);
    const km_run *all =
        succeeds("for i in $(seq 32); do kmint warm m.json --target h100 -j 1 >$i.log 2>&1 || "
                 "cat $i.log & done; wait; grep -l -i -e cannot -e damaged *.log || true");
    cr_assert_str_empty(all->out);
    const km_run *stats = succeeds("kmint stats --json");
    cr_assert_eq(km_report_count(stats, "/compiled"), 4);
    cr_assert_eq(km_report_count(stats, "/misses_absent"), 4);
    cr_assert_eq(km_report_count(stats, "/cache_hits"), 31 * 4L);
    cr_assert_eq(km_report_count(stats, "/store_failures"), 0);
}

Test(cache_commands, a_moved_install_and_cache_hit_on_another_hopper_card) {
    km_write_file("m.json", "{\"problems\": [{\"op\": \"row_mean\", \"columns\": 64, \"dtype\": \"f32\"}]}");
    succeeds("kmint warm m.json --target h100");
    const km_run *moved =
        succeeds("mkdir other && cp \"$(command -v kmint)\" other && mv cache other && cd other &&"
                 "./kmint warm ../m.json --target h200 --cache cache --json");
    cr_assert(km_report_count(moved, "/compiled") == 0 && km_report_count(moved, "/hits") > 0);

    const char *key = km_report_text(succeeds("kmint ls --cache other/cache --json"), "/entries/0/key");
    const km_run *shown = succeeds("kmint show %s --cache other/cache --json", key);
    cr_assert_str_eq(km_report_text(shown, "/problem/op"), "row_sum");
    cr_assert_eq(km_report_count(shown, "/recipe/constants/KM_ARCH"), 90);
    km_assert_contains(km_report_text(shown, "/headers"), km_report_text(shown, "/recipe/template"));
}

Test(cache_commands, a_pack_is_the_same_on_every_run_and_serves_without_a_compiler) {
    km_write_tiny_manifest("m.json", 2);
    const km_run *cold =
        succeeds("umask 077; kmint pack m.json --target h100 --target a100 -o a.pack --json");
    cr_assert(km_report_count(cold, "/kernels") == 4 && km_report_count(cold, "/compiled") == 4);
    cr_assert_str_eq(succeeds("stat -c %%a a.pack")->out, "644\n");
    succeeds("kmint pack m.json --target h100 --target a100 -o b.pack && cmp a.pack b.pack");
    /* No cache can be made here, the targets are named otherwise, and one process does all the work. */
    succeeds(
        "mkdir tmp; env -u KMINT_CACHE -u HOME -u XDG_CACHE_HOME TMPDIR=$PWD/tmp "
        "kmint pack m.json --target sm_80 --target h200 -j 1 -o b.pack && cmp a.pack b.pack && rmdir tmp");

    const km_run *check = succeeds("KMINT_NVRTC=/absent KMINT_PACKS=a.pack kmint check m.json --target h100 "
                                   "--target a100 --cache empty --json");
    cr_assert_eq(km_report_count(check, "/hits"), 4);
    cr_assert_eq(km_report_count(succeeds("kmint verify a.pack b.pack --json"), "/kernels"), 8);
    km_assert_contains(succeeds("kmint ls a.pack")->out, "4 kernels in");
}

Test(cache_commands, one_pack_holds_both_vendors) {
    km_need_hiprtc();
    km_write_tiny_manifest("m.json", 1);
    succeeds("for run in a b; do kmint pack m.json --target h100 --target mi300x --cache $run -o $run.pack; "
             "done &&"
             "cmp a.pack b.pack");
    const km_run *check = succeeds("KMINT_NVRTC=/absent KMINT_HIPRTC=/absent KMINT_PACKS=a.pack "
                                   "kmint check m.json --target mi300x --target h100 --json");
    cr_assert_eq(km_report_count(check, "/hits"), 2);
    const km_run *listed = succeeds("kmint ls a.pack --json");
    cr_assert(km_report_count(listed, "/entries/0/registers") > 0 &&
              km_report_count(listed, "/entries/1/registers") > 0);
}

Test(cache_commands, pack_refuses_a_bad_output_before_any_work) {
    km_write_tiny_manifest("m.json", 1);
    succeeds("cp m.json input");
    const char *cases[][2] = {{"", "needs -o FILE"},
                              {"-o absent/a.pack", "cannot write in absent"},
                              {"-o .", "not a regular file"},
                              {"-o a:b", "colon"},
                              {"-o kernels.db", "a cache's database"},
                              {"-o other.json", "name of a manifest"},
                              {"input -o ./input", "is not a pack"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        km_assert_contains(km_exited(km_shell("kmint pack m.json --target h100 %s", cases[i][0]), 2)->err,
                           cases[i][1]);
    cr_assert_str_eq(succeeds("ls")->out, "input\nm.json\n");
}

Test(cache_commands, a_failed_pack_keeps_the_old_one) {
    km_write_tiny_manifest("m.json", 1);
    succeeds("kmint pack m.json --target h100 -o a.pack && cp a.pack old");
    km_write_file("m.json",
                  "{\"problems\": [{\"op\": \"kernel\", \"name\": \"k\", \"source\": \"#error no\"}]}");
    km_exited(km_shell("kmint pack m.json --target h100 -o a.pack"), 1);
    succeeds("cat a.pack* | cmp - old");
}

Test(cache_commands, looking_into_no_cache_creates_none) {
    cr_assert_eq(kernels_left(), 0);
    cr_assert_eq(km_report_count(succeeds("kmint stats --json"), "/hits"), 0);
    km_assert_contains(km_exited(km_shell("kmint verify"), 2)->err, "KMINT_CACHE /");
    km_assert_contains(km_exited(km_shell("kmint prune --all"), 2)->err, "/cache: No such");
    succeeds("unset KMINT_CACHE; export XDG_CACHE_HOME=$PWD; kmint verify && kmint prune --all && test -z "
             "\"$(ls)\"");
    km_assert_contains(km_exited(km_shell("kmint ls absent.pack"), 2)->err, "No such file");
    km_assert_contains(km_exited(km_shell("kmint ls ."), 2)->err, "--cache");
    km_assert_contains(km_exited(km_shell("kmint verify --cache typo"), 2)->err, "--cache typo: No such");
    km_assert_contains(km_exited(km_shell("kmint prune --cache typo"), 2)->err, "--cache typo: No such");
}

Test(cache_commands, a_tilde_that_no_shell_expanded_means_home) {
    km_write_tiny_manifest("m.json", 1);
    succeeds("HOME=$PWD/home KMINT_CACHE='~/c' kmint warm m.json --target h100 && test -f home/c/kernels.db");
}

Test(cache_commands, show_gives_the_kernel_and_extracts_its_code) {
    warm_tiny(1);
    const char *key = km_report_text(succeeds("kmint ls --json"), "/entries/0/key");
    const km_run *shown = succeeds("kmint show %.5s -o tiny.cubin --json", key);
    cr_assert_str_eq(km_report_text(shown, "/key"), key);
    cr_assert_str_eq(km_report_text(shown, "/target"), "sm_90a");
    cr_assert_eq(km_report_count(shown, "/recipe/constants/VALUE"), 0);
    cr_assert_gt(km_report_count(shown, "/registers"), 0);
    km_assert_contains(km_report_text(shown, "/compiler"), "nvrtc");
    km_assert_contains(km_report_text(shown, "/options"), "--std=");
    cr_assert_eq(strtoll(succeeds("wc -c <tiny.cubin")->out, NULL, 10),
                 km_report_count(shown, "/code_bytes"));
    cr_assert_str_eq(succeeds("head -c 4 tiny.cubin")->out, "\177ELF");
    km_assert_contains(succeeds("kmint show %s", key)->out, "*out = VALUE;");

    km_assert_contains(km_exited(km_shell("kmint show %s", key[0] == '0' ? "1" : "0"), 1)->err,
                       "no stored kernel");
    km_assert_contains(km_exited(km_shell("kmint show \"' OR 1\""), 2)->err, "hexadecimal");
    km_exited(km_shell("kmint show"), 2);
}

Test(cache_commands, verify_finds_damage_and_warm_or_prune_removes_it) {
    warm_tiny(2);
    const char *damage = "UPDATE kernels SET code = zeroblob(9), problem = char(27) || '[2J' WHERE id = 1";
    edit("cache/kernels.db", damage);
    const km_run *found = km_exited(km_shell("kmint verify --json"), 1);
    cr_assert(km_report_count(found, "/kernels") == 2 && km_report_count(found, "/damaged") == 1);
    km_exited(km_shell("kmint show %s", km_report_text(found, "/faults/0/key")), 1);
    km_assert_contains(succeeds("kmint ls")->out, "(damaged)");
    cr_assert_eq(km_report_count(succeeds("kmint prune --json"), "/removed"), 1);
    succeeds("kmint verify");

    succeeds("truncate -s 20000 cache/kernels.db");
    km_assert_contains(km_exited(km_shell("kmint verify"), 1)->out, "is damaged");
    km_exited(km_shell("kmint ls"), 1);
    succeeds("test ! -e cache/kernels.damaged");
    km_assert_contains(succeeds("kmint warm m.json --target h100")->err, "set aside");
    succeeds("kmint verify && kmint check m.json --target h100 && test -e cache/kernels.damaged");
    succeeds("kmint prune && test ! -e cache/kernels.damaged");
    cr_assert_eq(kernels_left(), 2);
}

Test(cache_commands, prune_goes_by_age_or_size) {
    warm_tiny(3);
    edit("cache/kernels.db", "UPDATE uses SET used_at = used_at - 10 * 86400e6 WHERE kernel = 1");
    cr_assert_eq(km_report_count(succeeds("kmint prune --older-than 2w --json"), "/removed"), 0);
    cr_assert_eq(km_report_count(succeeds("kmint prune --older-than 9d --json"), "/removed"), 1);
    km_assert_contains(km_exited(km_shell("kmint prune --older-than 9"), 2)->err, "such as 30d");
    km_assert_contains(km_exited(km_shell("kmint prune --max-size lots"), 2)->err, "such as 500M");
    succeeds("kmint prune --max-size 1M");
    cr_assert_eq(kernels_left(), 2);
    succeeds("kmint prune --all --zero-stats");
    cr_assert_eq(kernels_left(), 0);
    cr_assert_eq(km_report_count(succeeds("kmint stats --json"), "/compiled"), 0);
}

Test(cache_commands, a_dry_run_of_prune_predicts_it_and_changes_nothing) {
    warm_tiny(6);
    edit("cache/kernels.db", "UPDATE kernels SET code = zeroblob(9) WHERE id = 6");
    succeeds("cp cache/kernels.db cache/kernels.damaged");
#define FILES "stat -c '%%n %%y' cache cache/*; cksum cache/*"
    const char *before = succeeds(FILES)->out;
    km_assert_contains(succeeds("kmint prune -n --all --seen --zero-stats")->out, "would remove 6 kernels");
    const km_run *dry = succeeds("kmint prune --dry-run --max-size 76K --json");
    cr_assert_str_eq(succeeds(FILES)->out, before);
    const km_run *real = succeeds("kmint prune --max-size 76K --json");
    cr_assert(km_report_count(real, "/removed") > 1 && km_report_count(real, "/kernels") > 0, "%s",
              real->out);
    cr_assert_eq(km_report_count(dry, "/removed"), km_report_count(real, "/removed"));
    cr_assert_eq(km_report_count(dry, "/freed_bytes"), km_report_count(real, "/freed_bytes"));

    before = succeeds("truncate -s 20000 cache/kernels.db; " FILES)->out;
    km_assert_contains(succeeds("kmint prune --dry-run")->out, "is damaged");
    cr_assert_str_eq(succeeds(FILES)->out, before);
}

Test(cache_commands, a_path_that_is_too_long_names_the_limit) {
    km_write_tiny_manifest("m.json", 1);
#define PATH_OF "p=$(pwd -P)/$(printf '%%0200d/%%0200d/%%0200d' 0 0 0); p=$(echo $p | cut -c -%d); "
    succeeds(PATH_OF "kmint warm m.json --target h100 --cache $p", 493);
    km_assert_contains(km_exited(km_shell(PATH_OF "kmint warm m.json --target h100 --cache $p", 494), 1)->err,
                       "494 bytes, and the limit is 493");
    km_assert_contains(km_exited(km_shell(PATH_OF "kmint doctor --cache $p", 494), 1)->out,
                       "the limit is 493");
    km_assert_contains(km_exited(km_shell(PATH_OF "kmint pack m.json --target h100 -o $p", 498), 2)->err,
                       "the limit is 497");
    succeeds(PATH_OF "kmint pack m.json --target h100 -o $p && cp $p a.pack", 497);
    km_assert_contains(km_exited(km_shell(PATH_OF "cp a.pack $p && kmint ls $p", 505), 1)->err,
                       "the limit is 504");
}

Test(cache_commands, a_warning_holds_no_control_characters) {
    km_write_tiny_manifest("m.json", 1);
    const km_run *run = succeeds("KMINT_PACKS='\033[2J.pack' kmint warm m.json --target h100");
    km_assert_contains(run->err, "\xEF\xBF\xBD[2J.pack");
    cr_assert_null(strchr(run->err, '\033'));
}

Test(cache_commands, warm_fails_when_the_cap_cannot_hold_its_kernels) {
    km_write_tiny_manifest("m.json", 6);
    const km_run *run = km_exited(km_shell("KMINT_CACHE_SIZE=72K kmint warm m.json --target h100"), 1);
    km_assert_contains(run->err, "raise KMINT_CACHE_SIZE");
}

Test(cache_commands, the_command_in_a_forbidden_compiles_message_warms_it) {
    static float values[64], mean;
    const kmint_row_args args = {.size = sizeof args,
                                 .input = kmint_matrix(values, KMINT_F32, 1, 64),
                                 .out = kmint_vector(&mean, KMINT_F32, 1)};
    kmint_context *context = NULL;
    km_fake_cuda_install();
    setenv("KMINT_COMPILE", "never", 1);
    setenv("KMINT_CACHE", "it's here", 1);
    KM_ASSERT_OK(kmint_create(NULL, &context));
    KM_ASSERT_FAILS(kmint_row_mean(context, &args, NULL), KMINT_ERROR_NOT_CACHED, "echo '");
    succeeds("unset KMINT_CACHE; %s", strstr(kmint_last_error(), "echo '"));
    KM_ASSERT_OK(kmint_row_mean(context, &args, NULL));
    kmint_destroy(context);
}

Test(cache_commands, warm_does_not_advise_itself_when_compiling_is_forbidden) {
    km_write_tiny_manifest("m.json", 1);
    const km_run *run = km_exited(km_shell("KMINT_COMPILE=never kmint warm m.json --target h100"), 1);
    km_assert_contains(run->err, "unset that to warm");
}
