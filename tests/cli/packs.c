/* Packs that serve less than their user thinks, and the memory that baking one takes. */
#include "jit/settings.h"
#include "manifest/kernels.h"
#include "manifest/manifest.h"
#include "manifest/stored.h"
#include "support/fake_cuda/state.h"
#include "support/pack.h"
#include "support/program.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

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

static kmint_status take_mean(kmint_context *context, int64_t columns) {
    const kmint_row_args args = {.size = sizeof args,
                                 .input = kmint_matrix((void *)(1 << 30), KMINT_F32, 1, columns),
                                 .out = kmint_vector((void *)(1 << 20), KMINT_F32, 1)};
    return kmint_row_mean(context, &args, NULL);
}

/* The log says `fault` once, each miss's error says it, and so does doctor. With NULL, none blames a pack. */
static void assert_reported(const char *packs, const char *fault) {
    km_buffer log = {0};
    kmint_context *context = NULL;
    KM_ASSERT_OK(
        kmint_create(&(kmint_options){sizeof(kmint_options), .cache = "empty", .packs = packs,
                                      .compile = KMINT_COMPILE_NEVER, .log = keep_line, .log_user = &log},
                     &context));
    for (int64_t columns = 100; columns < 102; columns++)
        KM_ASSERT_FAILS(take_mean(context, columns), KMINT_ERROR_NOT_CACHED,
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
    km_write_file("m.json", "{\"problems\": [{\"op\": \"row_mean\", \"columns\": 64, \"dtype\": \"f32\"}]}");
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
static void fill_cache(const char *manifest, size_t bytes) {
    km_workload workload = {0};
    km_kernel_list list = {0};
    km_settings settings;
    list_kernels(manifest, &workload, &list);
    KM_ASSERT_OK(km_settings_read(NULL, &settings));
    km_store *cache = km_settings_open_cache(&settings);
    void *code = calloc(bytes, 1);
    for (size_t i = 0; i < list.count; i++) {
        const km_record record = {
            list.kernels[i].key, 0, 0, "made up", "sm_90a", "", "", "", "", "", code, bytes};
        cr_assert_eq(km_store_put(cache, &record, false), KM_DONE);
    }
    free(code);
    km_store_close(cache);
    km_kernel_list_free(&list);
    km_workload_free(&workload);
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
    fill_cache("m.json", KIB_EACH << 10);
    const long for_one = peak_kib_of_baking("one.json"), for_all = peak_kib_of_baking("m.json");
    cr_assert_lt(for_all - for_one, KERNELS * KIB_EACH / 2, "%ld KiB, and %ld for one", for_all, for_one);
    cr_assert_eq(km_report_count(succeeds("kmint verify a.pack --json"), "/kernels"), KERNELS);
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
