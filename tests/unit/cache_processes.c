/* Many threads and processes on one cache, some of them killed, stopped or forked. */
#include "unit/cache_support.h"

#include "base/util.h"
#include "store/lock.h"

#include <pthread.h>
#include <signal.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KERNELS = 4 };

typedef struct tally {
    km_jit *jit;
    atomic_int started, errors, compiles[KERNELS];
    _Atomic uint64_t digests[KERNELS];
} tally;

/* Each caller starts at another kernel, so that several keys are contended at once. */
static void *fetch_all(void *user) {
    tally *all = user;
    const int first = all->started++;
    for (int i = 0; i < KERNELS; i++) {
        const int number = (first + i) % KERNELS;
        const km_fetched fetched = km_fetch_tiny(all->jit, number);
        uint64_t digest, agreed = 0;
        memcpy(&digest, fetched.digest.bytes, sizeof digest);
        const bool same =
            atomic_compare_exchange_strong(&all->digests[number], &agreed, digest) || agreed == digest;
        all->errors += fetched.status != KMINT_OK || !same;
        all->compiles[number] += fetched.origin == KM_FROM_COMPILER;
        km_jit_note_seen(all->jit, "{\"op\": \"argmax\"}");
    }
    return NULL;
}

static void assert_each_compiled_once(const tally *all, int callers) {
    cr_assert_eq(all->errors, 0);
    for (int i = 0; i < KERNELS; i++)
        cr_assert_eq(all->compiles[i], 1, "kernel %d compiled %d times", i, all->compiles[i]);
    km_jit_flush(all->jit);
    km_store_totals totals;
    cr_assert_eq(km_store_total(all->jit->cache, &totals), KM_DONE);
    cr_assert(totals.kernels == KERNELS && totals.seen == 1 && totals.counters[KM_COMPILED] == KERNELS);
    cr_assert_eq(totals.counters[KM_CACHE_HITS], (int64_t)(callers - 1) * KERNELS);
}

Test(cache_processes, thirty_two_cold_processes_compile_each_kernel_once) {
    enum { PROCESSES = 32 };
    tally *all = km_shared_memory(sizeof *all);
    all->jit = km_jit_of(km_cache_settings("cache"));
    const km_compiler_info *compiler;
    KM_ASSERT_OK(km_compiler_for(KM_NVIDIA)->open(&compiler));
    int gate[2];
    cr_assert_eq(pipe(gate), 0);
    pid_t children[PROCESSES];
    for (int i = 0; i < PROCESSES; i++) {
        if ((children[i] = km_fork_child()) == 0) {
            close(gate[1]);
            all->errors += read(gate[0], &(char){0}, 1) != 0;
            fetch_all(all);
            km_jit_close(all->jit);
            fputs(km_warnings(), stderr);
            _exit(km_warning_count());
        }
    }
    close(gate[1]);
    for (int i = 0; i < PROCESSES; i++)
        cr_assert_eq(km_exit_status_of(children[i]), 0);
    assert_each_compiled_once(all, PROCESSES);
    km_jit_close(all->jit);
}

Test(cache_processes, sixteen_threads_compile_each_kernel_once) {
    enum { THREADS = 16 };
    tally all = {.jit = km_jit_of(km_cache_settings("cache"))};
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, fetch_all, &all), 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert_each_compiled_once(&all, THREADS);
    cr_assert_eq(km_warning_count(), 0, "%s", km_warnings());
    km_jit_close(all.jit);
}

static void write_until_killed(km_store *cache, atomic_int *committed) {
    for (;;) {
        const km_record record = km_made_up_record(*committed, 20000);
        km_lock lock;
        if (!km_lock_acquire(km_store_name(cache), record.key, 0, &lock) ||
            km_store_put(cache, &record, false) != KM_DONE)
            _exit(1);
        ++*committed;
        km_lock_release(&lock);
    }
}

Test(cache_processes, two_hundred_kills_lose_nothing_and_leave_no_lock) {
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    atomic_int *committed = km_shared_memory(sizeof *committed);
    unsigned seed = 1;
    int interrupted = 0;
    for (int round = 0; round < 200; round++) {
        const int before = *committed;
        const pid_t child = km_fork_child();
        if (child == 0)
            write_until_killed(jit->cache, committed);
        /* The first kills race the creation of the cache. The others wait until the child is at work. */
        for (const double limit = km_now() + 10; round >= 20 && *committed == before && km_now() < limit;)
            usleep(100);
        usleep((unsigned)rand_r(&seed) % 1500);
        kill(child, SIGKILL);
        cr_assert_eq(km_exit_status_of(child), -1, "round %d: the writer met a stuck lock or an error",
                     round);
        interrupted += access(km_test_path("cache/kernels.db-journal").text, F_OK) == 0;
    }
    cr_assert_geq(*committed, 180);
    cr_assert_gt(interrupted, 0, "no kill landed inside a transaction");
    for (int i = 0; i < *committed; i++)
        if (km_find_made_up(jit->cache, i) != KM_DONE)
            cr_assert_fail("record %d of %d is lost", i, *committed);
    cr_assert_eq(km_store_check_structure(jit->cache), KM_DONE);
    cr_log_info("%d records committed; %d kills were inside a transaction", *committed, interrupted);
    km_jit_close(jit);
}

/* Returns once a child has stopped itself while it holds the lock of tiny kernel 0. `heir`, if given, gets
 * a process that the holder forked meanwhile, and that lives until `*heir` is closed. */
static pid_t start_lock_holder(km_jit *jit, int *heir) {
    km_unit unit;
    km_tiny_unit(0, "sm_90a", &unit);
    const km_key key = km_unit_key(&unit);
    km_unit_free(&unit);
    cr_assert_eq(km_store_create(jit->cache), KM_DONE);
    int life[2];
    cr_assert_eq(pipe(life), 0);
    const pid_t child = km_fork_child();
    if (child == 0) {
        km_lock lock;
        close(life[1]);
        km_lock_acquire(km_store_name(jit->cache), key, 0, &lock);
        if (heir && fork() == 0)
            _exit((int)read(life[0], &(char){0}, 1));
        raise(SIGSTOP);
        _exit(0);
    }
    if (heir)
        *heir = life[1];
    cr_assert_eq(waitpid(child, NULL, WUNTRACED), child);
    return child;
}

Test(cache_processes, a_stopped_lock_holder_costs_the_deadline) {
    km_settings settings = km_cache_settings("cache");
    settings.deadlines.compile = 0.3;
    km_jit *jit = km_jit_of(settings);
    const pid_t holder = start_lock_holder(jit, NULL);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_COMPILER);
    cr_assert_eq(km_warning_count(), 0, "another key must not wait");

    const double start = km_now();
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    cr_assert_geq(km_now() - start, 0.3);
    km_assert_one_warning("for 0.3 s; not waiting");
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
    kill(holder, SIGKILL);
    km_jit_close(jit);
}

Test(cache_processes, a_killed_holders_child_does_not_keep_its_lock) {
    km_settings settings = km_cache_settings("cache");
    settings.deadlines.compile = 0;
    km_jit *jit = km_jit_of(settings);
    int heir;
    const pid_t holder = start_lock_holder(jit, &heir);
    kill(holder, SIGKILL);
    km_exit_status_of(holder);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    cr_assert_eq(km_warning_count(), 0, "%s", km_warnings());
    close(heir);
    km_jit_close(jit);
}

Test(cache_processes, releasing_one_key_keeps_the_others_held) {
    const km_key first = {{1, 1}}, second = {{2, 2}};
    km_lock held, passing;
    cr_assert(km_lock_acquire(km_test_folder(), first, 0, &held));
    cr_assert(km_lock_acquire(km_test_folder(), second, 0, &passing));
    km_lock_release(&passing);
    cr_assert_not(km_lock_acquire(km_test_folder(), first, 0, &passing));
    const pid_t child = km_fork_child();
    if (child == 0)
        _exit(km_lock_acquire(km_test_folder(), first, 0, &passing) ||
              !km_lock_acquire(km_test_folder(), second, 0, &passing));
    cr_assert_eq(km_exit_status_of(child), 0);
    km_lock_release(&held);
}

Test(cache_processes, a_stopped_writer_costs_one_wait) {
    km_settings settings = km_cache_settings("cache");
    settings.deadlines.busy = 0.5;
    km_jit *jit = km_jit_of(settings);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    const pid_t writer = km_fork_child();
    if (writer == 0) {
        sqlite3 *db;
        sqlite3_open(km_test_path("cache/kernels.db").text, &db);
        sqlite3_exec(db, "BEGIN EXCLUSIVE", NULL, NULL, NULL);
        raise(SIGSTOP);
        _exit(0);
    }
    cr_assert_eq(waitpid(writer, NULL, WUNTRACED), writer);

    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    km_assert_one_warning("kept it locked for 0.5 s");
    const double start = km_now();
    cr_assert_eq(km_find_made_up(jit->cache, 0), KM_UNAVAILABLE);
    cr_assert_lt(km_now() - start, 0.5);
    KM_ASSERT_FAILS(km_warm_tiny(jit, 1).status, KMINT_ERROR_CACHE, "locked");

    kill(writer, SIGKILL);
    km_exit_status_of(writer);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
    km_jit_close(jit);
}

typedef struct churn {
    km_store *cache;
    km_record record;
    atomic_bool stop;
    atomic_int errors;
} churn;

static void *keep_writing(void *user) {
    churn *work = user;
    while (!work->stop) {
        work->errors += km_store_put(work->cache, &work->record, false) != KM_DONE;
        usleep(100);
    }
    return NULL;
}

Test(cache_processes, children_forked_beside_a_writing_thread_work) {
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    churn work = {.cache = jit->cache, .record = km_made_up_record(0, 1000)};
    pthread_t thread;
    cr_assert_eq(pthread_create(&thread, NULL, keep_writing, &work), 0);
    for (int i = 1; i <= 20; i++) {
        const pid_t child = km_fork_child();
        if (child == 0) {
            const km_record record = km_made_up_record(i, 1000);
            _exit(km_store_put(jit->cache, &record, false) != KM_DONE);
        }
        cr_assert_eq(km_exit_status_of(child), 0);
        cr_assert_eq(km_find_made_up(jit->cache, i), KM_DONE);
    }
    work.stop = true;
    pthread_join(thread, NULL);
    cr_assert_eq(work.errors, 0);
    cr_assert_eq(km_store_check_structure(jit->cache), KM_DONE);
    km_jit_close(jit);
}
