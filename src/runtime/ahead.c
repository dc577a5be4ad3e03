/* Compiling ahead. Once a call has had to compile, the other kernels of its manifest entry, such as those for
 * other batch sizes, are compiled into the cache in the background.
 *
 * The threads are stopped before a fork, so that the child inherits no lock of theirs or of the compiler's,
 * and before exit, which destroys the compiler's static objects. */
#include "backend/exit_gate.h"
#include "runtime/context.h"

#include <time.h>

/* The caller's own compile gets to NVRTC's parser first. */
static const double delay_after_miss = 0.02;

/* Forks come in bursts, as when a DataLoader starts its workers. */
static const double delay_after_fork = 0.25;

/* Held for every use of a context's `ahead`. The pools' own threads never take it. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static kmint_context *contexts; /* those with a pool */
static bool exiting;

static void stop_pools(void) {
    for (kmint_context *context = contexts; context; context = context->ahead.next)
        km_pool_stop(context->ahead.pool);
}

static void before_fork(void) {
    pthread_mutex_lock(&mutex);
    stop_pools();
}

static void after_fork_in_parent(void) {
    for (kmint_context *context = contexts; context && !exiting; context = context->ahead.next)
        km_pool_start(context->ahead.pool, delay_after_fork);
    pthread_mutex_unlock(&mutex);
}

static void after_fork_in_child(void) {
    pthread_mutex_unlock(&mutex);
}

static void before_exit(void) {
    /* A signal handler may call exit() on the very thread that holds the mutex. */
    if (pthread_mutex_timedlock(&mutex, &(struct timespec){.tv_sec = time(NULL) + 2}) != 0)
        return;
    exiting = true;
    stop_pools();
    pthread_mutex_unlock(&mutex);
}

/* The newest fork handler runs first. So ours has stopped the threads before the store's takes its mutex. */
static void watch_forks_and_exit(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    km_exit_gate_on_close(before_exit);
}

/* NULL when memory runs out. */
static km_pool *pool_of(kmint_context *context) {
    if (!context->ahead.pool && (context->ahead.pool = km_pool_create(context->jit, KM_POOL_AHEAD))) {
        context->ahead.next = contexts;
        contexts = context;
    }
    return context->ahead.pool;
}

static void start(kmint_context *context, km_pool_work work) {
    if (km_pool_add(context->ahead.pool, work, &context->ahead.device) == KMINT_OK)
        km_pool_start(context->ahead.pool, delay_after_miss);
}

void km_compile_ahead(kmint_context *context, const km_device *device, const km_problem *entry,
                      const km_problem *next, size_t count) {
    if (!km_jit_compiles_ahead(context->jit))
        return;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks_and_exit);
    km_workload workload = {0};
    pthread_mutex_lock(&mutex);
    context->ahead.device = *device;
    if (!exiting && pool_of(context) && km_workload_add(&workload, *entry) == KMINT_OK)
        start(context, (km_pool_work){next, count, .workload = &workload});
    pthread_mutex_unlock(&mutex);
    km_workload_free(&workload);
}

bool km_has_compiled_ahead(const kmint_context *context) {
    pthread_mutex_lock(&mutex);
    const bool has = context->ahead.pool;
    pthread_mutex_unlock(&mutex);
    return has;
}

void km_compile_ahead_more(kmint_context *context, km_pool_work work) {
    pthread_mutex_lock(&mutex);
    if (!exiting && context->ahead.pool)
        start(context, work);
    pthread_mutex_unlock(&mutex);
}

void km_compile_ahead_finish(kmint_context *context) {
    if (!context->ahead.pool)
        return;
    pthread_mutex_lock(&mutex);
    kmint_context **link = &contexts;
    while (*link != context)
        link = &(*link)->ahead.next;
    *link = context->ahead.next;
    km_pool_destroy(context->ahead.pool);
    pthread_mutex_unlock(&mutex);
}
