/* Compiling ahead and parallel preloads, on a machine that seems to have several cores, with kills, forks and
 * exits at random moments. Each program under test is a child process. Also build it with ThreadSanitizer.
 *
 *   promise_background EMPTY_FOLDER [ROUNDS [SEED]] */
#include "base/cores.h"
#include "base/util.h"
#include "jit/probe.h"
#include "jit/tiers.h"
#include "manifest/kernels.h"
#include "manifest/manifest.h"
#include "promises/require.h"
#include "runtime/runtime.h"
#include "support/calls.h"
#include "support/fake_cuda/state.h"

#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CORES = 4, MANY_CORES = 8, RANKS = 8, LONGEST_SECONDS = 240 };

/* Sanitizers have work of their own at exit. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { LONGEST_EXIT_SECONDS = 5 };
#else
enum { LONGEST_EXIT_SECONDS = 1 };
#endif

static size_t core_count = CORES;

/* These two replace the library's and the C library's. */
int km_usable_cores(void) {
    return (int)core_count;
}

int sched_getaffinity(pid_t pid, size_t cpusetsize, cpu_set_t *cpuset) {
    (void)pid;
    CPU_ZERO_S(cpusetsize, cpuset);
    for (size_t cpu = 0; cpu < core_count; cpu++)
        CPU_SET_S(cpu, cpusetsize, cpuset);
    return 0;
}

/* The entry of km_small_gemm. */
static const char manifest[] = "{\"problems\": [{\"op\": \"gemm\", \"n\": 64, \"k\": 128}]}";
static km_kernel_list kernels;
static char cache[PATH_MAX];
static kmint_context *context;

/* In memory that the children share with their parent. */
static struct {
    atomic_size_t compiled;
    _Atomic double ending_at;
} * shared;

static void use_cache(const char *folder, const char *name, int number) {
    snprintf(cache, sizeof cache, "%s/%s%d", folder, name, number);
    shared->compiled = 0;
}

static kmint_options options(void) {
    return (kmint_options){.size = sizeof(kmint_options),
                           .cache = cache,
                           .packs = "",
                           .remote = "",
                           .compile = KMINT_COMPILE_AHEAD,
                           .log_level = KMINT_LOG_OFF};
}

static void call(int64_t m) {
    const kmint_gemm_args args = km_small_gemm(m);
    REQUIRE(kmint_gemm(context, &args, NULL) == KMINT_OK);
}

static kmint_stats stats(void) {
    kmint_stats counts = {.size = sizeof counts};
    REQUIRE(kmint_get_stats(context, &counts) == KMINT_OK);
    return counts;
}

static size_t thread_count(void) {
    glob_t tasks = {0};
    glob("/proc/self/task/*", 0, NULL, &tasks);
    const size_t count = tasks.gl_pathc;
    globfree(&tasks);
    return count;
}

/* Reads as `kmint check` does, so a write that was left unfinished is a fault. */
static size_t stored_count(void) {
    const kmint_options given = options();
    km_settings settings;
    km_jit *jit;
    REQUIRE(km_settings_read(&given, &settings) == KMINT_OK);
    settings.mode = KM_STORE_FROZEN;
    REQUIRE(km_jit_open_with(&settings, &jit) == KMINT_OK);
    size_t stored = 0;
    for (size_t i = 0; i < kernels.count; i++) {
        km_unit unit;
        km_request request;
        REQUIRE(km_listed_kernel_request(&kernels.kernels[i], &unit, &request) == KMINT_OK);
        const km_outcome outcome = km_jit_probe(jit, &request).outcome;
        REQUIRE(outcome == KM_DONE || outcome == KM_ABSENT);
        stored += outcome == KM_DONE;
        km_unit_free(&unit);
    }
    km_jit_close(jit);
    return stored;
}

static pid_t spawn(void (*program)(int argument), int argument) {
    fflush(NULL);
    const pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0) {
        alarm(LONGEST_SECONDS);
        const kmint_options settings = options();
        REQUIRE(kmint_create(&settings, &context) == KMINT_OK);
        program(argument);
        exit(0);
    }
    return child;
}

static void await(pid_t child) {
    int ending = -1;
    REQUIRE(waitpid(child, &ending, 0) == child && ending == 0);
}

/* ---- Ranks ---- */

static void finish_rank(void) {
    shared->compiled += stats().compiled;
    kmint_destroy(context);
}

static void call_once_and_idle(int rank) {
    call(1 + rank % 2);
    while (stored_count() < kernels.count)
        usleep(200000);
    for (int64_t m = 1; m <= 8192; m += 1 + m / 4)
        call(m);
    REQUIRE(stats().misses_absent <= 1);
    finish_rank();
}

static void preload(int rank) {
    (void)rank;
    REQUIRE(kmint_preload_json(context, manifest) == KMINT_OK);
    const kmint_stats counts = stats();
    REQUIRE(counts.loaded == kernels.count && counts.compiled + counts.cache_hits == kernels.count);
    finish_rank();
}

/* NVRTC's own libstdc++ never frees its 71 KiB for exceptions. Once the copy of NVRTC has been unloaded, that
 * is a leak, and no suppression can name it. */
__attribute__((visibility("default"))) int leak_check_is_off(void) __asm__("__lsan_is_turned_off");
int leak_check_is_off(void) {
    return core_count == MANY_CORES;
}

static bool has_copy_of_compiler(void) {
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[PATH_MAX];
    bool found = false;
    while (fgets(line, sizeof line, maps))
        found |= strstr(line, "memfd:kmint-library") != NULL;
    fclose(maps);
    return found;
}

static void *wait_for_copy(void *unused) {
    while (!has_copy_of_compiler())
        usleep(20000);
    return unused;
}

static void on_signal(int signal, siginfo_t *details, void *state) {
    (void)signal, (void)details, (void)state;
}

/* It loads a second copy of NVRTC, and must leave neither that nor its signal handlers behind. */
static void preload_on_many_cores(int unused) {
    core_count = MANY_CORES;
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
    pthread_t watcher;
    REQUIRE(sigaction(SIGTERM, &action, NULL) == 0 &&
            pthread_create(&watcher, NULL, wait_for_copy, NULL) == 0);
    REQUIRE(kmint_preload_json(context,
                               "{\"problems\": [{\"op\": \"gemm\", \"n\": 64, \"k\": 128}, "
                               "{\"op\": \"gemm\", \"n\": 64, \"k\": 256, \"max_m\": 64}]}") == KMINT_OK);
    REQUIRE(pthread_timedjoin_np(watcher, NULL, &(struct timespec){.tv_sec = time(NULL) + 2}) == 0);
    REQUIRE(stats().compiled == stats().loaded);
#ifndef __SANITIZE_THREAD__ /* which maps the file itself, to match a suppression */
    REQUIRE(!has_copy_of_compiler());
#endif
    REQUIRE(sigaction(SIGTERM, NULL, &action) == 0 && action.sa_sigaction == on_signal &&
            action.sa_flags & SA_SIGINFO);
    finish_rank();
    (void)unused;
}

static void run_ranks(void (*program)(int rank)) {
    pid_t ranks[RANKS];
    for (int i = 0; i < RANKS; i++)
        ranks[i] = spawn(program, i);
    for (int i = 0; i < RANKS; i++)
        await(ranks[i]);
    REQUIRE(shared->compiled == kernels.count);
}

static void call_warm(int m) {
    const size_t threads = thread_count();
    call(m);
    REQUIRE(thread_count() == threads && stats().compiled == 0);
}

/* ---- A model's later layers ---- */

static void expect_layer(void) {
    const km_layer layers[] = {{.n = 0, .k = 8}, {.n = 8, .k = 0}, {.n = 64, .k = 128}};
    km_expect_layers(context, KMINT_BF16, 80, layers[0], layers, KM_COUNT(layers));
}

/* No call of that layer misses, yet all its kernels come. */
static void call_expected_layer(int unused) {
    (void)unused;
    const size_t threads = thread_count();
    expect_layer();
    REQUIRE(!km_has_compiled_ahead(context) && thread_count() == threads);
    const kmint_select_args argmax = km_small_argmax(1, 100);
    REQUIRE(kmint_argmax(context, &argmax, NULL) == KMINT_OK && km_has_compiled_ahead(context));
    expect_layer();
    while (stored_count() < kernels.count)
        usleep(200000);
    call(80);
    REQUIRE(stats().misses_absent == 1);
}

/* ---- Sharing cores, and going on after a fork ---- */

static void fork_and_exit(void) {
    const pid_t child = fork();
    if (child == 0)
        exit(0); /* which runs the compiler's destructors */
    await(child);
}

static void wait_for_a_core(int unused) {
    (void)unused;
    km_lock cores[CORES - 1];
    for (int cpu = 0; cpu < CORES - 1; cpu++)
        REQUIRE(km_jit_take_core(km_context_jit(context), cpu, true, &cores[cpu]));
    call(1);
    sleep(1);
    REQUIRE(stats().compiled == 1);
    fork_and_exit();
    for (int cpu = 0; cpu < CORES - 1; cpu++)
        km_lock_release(&cores[cpu]);
    while (stats().compiled == 1)
        usleep(10000);
}

/* ---- Ending at a random moment ---- */

static void pause_at_random(int seed) {
    unsigned state = (unsigned)seed;
    usleep((useconds_t)(rand_r(&state) % 400000));
}

static void end_by_exit(int seed) {
    call(1);
    expect_layer();
    pause_at_random(seed);
    shared->ending_at = km_now();
}

static void end_by_destroy(int seed) {
    end_by_exit(seed);
    kmint_destroy(context);
}

static void *exit_now(void *unused) {
    (void)unused;
    exit(0);
}

static void end_from_another_thread(int seed) {
    end_by_exit(seed);
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, exit_now, NULL) == 0);
    pthread_join(thread, NULL);
}

static void end_after_forks(int seed) {
    call(1);
    for (int i = 0; i < 2; i++) {
        pause_at_random(seed + i);
        fork_and_exit();
    }
    end_by_exit(seed + 2);
}

static void end_by_kill(int seed) {
    end_by_exit(seed);
    raise(SIGKILL);
}

/* No lock is left behind, or this would wait 30 s for it. */
static void call_after_kill(int m) {
    const double start = km_now();
    call(m);
    REQUIRE(km_now() - start < 25);
    shared->ending_at = km_now();
}

/* Returns the seconds from the program's last line to its end. */
static double end_at_random(int round, int seed) {
    static void (*const programs[])(int) = {end_by_exit, end_by_destroy, end_from_another_thread,
                                            end_after_forks, end_by_kill};
    void (*program)(int) = programs[(size_t)round % KM_COUNT(programs)];
    if (program == end_by_kill) {
        int ending = 0;
        REQUIRE(waitpid(spawn(program, seed), &ending, 0) > 0 && WTERMSIG(ending) == SIGKILL);
        await(spawn(call_after_kill, 80));
    } else {
        await(spawn(program, seed));
    }
    const double seconds = km_now() - shared->ending_at;
    REQUIRE(stored_count() >= 1);
    return seconds;
}

int main(int argc, char **argv) {
    REQUIRE(argc >= 2);
    const int rounds = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 5;
    const int seed = argc > 3 ? (int)strtol(argv[3], NULL, 10) : (int)(time(NULL) % 100000);
    printf("seed %d\n", seed);
    km_fake_cuda_install();
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    km_workload workload = {0};
    const km_arch *arch;
    REQUIRE(shared != MAP_FAILED && km_arch_find("h100", &arch) == KMINT_OK);
    REQUIRE(km_manifest_parse(manifest, &workload) == KMINT_OK);
    REQUIRE(km_kernel_list_add(&kernels, &workload, arch) == KMINT_OK && kernels.count > 2 * CORES);
    km_workload_free(&workload);

    use_cache(argv[1], "ahead", 0);
    run_ranks(call_once_and_idle);
    await(spawn(call_warm, 100));
    use_cache(argv[1], "preload", 0);
    run_ranks(preload);
    printf("%d ranks compiled %zu kernels once each, ahead of their calls and in a preload\n", RANKS,
           kernels.count);

    use_cache(argv[1], "many", 0);
    await(spawn(preload_on_many_cores, 0));

    use_cache(argv[1], "expected", 0);
    await(spawn(call_expected_layer, 0));

    use_cache(argv[1], "cores", 0);
    await(spawn(wait_for_a_core, 0));

    double longest = 0;
    for (int round = 0; round < rounds; round++) {
        use_cache(argv[1], "round", round);
        const double seconds = end_at_random(round, 7919 * (seed + round));
        longest = seconds > longest ? seconds : longest;
    }
    printf("%d programs ended at random moments; the slowest took %.2f s to do so\n", rounds, longest);
    REQUIRE(longest < LONGEST_EXIT_SECONDS);
    return 0;
}
