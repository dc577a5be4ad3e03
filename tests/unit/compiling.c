/* When kernels are compiled, and what the user hears of it. tests/promises/background.c has the threads'
 * trials. */
#include "base/util.h"
#include "jit/settings.h"
#include "jit/user/source.h"
#include "manifest/manifest.h"
#include "runtime/context.h"
#include "support/calls.h"
#include "support/fake_cuda/state.h"
#include "support/fallback.h"
#include "support/test.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static kmint_context *context;
static km_buffer warnings;

static void finish(void) {
    kmint_destroy(context);
    km_buffer_free(&warnings);
}

static void start(void) {
    km_fake_cuda_install();
}

TestSuite(compiling, .init = start, .fini = finish);

static bool compiles_ahead(const char *setting) {
    km_settings settings;
    setenv("KMINT_COMPILE", setting, 1);
    KM_ASSERT_OK(km_settings_read(NULL, &settings));
    return settings.compiles_ahead;
}

Test(compiling, ahead_is_the_default_and_one_setting_turns_it_off) {
    cr_assert(compiles_ahead("") && compiles_ahead("ahead"));
    cr_assert_not(compiles_ahead("on-miss") || compiles_ahead("never"));
}

static const char two_kernels[] =
    "{\"problems\": [{\"op\": \"argmax\", \"columns\": 100}, {\"op\": \"kernel\", "
    "\"name\": \"run\", \"source\": \"extern \\\"C\\\" __global__ void run() {}\"}]}";

Test(compiling, a_preload_compiles_nothing_where_that_is_forbidden) {
    context = km_server_context(KMINT_COMPILE_NEVER, &warnings);
    KM_ASSERT_FAILS(kmint_preload_json(context, two_kernels), KMINT_ERROR_NOT_CACHED, "KMINT_COMPILE=never");
    cr_assert_eq(km_test_stats(context).compiled, 0);
}

Test(compiling, a_preload_compiles_each_kernel_once_though_the_cache_keeps_none) {
    const kmint_options options = {
        .size = sizeof options, .cache = "/dev/null/cache", .log_level = KMINT_LOG_OFF};
    KM_ASSERT_OK(kmint_create(&options, &context));
    KM_ASSERT_OK(kmint_preload_json(context, two_kernels));
    const kmint_stats stats = km_test_stats(context);
    cr_assert(stats.compiled == 2 && stats.loaded == 2 && stats.store_failures == 2);
}

Test(compiling, a_preload_reports_a_kernel_that_does_not_compile) {
    context = km_test_context();
    KM_ASSERT_FAILS(
        kmint_preload_json(
            context, "{\"problems\": [{\"op\": \"kernel\", \"name\": \"run\", \"source\": \"absent x;\"}]}"),
        KMINT_ERROR_COMPILE, "manifest: entry 1: run did not compile");
}

static const km_arch *h100(void) {
    const km_arch *arch;
    KM_ASSERT_OK(km_arch_find("h100", &arch));
    return arch;
}

static km_problem small_gemm(int64_t m) {
    const kmint_gemm_args args = km_small_gemm(m);
    km_call call;
    KM_ASSERT_OK(km_op_gemm.describe(&args, &call));
    return call.problem;
}

static int by_text(const void *first, const void *second) {
    return strcmp(((const km_listed_kernel *)first)->problem_text,
                  ((const km_listed_kernel *)second)->problem_text);
}

Test(compiling, launches_that_come_soon_pass_a_queued_entry_and_that_passes_a_guess) {
    const km_problem soon = small_gemm(24);
    km_workload guessed = {0}, needed = {0};
    KM_ASSERT_OK(km_workload_add(&guessed, km_op_gemm.entry_of(&soon)));
    KM_ASSERT_OK(km_manifest_parse("{\"problems\": [{\"op\": \"argmax\", \"columns\": 100}]}", &needed));
    context = km_server_context(KMINT_COMPILE_ON_MISS, &warnings);
    km_pool *pool = km_pool_create(context->jit, KM_POOL_AHEAD);
    const km_device device = {.arch = h100()};
    KM_ASSERT_OK(
        km_pool_add(pool, (km_pool_work){.guessed = &guessed, .order_of_guessed = by_text}, &device));
    KM_ASSERT_OK(km_pool_add(pool, (km_pool_work){.workload = &needed}, &device));
    KM_ASSERT_OK(km_pool_add(pool, (km_pool_work){.soon = &soon, .soon_count = 1}, &device));

    const kmint_gemm_args gemm = km_small_gemm(24);
    cr_assert(km_pool_compile_next(pool));
    KM_ASSERT_OK(kmint_gemm(context, &gemm, NULL));
    const kmint_select_args argmax = km_small_argmax(1, 100);
    cr_assert(km_pool_compile_next(pool));
    KM_ASSERT_OK(kmint_argmax(context, &argmax, NULL));
    cr_assert(km_test_stats(context).compiled == 2 && km_test_stats(context).cache_hits == 2);
    km_pool_destroy(pool);
    km_workload_free(&guessed);
    km_workload_free(&needed);
}

Test(compiling, two_seconds_of_waiting_are_reported_once_with_the_command_that_warms) {
    context = km_server_context(KMINT_COMPILE_ON_MISS, &warnings);
    const double start = km_now() - 1.99;
    const kmint_gemm_args args = km_small_gemm(4);
    for (int thread = 0; thread < 3; thread++) /* waits that overlap count once */
        km_jit_note_wait(km_context_jit(context), start + 0.01, h100(), NULL);
    cr_assert(warnings.size == 0 || km_now() - start > 2);
    KM_ASSERT_OK(kmint_gemm(context, &args, NULL));
    cr_assert(strstr(km_buffer_text(&warnings), "s for kernels to compile"));
    cr_assert(strstr(warnings.data, "/cache' > seen.json && kmint warm seen.json --target sm_90a\n"));
    const size_t size = warnings.size;
    km_jit_note_wait(km_context_jit(context), start, h100(), NULL);
    cr_assert_eq(warnings.size, size);
}

Test(compiling, a_slow_preload_names_its_manifest) {
    context = km_server_context(KMINT_COMPILE_ON_MISS, &warnings);
    km_jit_note_wait(km_context_jit(context), km_now() - 3, h100(), "it's.json");
    cr_assert(strstr(km_buffer_text(&warnings), "kmint warm 'it'\\''s.json' --target sm_90a"));
}

static void ignore(int signal, siginfo_t *info, void *unused) {
    (void)signal, (void)info, (void)unused;
}

static void handle(int signal) {
    sigaction(signal, &(struct sigaction){.sa_sigaction = ignore, .sa_flags = SA_SIGINFO}, NULL);
}

static bool is_still_handled(int signal) {
    struct sigaction action;
    sigaction(signal, NULL, &action);
    return action.sa_sigaction == ignore && (action.sa_flags & (SA_SIGINFO | SA_RESTART)) == SA_SIGINFO;
}

static void compile_a_kernel(void) {
    context = km_test_context();
    const kmint_select_args args = km_small_argmax(1, 100);
    KM_ASSERT_OK(kmint_argmax(context, &args, NULL));
}

Test(compiling, the_programs_signal_handlers_keep_their_flags) {
    handle(SIGINT);
    compile_a_kernel();
    cr_assert(is_still_handled(SIGINT));
}

enum { COPIES = 2, THREADS = 4 * COPIES };
static pthread_barrier_t starting_line;

/* Returns `copy` if it compiled. */
static void *compile_in_copy(void *copy) {
    const kmint_kernel_source source = km_small_kernel(&(kmint_constant){"VALUE", 1});
    km_unit unit;
    km_buffer code = {0}, log = {0};
    const bool made = km_unit_from_source(&source, h100(), &unit) == KMINT_OK;
    unit.compiler_copy = copy;
    pthread_barrier_wait(&starting_line);
    const bool compiled = made && km_nvrtc.compile(&unit, &code, &log) == KMINT_OK;
    km_unit_free(&unit);
    km_buffer_free(&code);
    km_buffer_free(&log);
    return compiled ? copy : NULL;
}

/* As when two contexts preload at once. The copies stay open, since NVRTC leaks when it is unloaded. */
Test(compiling, signal_handlers_survive_many_first_compiles_at_once) {
    handle(SIGTERM);
    compile_a_kernel();
    static km_compiler_copy *copies[COPIES];
    for (int i = 0; i < COPIES; i++)
        cr_assert((copies[i] = km_nvrtc.open_copy()));
    pthread_barrier_init(&starting_line, NULL, THREADS);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        cr_assert(pthread_create(&threads[i], NULL, compile_in_copy, copies[i % COPIES]) == 0);
    for (int i = 0; i < THREADS; i++) {
        void *compiled = NULL;
        cr_assert(pthread_join(threads[i], &compiled) == 0 && compiled);
    }
    cr_assert(is_still_handled(SIGTERM));
}

Test(compiling, nvrtc_gives_up_a_cancelled_compile) {
    const km_compiler_info *compiler;
    KM_ASSERT_OK(km_nvrtc.open(&compiler));
    if (compiler->version < 12080)
        cr_skip_test("needs NVRTC 12.8");
    const kmint_kernel_source source = km_small_kernel(&(kmint_constant){"VALUE", 1});
    const atomic_bool cancelled = true;
    km_unit unit;
    km_buffer code = {0};
    KM_ASSERT_OK(km_unit_from_source(&source, h100(), &unit));
    unit.cancel = &cancelled;
    KM_ASSERT_FAILS(km_nvrtc.compile(&unit, &code, &warnings), KMINT_ERROR_COMPILE, "NVRTC_ERROR_CANCELLED");
    km_unit_free(&unit);
}
