/* Warms a job's kernels in worker processes: hipRTC serialises threads, and a compiler that crashes then
 * stops only its own worker. Workers take the next kernel from a shared counter, and each stores its own
 * results, so whatever was finished survives an interruption. */
#include "cli/workers.h"

#include "base/error.h"
#include "base/util.h"
#include "cli/output.h"
#include "jit/tiers.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* How one kernel went: one datagram from a worker to the parent. */
typedef struct worker_result {
    size_t kernel;
    kmint_status status;
    km_origin origin;
    double seconds;
    char message[8192];
} worker_result;

typedef struct warm_run {
    const km_job *job;
    km_jit *jit;
    km_spool *spool; /* NULL unless a pack is being baked */
} warm_run;

static atomic_size_t *next_kernel; /* in memory that the workers share */
static volatile sig_atomic_t interrupted;

static void stop_handing_out_kernels(void) {
    atomic_store(next_kernel, SIZE_MAX / 2);
}

/* Workers finish their current kernels. A second signal ends the program and its workers at once. */
static void on_interrupt(int signal) {
    (void)signal;
    interrupted = 1;
    stop_handing_out_kernels();
}

static kmint_status warm_one(const warm_run *run, worker_result *result) {
    km_unit unit;
    km_request request;
    KM_TRY(km_listed_kernel_request(&run->job->list.kernels[result->kernel], &unit, &request));
    request.driver_version = run->job->driver_version;
    request.must_store = !run->spool;
    request.for_pack = run->spool != NULL;
    km_buffer sealed = {0};
    km_record record;
    kmint_status status = km_jit_fetch_record(run->jit, &request, &sealed, &record, &result->origin);
    if (status == KMINT_OK && result->origin != KM_FROM_REMOTE)
        km_jit_share(run->jit, &record);
    if (status == KMINT_OK && run->spool)
        status = km_spool_put(run->spool, result->kernel, &sealed);
    km_buffer_free(&sealed);
    km_unit_free(&unit);
    return status;
}

static _Noreturn void work(const warm_run *run, int socket) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (size_t i; (i = atomic_fetch_add(next_kernel, 1)) < run->job->list.count;) {
        worker_result result = {.kernel = i};
        const double start = km_now();
        result.status = warm_one(run, &result);
        result.seconds = km_now() - start;
        if (result.status != KMINT_OK)
            snprintf(
                result.message, sizeof result.message, "%s",
                result.status == KMINT_ERROR_NOT_CACHED
                    ? "it is not cached, and KMINT_COMPILE=never forbids compiling it; unset that to warm"
                    : kmint_last_error());
        /* Only a failed compile is particular to its kernel: anything else would fail for all the rest. */
        if (result.status != KMINT_OK && result.status != KMINT_ERROR_COMPILE)
            stop_handing_out_kernels();
        if (send(socket, &result, sizeof result, 0) < 0)
            break;
    }
    km_jit_close(run->jit);
    _exit(0);
}

static size_t finished(const km_warm_counts *counts) {
    return counts->compiled + counts->hits + counts->failed;
}

static void draw_bar(const km_warm_counts *counts, size_t total) {
    static const char full[] = "##############################";
    const int width = (int)sizeof full - 1;
    fprintf(stderr, "\r[%-*.*s] %zu/%zu kernels, %zu compiled", width,
            (int)((size_t)width * finished(counts) / (total ? total : 1)), full, finished(counts), total,
            counts->compiled);
}

/* Counts and shows outcomes until the last worker has gone. */
static void collect(const km_kernel_list *list, int socket, km_warm_counts *counts) {
    static const char erase_line[] = "\r\033[K";
    const bool terminal = isatty(STDERR_FILENO);
    bool stopped = false;
    worker_result result;
    if (terminal)
        draw_bar(counts, list->count);
    while (recv(socket, &result, sizeof result, 0) == sizeof result) {
        const km_listed_kernel *kernel = &list->kernels[result.kernel];
        if (result.status != KMINT_OK) {
            counts->failed++;
            if (!stopped)
                fputs(terminal ? erase_line : "", stderr);
            if (!stopped)
                km_print_line(stderr, "kmint: %s%s %s: %s", kernel->origin ? kernel->origin : "",
                              kernel->arch->name, kernel->problem_text, result.message);
            stopped |= result.status != KMINT_ERROR_COMPILE;
        } else if (result.origin != KM_FROM_COMPILER) {
            counts->hits++;
        } else {
            counts->compiled++;
            if (!terminal)
                km_print_line(stderr, "[%zu/%zu] %.2f s %s %s", finished(counts), list->count, result.seconds,
                              kernel->arch->name, kernel->problem_text);
        }
        if (terminal)
            draw_bar(counts, list->count);
    }
    fputs(terminal ? erase_line : "", stderr);
}

static kmint_status run_workers(const warm_run *run, int jobs, km_warm_counts *counts) {
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) != 0)
        return km_fail(KMINT_ERROR_MEMORY, "cannot start workers: %s", strerror(errno));
    fflush(NULL);
    int started = 0;
    for (pid_t pid; started < jobs && (pid = fork()) >= 0; started++) {
        if (pid == 0) {
            close(sockets[0]);
            work(run, sockets[1]);
        }
    }
    const int fork_error = errno;
    close(sockets[1]);
    collect(&run->job->list, sockets[0], counts);
    close(sockets[0]);
    for (int i = 0, ending = 0; i < started && wait(&ending) > 0; i++)
        if (WIFSIGNALED(ending))
            km_print_line(stderr, "kmint: a worker died: %s", strsignal(WTERMSIG(ending)));
    return started ? KMINT_OK : km_fail(KMINT_ERROR_MEMORY, "cannot start workers: %s", strerror(fork_error));
}

static kmint_status run_interruptibly(const warm_run *run, int jobs, km_warm_counts *counts) {
    next_kernel = mmap(NULL, sizeof *next_kernel, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (next_kernel == MAP_FAILED)
        return km_out_of_memory();
    const struct sigaction action = {.sa_handler = on_interrupt,
                                     .sa_flags = (int)(SA_RESTART | SA_RESETHAND)};
    struct sigaction before[2];
    sigaction(SIGINT, &action, &before[0]);
    sigaction(SIGTERM, &action, &before[1]);
    const kmint_status status = run_workers(run, jobs, counts);
    sigaction(SIGINT, &before[0], NULL);
    sigaction(SIGTERM, &before[1], NULL);
    munmap(next_kernel, sizeof *next_kernel);
    return status;
}

/* Fails unless the cache has the kernel, and counts it if the remote does not. */
static kmint_status confirm_kernel(const warm_run *run, const km_listed_kernel *kernel,
                                   km_warm_counts *counts) {
    km_unit unit;
    km_request request;
    KM_TRY(km_listed_kernel_request(kernel, &unit, &request));
    request.driver_version = run->job->driver_version;
    km_query query;
    km_jit_query(&request, &query, &(const km_compiler_info *){NULL});
    km_unit_free(&unit);

    km_jit *jit = run->jit;
    km_buffer sealed = {0};
    km_record record;
    const bool cached = km_jit_report(jit, km_store_find(jit->cache, &query, &sealed, &record)) == KM_DONE;
    if (cached && jit->remote)
        counts->unshared +=
            km_jit_report(jit, km_remote_find(jit->remote, &query, &sealed, &record)) != KM_DONE;
    km_buffer_free(&sealed);
    if (!cached)
        return km_fail(KMINT_ERROR_CACHE,
                       "%s left the cache while the others were warmed; raise KMINT_CACHE_SIZE, or see what "
                       "else prunes or deletes %s",
                       kernel->problem_text, km_store_name(jit->cache));
    return KMINT_OK;
}

/* What a worker stored may be gone by the end: a full cache or remote evicts, and either may be cleared. */
static kmint_status confirm_stored(const warm_run *run, km_warm_counts *counts) {
    const km_kernel_list *list = &run->job->list;
    for (size_t i = 0; i < list->count; i++)
        KM_TRY(confirm_kernel(run, &list->kernels[i], counts));
    if (counts->unshared)
        return km_fail(
            KMINT_ERROR_CACHE,
            "%zu of %zu kernels are not on the remote, though the cache has them all; run this again "
            "when the remote takes writes and has room, or with KMINT_REMOTE unset to warm this node alone",
            counts->unshared, list->count);
    return KMINT_OK;
}

static kmint_status warm_all(const warm_run *run, int jobs, km_warm_counts *counts) {
    const size_t total = run->job->list.count;
    km_jit_prepare_to_warm(run->jit); /* before the fork, or every worker would read the whole cache */
    KM_TRY(run_interruptibly(run, (int)km_min(jobs, (int64_t)total), counts));
    const size_t stored = counts->compiled + counts->hits;
    if (stored < total)
        return km_fail(KMINT_ERROR_CACHE, "%sonly %zu of %zu kernels are stored; the next run keeps those",
                       interrupted ? "interrupted: " : "", stored, total);
    return run->spool ? KMINT_OK : confirm_stored(run, counts);
}

kmint_status km_job_warm(const km_job *job, const kmint_options *options, int jobs, km_spool *spool,
                         km_warm_counts *counts) {
    *counts = (km_warm_counts){0};
    const double start = km_now();
    warm_run run = {.job = job, .spool = spool};
    KM_TRY(km_jit_open(options, &run.jit));
    const kmint_status status = warm_all(&run, jobs, counts);
    km_jit_close(run.jit);
    counts->seconds = km_now() - start;
    return status;
}
