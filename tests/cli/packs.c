/* Packs that serve less than their user thinks, and the memory that baking one takes. */
#include "jit/settings.h"
#include "jit/user/source.h"
#include "manifest/kernels.h"
#include "manifest/manifest.h"
#include "manifest/stored.h"
#include "support/fake_cuda/state.h"
#include "support/pack.h"
#include "support/program.h"
#include "support/test.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(cli_packs, .init = km_enter_scratch, .fini = km_leave_scratch);

#define CHECK "kmint check m.json --target h100"
#define DOCTOR "LD_LIBRARY_PATH=" KM_FAKE_CUDA_DIR " kmint doctor"
#define OLD_PACK KM_SOURCE_DIR "/tests/cli/release-0.1.0/kernels.pack"

Test(cli_packs, check_proves_the_packs_and_not_the_cache) {
    km_write_tiny_manifest("one.json", 1);
    succeeds("sed s/tiny/other/g one.json | kmint plan one.json - >m.json");
    succeeds("kmint pack m.json --target h100 -o all.pack && kmint pack one.json --target h100 -o one.pack");
    succeeds("head -c 30000 all.pack >cut.pack && : >empty.pack && KMINT_PACKS=all.pack " CHECK);

    const km_run *run = km_exited(km_shell("KMINT_PACKS=one.pack " CHECK " --json"), 1);
    cr_assert_eq(km_report_count(run, "/misses"), 1);
    cr_assert_str_eq(km_report_text(run, "/missing/0/reason"), "not packed");
    km_assert_contains(km_report_text(run, "/missing/0/message"), "--with-cache");
    succeeds("KMINT_PACKS=one.pack " CHECK " --with-cache");

    for (const char *const *bad = (const char *[]){"typo.pack", "cut.pack", "empty.pack", "m.json", NULL};
         *bad; bad++) {
        km_exited(km_shell("KMINT_PACKS=%s " CHECK, *bad), 1);
        run = km_exited(km_shell("KMINT_PACKS=all.pack:%s " CHECK " --with-cache --junit r.xml --json", *bad),
                        1);
        km_assert_contains(km_report_text(run, "/unreadable_packs/0"), *bad);
        km_assert_contains(succeeds("cat r.xml")->out, "failures=\"1\"");
        km_assert_contains(km_exited(km_shell("KMINT_PACKS=%s " DOCTOR, *bad), 1)->out, "1 problem");
    }
}

static void keep_line(void *lines, kmint_log_level level, const char *line) {
    (void)level;
    km_buffer_printf(lines, "%s\n", line);
}

static kmint_status take_softmax(kmint_context *context, int64_t columns) {
    const kmint_row_args args = {.size = sizeof args,
                                 .input = kmint_matrix((void *)(1 << 30), KMINT_F32, 1, columns),
                                 .out = kmint_matrix((void *)(1 << 20), KMINT_F32, 1, columns)};
    return kmint_softmax(context, &args, NULL);
}

/* The log says `fault` once, each miss's error says it, and so does doctor. With NULL, none blames a pack. */
static void assert_reported(const char *packs, const char *fault) {
    km_buffer log = {0};
    kmint_context *context = NULL;
    KM_ASSERT_OK(
        kmint_create(&(kmint_options){sizeof(kmint_options), .cache = "empty", .packs = packs,
                                      .compile = KMINT_COMPILE_NEVER, .log = keep_line, .log_user = &log},
                     &context));
    for (int64_t columns = 1000; columns < 1002; columns++)
        KM_ASSERT_FAILS(take_softmax(context, columns), KMINT_ERROR_NOT_CACHED,
                        fault ? fault : "is not cached, and");
    kmint_destroy(context);
    const km_run *doctor = km_exited(km_shell("KMINT_PACKS=%s " DOCTOR, packs), fault != NULL);
    if (fault) {
        km_assert_contains(km_buffer_text(&log), fault);
        cr_assert_eq(strcspn(log.data, "\n") + 1, log.size, "%s", log.data);
        km_assert_contains(doctor->out, fault);
    } else {
        cr_assert_str_empty(km_buffer_text(&log));
    }
    km_buffer_free(&log);
}

Test(cli_packs, one_of_another_release_or_gpu_or_with_damage_is_reported) {
    km_fake_cuda_install();
    km_write_file("m.json", "{\"problems\": [{\"op\": \"softmax\", \"columns\": 64, \"dtype\": \"f32\"}]}");
    succeeds("for card in a100 h100; do kmint pack m.json --target $card -o $card.pack || exit; done");
    assert_reported("h100.pack", NULL);
    assert_reported("a100.pack:h100.pack", NULL);
    assert_reported("a100.pack", "a100.pack is for sm_80, but this GPU is sm_90a");
    assert_reported(OLD_PACK, "is from another release of kmint, and this one cannot use 1 of its 2 kernels");
    succeeds("LC_ALL=C sed 's/\\x7fELF/\\x7fELG/' h100.pack >flipped.pack");
    assert_reported("flipped.pack", "flipped.pack fail their checksums");
}

static void list_kernels(const char *manifest, km_workload *workload, km_kernel_list *list) {
    const km_arch *arch;
    KM_ASSERT_OK(km_arch_find("h100", &arch));
    KM_ASSERT_OK(km_manifest_read(manifest, workload));
    KM_ASSERT_OK(km_kernel_list_add(list, workload, arch));
    cr_assert_gt(list->count, 0);
}

/* Were any op's problem not to read back to its key, a fresh pack would be blamed on another release. */
Test(cli_packs, every_ops_kernels_are_recognised_as_this_releases) {
    succeeds("cd " KM_SOURCE_DIR
             "/tests && kmint plan cli/release-0.1.0/*.json compile/entries/*.json >%s/work/m.json",
             km_test_folder());
    km_workload workload = {0};
    km_kernel_list list = {0};
    list_kernels("m.json", &workload, &list);
    for (const km_listed_kernel *kernel = list.kernels; kernel < list.kernels + list.count; kernel++) {
        const km_record record = {kernel->key, .target = "sm_90a", .problem = kernel->problem_text};
        cr_assert(km_record_is_current(&record), "%s: %s", record.problem, kmint_last_error());
    }
    km_kernel_list_free(&list);
    km_workload_free(&workload);
}

Test(cli_packs, a_tilde_in_the_list_means_home) {
    km_write_tiny_manifest("m.json", 1);
    succeeds("mkdir home && kmint pack m.json --target h100 -o home/a.pack");
    const km_run *run = succeeds("HOME=$PWD/home KMINT_PACKS='~/a.pack:~/a.pack' " CHECK " --json");
    cr_assert_eq(km_report_count(run, "/pack_hits"), 1);
}

/* Stores `bytes` of made-up code in the cache for each of a manifest's kernels. */
static void fill_cache(const char *manifest, size_t bytes, int compiler_version) {
    km_workload workload = {0};
    km_kernel_list list = {0};
    km_settings settings;
    list_kernels(manifest, &workload, &list);
    KM_ASSERT_OK(km_settings_read(NULL, &settings));
    km_store *cache = km_settings_open_cache(&settings);
    void *code = calloc(bytes, 1);
    for (size_t i = 0; i < list.count; i++) {
        const km_record record = {list.kernels[i].key,
                                  compiler_version,
                                  0,
                                  "made up",
                                  "sm_90a",
                                  "",
                                  list.kernels[i].problem_text,
                                  "",
                                  "",
                                  "",
                                  code,
                                  bytes};
        cr_assert_eq(km_store_put(cache, &record, false), KM_DONE);
    }
    free(code);
    km_store_close(cache);
    km_kernel_list_free(&list);
    km_workload_free(&workload);
}

#define OLD_DRIVER "KM_FAKE_CUDA_VERSION=12040 LD_LIBRARY_PATH=" KM_FAKE_CUDA_DIR " "

Test(cli_packs, one_that_is_too_new_for_the_driver_fails_check_and_doctor) {
    km_write_tiny_manifest("m.json", 2);
    setenv("KMINT_COMPILE", "never", 1);
    fill_cache("m.json", 8, 12080);
    km_assert_contains(succeeds("KMINT_NVRTC=/absent kmint pack m.json --target h100 -o 12.pack")->out,
                       "needs driver 525 (CUDA 12)");
    fill_cache("m.json", 8, 13000);
    const km_run *run = succeeds("KMINT_NVRTC=/absent kmint pack m.json --target h100 -o 13.pack --json");
    cr_assert_eq(km_report_count(run, "/oldest_driver/cuda"), 13);
    km_assert_contains(succeeds("KMINT_PACKS=13.pack " CHECK)->out, "needs driver 580 (CUDA 13)");

    run = km_exited(km_shell(OLD_DRIVER "KMINT_PACKS=13.pack " CHECK " --json"), 1);
    cr_assert_str_eq(km_report_text(run, "/missing/1/reason"), "driver too old");
    km_assert_contains(km_exited(km_shell(OLD_DRIVER "KMINT_PACKS=13.pack kmint doctor"), 1)->out,
                       "13.pack need driver 580 (CUDA 13) or newer, and this driver is for version 12.4");

    /* A fleet with both drivers lists both packs. */
    setenv("KMINT_PACKS", "13.pack:12.pack", 1);
    cr_assert_eq(km_report_count(succeeds(CHECK " --json"), "/oldest_driver/cuda"), 12);
    succeeds(OLD_DRIVER CHECK " && " OLD_DRIVER "kmint doctor");
}

Test(cli_packs, a_list_that_names_none_is_refused) {
    km_write_tiny_manifest("m.json", 1);
    succeeds("kmint pack m.json --target h100 -o a.pack && KMINT_PACKS=:a.pack: " CHECK);
    km_assert_contains(km_exited(km_shell("KMINT_PACKS=: " CHECK), 2)->err, "names no pack");
    km_assert_contains(km_exited(km_shell("KMINT_PACKS=:: kmint verify"), 2)->err, "names no pack");
    km_assert_contains(km_exited(km_shell("KMINT_PACKS=: " DOCTOR), 1)->out, "names no pack");
}

Test(cli_packs, doctor_needs_a_usable_kernel_where_none_can_be_compiled) {
    km_write_tiny_manifest("m.json", 1);
    setenv("KMINT_COMPILE", "never", 1);
    fill_cache("m.json", 8, 12000);
    km_assert_contains(km_exited(km_shell(DOCTOR), 1)->out, "no stored kernel can be used here");
    succeeds("KMINT_COMPILE=on-miss kmint warm m.json --target a100");
    km_exited(km_shell(DOCTOR), 1);
    succeeds("KMINT_COMPILE=on-miss kmint warm m.json --target h100 && " DOCTOR);
}

Test(cli_packs, thousands_of_misses_each_get_their_reason) {
#define ARGMAXES(first, last)                                                                                \
    "seq -f '{\"op\": \"argmax\", \"columns\": %%g},' " #first " " #last                                     \
    " | (echo '{\"problems\": ['; cat; echo ']}')"
    succeeds(ARGMAXES(1000, 2199) " >stored.json; " ARGMAXES(1000, 3399) " >m.json");
    fill_cache("stored.json", 8, 0);
    const km_run *run = km_exited(km_shell("kmint check m.json --target h200,a100 --json"), 1);
    cr_assert_eq(km_report_count(run, "/misses"), 4800);
    cr_assert_str_eq(km_report_text(run, "/missing/1199/reason"), "compiler changed");
    cr_assert_eq(km_report_count(run, "/missing/1200/nearest/columns"), 2199);
    cr_assert_str_eq(km_report_text(run, "/missing/3599/reason"), "target changed");
    cr_assert_str_eq(km_report_text(run, "/missing/4799/message"), "never warmed"); /* with no search */
}

static long peak_kib_of_baking(const char *manifest) {
    km_write_file("peak.py", "import resource, subprocess, sys\n"
                             "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)\n"
                             "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)\n");
    return strtol(succeeds("ASAN_OPTIONS=quarantine_size_mb=0 KMINT_NVRTC=/absent python3 peak.py "
                           "kmint pack %s --target h100 -o a.pack",
                           manifest)
                      ->out,
                  NULL, 10);
}

Test(cli_packs, baking_holds_one_kernel_at_a_time_in_memory) {
    enum { KERNELS = 128, KIB_EACH = 256 };
    km_write_tiny_manifest("one.json", 1);
    km_write_tiny_manifest("m.json", KERNELS);
    fill_cache("m.json", KIB_EACH << 10, 0);
    const long for_one = peak_kib_of_baking("one.json"), for_all = peak_kib_of_baking("m.json");
    cr_assert_lt(for_all - for_one, KERNELS * KIB_EACH / 2, "%ld KiB, and %ld for one", for_all, for_one);
    cr_assert_eq(km_report_count(succeeds("kmint verify a.pack --json"), "/kernels"), KERNELS);
}

static kmint_status terminate(size_t index, km_record *record, void *user) {
    (void)user;
    *record = (km_record){{{(uint8_t)index}}, 0, 0, "", "", "", "", "", "", "", "code", 4};
    raise(SIGTERM);
    return KMINT_OK;
}

Test(cli_packs, a_signal_leaves_no_draft_behind) {
    const pid_t child = fork();
    if (child == 0) {
        signal(SIGTERM, SIG_DFL);
        _exit((int)km_pack_write("a.pack", 2, terminate, NULL));
    }
    int ending = 0;
    cr_assert(waitpid(child, &ending, 0) == child && WIFSIGNALED(ending));
    cr_assert_str_eq(succeeds("kmint verify a.pack >&2 && ls")->out, "a.pack\n");
}

Test(cli_packs, a_pack_may_be_larger_than_the_caches_cap) {
    km_write_tiny_manifest("m.json", 3);
    succeeds("KMINT_CACHE_SIZE=1K kmint pack m.json --target h100 -o a.pack && KMINT_PACKS=a.pack " CHECK);
}

Test(cli_packs, code_that_the_driver_refuses_is_a_miss) {
    km_fake_cuda_install();
    const kmint_kernel_source source = {sizeof source, "k", .text = "extern \"C\" __global__ void k() {}"};
    const km_arch *arch;
    const km_compiler_info *compiler;
    km_unit unit;
    KM_ASSERT_OK(km_arch_find("h100", &arch));
    KM_ASSERT_OK(km_compiler_for(KM_NVIDIA)->open(&compiler));
    KM_ASSERT_OK(km_unit_from_source(&source, arch, &unit));
    km_record record = {km_unit_key(&unit),
                        0,
                        0,
                        compiler->build,
                        "sm_90a",
                        "k",
                        "{\"op\": \"kernel\"}",
                        "",
                        "",
                        "",
                        "junk",
                        5};
    km_unit_free(&unit);
    km_write_pack_of("junk.pack", &record, 1);
    record.code = "more";
    km_store *cache = km_store_open_cache(&(km_store_options){.folder = "cache", .cap_bytes = 1 << 20});
    cr_assert_eq(km_store_put(cache, &record, false), KM_DONE);
    km_store_close(cache);

    /* Forbidden to compile; then compiling; then served by the cache's new code, behind the same pack. */
    for (int run = 0; run < 3; run++) {
        km_buffer log = {0};
        kmint_context *context = NULL;
        const kmint_kernel *kernel = NULL;
        const kmint_options options = {sizeof options, .packs = "junk.pack", .log = keep_line,
                                       .log_user = &log,
                                       .compile = run == 1 ? KMINT_COMPILE_ON_MISS : KMINT_COMPILE_NEVER};
        KM_ASSERT_OK(kmint_create(&options, &context));
        KM_ASSERT_FAILS(kmint_kernel_load(context, &source, &kernel),
                        run == 0 ? KMINT_ERROR_DRIVER : KMINT_OK, run == 0 ? "FAKE_ERROR_200" : "");
        km_assert_contains(km_buffer_text(&log), "in a pack counts as a miss");
        const kmint_stats stats = km_test_stats(context);
        cr_assert(stats.pack_hits == 0 && stats.cache_hits == (run == 2) && stats.compiled == (run == 1));
        cr_assert_eq(stats.misses_compiler, run < 2);
        kmint_destroy(context);
        km_buffer_free(&log);
    }
}
