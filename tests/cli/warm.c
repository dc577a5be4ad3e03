/* kmint warm, plan and doctor, and the options that commands share. */
#include "base/util.h"
#include "support/fake_cuda/state.h"
#include "support/hiprtc.h"
#include "support/program.h"
#include "support/test.h"

#include <string.h>
#include <unistd.h>

TestSuite(cli_warm, .init = km_enter_scratch, .fini = km_leave_scratch);

#define FAKE_GPU "LD_LIBRARY_PATH=" KM_FAKE_CUDA_DIR " "

static void assert_counts(const km_run *run, int kernels, int compiled, int hits) {
    cr_assert_eq(km_report_count(run, "/kernels"), kernels, "%s", run->out);
    cr_assert_eq(km_report_count(run, "/compiled"), compiled, "%s", run->out);
    cr_assert_eq(km_report_count(run, "/hits"), hits, "%s", run->out);
}

Test(cli_warm, compiles_each_kernel_once_and_only_what_is_missing) {
    km_write_tiny_manifest("three.json", 3);
    km_write_tiny_manifest("four.json", 4);
    const km_run *cold = km_exited(km_shell("kmint warm three.json three.json --target h100 -j 2 --json"), 0);
    assert_counts(cold, 3, 3, 0);
    km_assert_contains(cold->err, "[3/3] ");
    cr_assert_null(strchr(cold->err, '\r'));
    assert_counts(km_exited(km_shell("kmint warm - --target H200,sm_90a --json < four.json"), 0), 4, 1, 3);
    assert_counts(km_exited(km_shell(FAKE_GPU "KMINT_COMPILE=never kmint warm four.json --json"), 0), 4, 0,
                  4);
    assert_counts(km_exited(km_shell("kmint warm three.json --target h100 --target a100 --json"), 0), 6, 3,
                  3);
}

Test(cli_warm, warms_for_amd_in_several_processes) {
    km_need_hiprtc();
    km_write_tiny_manifest("m.json", 2);
    assert_counts(km_exited(km_shell("kmint warm m.json --target mi300x -j 2 --json"), 0), 2, 2, 0);
    km_assert_contains(km_exited(km_shell("kmint check m.json --target gfx942"), 0)->out, "compiler  hiprtc");
}

Test(cli_warm, plans_a_model_for_each_targets_fp8_and_says_what_it_left_out) {
    km_write_file("config.json", "{\"n_embd\": 64, \"n_head\": 2, \"vocab_size\": 99, \"vision_config\": {}, "
                                 "\"quantization_config\": {\"quant_method\": \"fbgemm_fp8\"}}");
    const km_run *run =
        km_exited(km_shell("kmint plan --model . --target mi300x,h100 --dtype half --max-m 8"), 0);
    km_assert_contains(
        run->out, "\"n\": 192, \"k\": 64, \"dtype\": \"e4m3fnuz\", \"out_dtype\": \"f16\", \"max_m\": 8");
    km_assert_contains(run->out, "\"n\": 192, \"k\": 64, \"dtype\": \"e4m3\",");
    cr_assert_not_null(run->json);
    km_assert_contains(run->err, "config.json: left out: the vision tower");
    run = km_exited(km_shell("kmint check --model config.json --dtype half --target h100,a100 --json"), 1);
    km_assert_contains(km_report_text(run, "/notes/0"), "left out: the vision tower");
}

Test(cli_warm, takes_lists_of_targets_and_the_dtype_as_people_type_them) {
    km_write_tiny_manifest("m.json", 1);
    for (const char *const *list =
             (const char *[]){"h100, a100", " h100 ,a100,", "h100;a100", "h100 a100", NULL};
         *list; list++) {
        const km_run *run = km_exited(km_shell("kmint check m.json --target '%s' --json", *list), 1);
        cr_assert_eq(km_report_count(run, "/kernels"), 2, "%s", *list);
        cr_assert_str_eq(km_report_text(run, "/targets/1"), "sm_80");
    }
    km_write_file("config.json",
                  "{\"n_embd\": 64, \"n_head\": 2, \"vocab_size\": 99, \"torch_dtype\": \"float16\"}");
    cr_assert_str_eq(succeeds("kmint plan --model . --dtype bf16 --dtype auto")->out,
                     succeeds("kmint plan --model . --dtype f16")->out);
}

Test(cli_warm, draws_a_bar_on_a_terminal) {
    km_write_tiny_manifest("m.json", 2);
    const km_run *run = km_exited(km_shell("script -qec 'kmint warm m.json --target h100' /dev/null"), 0);
    km_assert_contains(run->out, "\r[###############               ] 1/2 kernels");
    km_assert_contains(run->out, "2 kernels for sm_90a: 2 compiled, 0 already cached");
}

Test(cli_warm, keeps_what_it_finished_when_interrupted) {
    km_write_tiny_manifest("m.json", 2000);
    const km_run *run = km_shell("mkfifo progress\n"
                                 "kmint warm m.json --target h100 -j 2 --json 2> progress &\n"
                                 "{ read -r first; kill $!; cat >&2; } < progress; wait $!");
    km_assert_contains(km_exited(run, 1)->err, "interrupted");
    const int64_t compiled = km_report_count(run, "/compiled");
    cr_assert(compiled >= 1 && compiled < 2000);
    cr_assert_eq(km_report_count(km_exited(km_shell("kmint check m.json --target h100 --json"), 1), "/hits"),
                 compiled);
}

Test(cli_warm, fails_when_the_cache_is_cleared_under_it) {
    km_write_tiny_manifest("m.json", 3);
    for (const char *const *clear = (const char *[]){"kmint prune --all", "mv cache gone", NULL}; *clear;
         clear++) {
        /* A full pipe holds the parent back, so that it cannot confirm anything before the cache is cleared.
         */
        const km_run *run = km_shell("rm -rf cache progress; mkfifo progress; exec 3<>progress\n"
                                     "dd if=/dev/zero of=progress oflag=nonblock 2>/dev/null\n"
                                     "kmint warm m.json --target h100 -j 1 2>progress 3<&- &\n"
                                     "until kmint ls | grep -q '^3 kernels'; do sleep 0.05; done\n"
                                     "%s; exec 4<progress 3<&-; tr -d '\\0' <&4 >&2; wait $!",
                                     *clear);
        km_assert_contains(km_exited(run, 1)->err, "left the cache while the others were warmed");
    }
}

Test(cli_warm, goes_on_after_a_failed_compile_and_points_at_the_users_line) {
    km_write_tiny_manifest("good.json", 2);
    km_write_file("broken.cu", "extern \"C\" __global__ void broken() {\n    undeclared = 1;\n}\n");
    km_write_file("bad.json",
                  "{\"problems\": [{\"op\": \"kernel\", \"name\": \"broken\", \"file\": \"broken.cu\"}]}");
    const km_run *run = km_exited(km_shell("kmint warm bad.json good.json --target h100 -j 1 --json"), 1);
    assert_counts(run, 3, 2, 0);
    cr_assert_eq(km_report_count(run, "/failed"), 1);
    km_assert_contains(run->err, "kmint: bad.json: entry 1: ");
    km_assert_contains(run->err, "broken.cu(2)");
}

Test(cli_warm, fails_once_when_nothing_can_be_compiled_or_stored) {
    km_write_tiny_manifest("m.json", 4);
    km_assert_contains(km_exited(km_shell("KMINT_COMPILE=never kmint warm m.json --target h100"), 1)->err,
                       "unset that");
    const km_run *run = km_exited(km_shell("KMINT_NVRTC=/absent.so kmint warm m.json --target h100 -j 2"), 1);
    km_assert_contains(run->err, "/absent.so");
    cr_assert_null(strstr(strstr(run->err, "sm_90a {") + 1, "sm_90a {"), "%s", run->err);
    km_assert_contains(km_exited(km_shell("kmint warm m.json --target h100 --cache m.json/cache"), 1)->err,
                       "only 0 of 4");
}

Test(cli_warm, fails_when_the_cap_cannot_hold_old_and_new_kernels_together) {
    km_write_tiny_manifest("old.json", 12);
    km_write_tiny_manifest("all.json", 24);
    km_exited(km_shell("kmint warm old.json --target h100"), 0);
    const km_run *run = km_shell("KMINT_CACHE_SIZE=$(($(stat -c %%s cache/kernels.db) + 16384)) kmint warm "
                                 "all.json --target h100 -j 4");
    km_assert_contains(km_exited(run, 1)->err, "KMINT_CACHE_SIZE");
}

Test(cli_warm, refuses_bad_usage_and_input_before_any_work) {
    km_write_tiny_manifest("m.json", 1);
    km_write_file("bad.json", "{\"problems\": [{\"op\": \"gemm\", \"n\": -1, \"k\": 8}]}");
    km_write_file("fnuz.json",
                  "{\"problems\": [{\"op\": \"gemm\", \"n\": 8, \"k\": 8, \"dtype\": \"e4m3fnuz\"}]}");
    km_write_file("empty.json", "{\"problems\": []}");
    km_exited(km_shell("iconv -t UTF-16 m.json > wide.json"), 0);
    static const char *const faults[][2] = {
        {"", "usage: kmint"},
        {"wram", "no command \"wram\""},
        {"warm --target h100", "there is no input"},
        {"warm m.json --target h101", "unknown target \"h101\""},
        {"warm m.json --target 'h100, h101'", "unknown target \"h101\""},
        {"warm m.json --target ', '", "it must name a target"},
        {"warm --model meta-llama/Llama-3.1-8B --target h100",
         "hf download meta-llama/Llama-3.1-8B --include '*config.json'"},
        {"plan --model gpt2", "needs the path of its config.json"},
        {"check Qwen/Qwen3-8B --target h100", "pass --model DIR"},
        {"warm m.json --target", "--target needs a value"},
        {"warm m.json --traget h100", "no option --traget"},
        {"warm m.json -xj 2", "no option -x"},
        {"warm m.json --target h100 -j 0", "--jobs is \"0\""},
        {"warm m.json --target h100 --tp 2", "needs --model"},
        {"warm m.json --target h100 --cache ''", "--cache is empty"},
        {"warm m.json --target h100 --cache a --cache b", "one cache"},
        {"warm m.json bad.json --target h100", "bad.json: entry 1, "},
        {"warm m.json fnuz.json --target h100", "fnuz.json: entry {"},
        {"warm m.json wide.json --target h100", "wide.json: holds NUL bytes, as UTF-16"},
        {"warm m.json absent.json --target h100", "absent.json: No such file"},
        {"warm m.json --model . --target h100", "./config.json: No such file"},
        {"check empty.json --target h100", "empty.json: \"problems\" is empty"},
        {"plan --model m.json --dtype e4m3", "it must be bf16, f16 or f32"},
        {"plan --seen", "there is no cache"},
        {"doctor m.json", "takes nothing else"},
    };
    for (size_t i = 0; i < KM_COUNT(faults); i++) {
        const km_run *run = km_exited(km_shell("kmint %s", faults[i][0]), 2);
        km_assert_contains(run->err, faults[i][1]);
        cr_assert_str_empty(run->out);
    }
    km_assert_contains(
        km_exited(km_shell("CUDA_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES=-1 kmint warm m.json"), 2)->err,
        "--target h100");
    cr_assert_neq(access("cache", F_OK), 0);
    km_assert_contains(km_exited(km_shell("kmint check --help"), 0)->out, "--junit FILE");
    km_assert_contains(km_exited(km_shell("kmint plan m.json > /dev/full"), 1)->err, "cannot write");
}

Test(cli_warm, a_users_kernel_has_one_key_in_files_in_a_plan_and_in_c) {
    km_exited(km_shell("mkdir kernels"), 0);
    km_write_file("kernels/fill.cu", "\xEF\xBB\xBF#include \"value.h\"\r\n"
                                     "extern \"C\" __global__ void fill(int *out) { *out = value; }\r\n");
    km_write_file("kernels/v.h", "constexpr int value = N * SIGN;\n");
    km_write_file("kernels/m.json",
                  "{\"problems\": [{\"op\": \"kernel\", \"name\": \"fill\", \"file\": \"fill.cu\","
                  " \"constants\": {\"N\": 3.0, \"SIGN\": -1}, \"header_files\": {\"value.h\": \"v.h\"}}]}");
    km_exited(km_shell("kmint warm kernels/m.json --target h100 && kmint plan kernels/m.json > plan.json && "
                       "rm -r kernels"),
              0);
    km_exited(km_shell("kmint check plan.json --target h100"), 0);

    km_fake_cuda_install();
    kmint_context *context = NULL;
    KM_ASSERT_OK(
        kmint_create(&(kmint_options){sizeof(kmint_options), .compile = KMINT_COMPILE_NEVER}, &context));
    KM_ASSERT_OK(kmint_preload(context, "plan.json"));
    cr_assert_eq(km_test_stats(context).loaded, 1);
    const kmint_kernel_source source = {
        sizeof source,
        "fill",
        "#include \"value.h\"\nextern \"C\" __global__ void fill(int *out) { *out = value; }\n",
        (kmint_constant[]){{"SIGN", -1}, {"N", 3}},
        2,
        &(kmint_header){"value.h", "constexpr int value = N * SIGN;\n"},
        1};
    const kmint_kernel *kernel = NULL;
    KM_ASSERT_OK(kmint_kernel_load(context, &source, &kernel));
    cr_assert_eq(km_test_stats(context).loaded, 1);
    kmint_destroy(context);
}

static void pick_from(kmint_context *context, int64_t rows, int64_t columns) {
    const kmint_select_args args = {.size = sizeof args,
                                    .input = kmint_matrix((void *)(1 << 30), KMINT_F32, rows, columns),
                                    .indices = kmint_vector((void *)(1 << 20), KMINT_I64, rows)};
    KM_ASSERT_OK(kmint_argmax(context, &args, NULL));
}

Test(cli_warm, calls_are_recorded_and_preloading_is_not) {
    const km_fake_cuda *driver = km_fake_cuda_install();
    kmint_context *first = NULL, *second = NULL;
    KM_ASSERT_OK(kmint_create(&(kmint_options){sizeof(kmint_options), .cache = "first"}, &first));
    KM_ASSERT_FAILS(kmint_preload(first, NULL), KMINT_ERROR_INVALID, "manifest_path");
    KM_ASSERT_FAILS(kmint_preload_json(first, "{\"problems\": [{\"op\": \"argmax\", \"columns\": 9}, 3]}"),
                    KMINT_ERROR_INVALID, "entry 2");
    cr_assert_eq(driver->loads, 0);
    KM_ASSERT_OK(kmint_preload_json(first, "{\"problems\": [{\"op\": \"argmax\", \"columns\": 1000}, "
                                           "{\"op\": \"argmax\", \"columns\": 2000}]}"));
    km_assert_contains(km_exited(km_shell("kmint plan --seen first"), 1)->err, "no call has been recorded");
    const int preloaded = driver->loads;
    for (int64_t rows = 1; rows < 5000; rows *= 3)
        pick_from(first, rows, 1000);
    cr_assert_eq(driver->loads, preloaded);
    kmint_destroy(first);

    KM_ASSERT_OK(kmint_create(NULL, &second));
    pick_from(second, 1, 3000);
    kmint_destroy(second);
#define ARGMAX(columns) "  {\"op\": \"argmax\", \"columns\": " #columns ", \"dtype\": \"f32\"}"
    cr_assert_str_eq(km_exited(km_shell("kmint plan --seen"), 0)->out,
                     "{\"problems\": [\n" ARGMAX(3000) "\n]}\n");
    cr_assert_str_eq(km_exited(km_shell("kmint plan --seen --cache first cache first"), 0)->out,
                     "{\"problems\": [\n" ARGMAX(1000) ",\n" ARGMAX(3000) "\n]}\n");
}

Test(cli_warm, doctor_tells_faults_from_a_missing_gpu) {
    const km_run *run = km_exited(km_shell(FAKE_GPU "kmint doctor --json"), 0);
    cr_assert_eq(km_report_count(run, "/numerics_version"), kmint_numerics_version());
    cr_assert_str_eq(km_report_text(run, "/gpu/target"), "sm_90a");
    km_assert_contains(km_report_text(run, "/compilers/NVRTC/path"), "libnvrtc");
    km_assert_contains(
        km_exited(km_shell("CUDA_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES=-1 kmint doctor"), 0)->out,
        "give --target");
    cr_assert_neq(access("cache", F_OK), 0);

    km_assert_contains(km_exited(km_shell("KMINT_PACKS=absent.pack kmint doctor"), 1)->out, "absent.pack");
    km_assert_contains(km_exited(km_shell("touch file; kmint doctor --cache file/cache"), 1)->out,
                       "file/cache");
    km_assert_contains(
        km_exited(km_shell("KMINT_NVRTC=/absent.so KMINT_HIPRTC=/absent.so kmint doctor"), 1)->out,
        "no compiler is installed");
}

Test(cli_warm, doctor_reports_a_named_compiler_that_is_missing_or_does_not_work) {
    km_write_tiny_manifest("m.json", 1);
    succeeds("kmint warm m.json --target h100");
    km_assert_contains(
        km_report_text(km_exited(km_shell("KMINT_NVRTC=/typo kmint doctor --json"), 1), "/problems/0"),
        "/typo");
    const char *real = km_report_text(succeeds("kmint doctor --json"), "/compilers/NVRTC/path");
    succeeds("cp /bin/true libnvrtc.so.13 && touch libnvrtc-builtins.so.13.0");
    succeeds(FAKE_GPU "KMINT_NVRTC='%s' kmint doctor", real);
    km_assert_contains(km_exited(km_shell(FAKE_GPU "KMINT_NVRTC=$PWD/libnvrtc.so.13 kmint doctor"), 1)->out,
                       "1 problem");
}
