/* The processes that share a cache, such as a server's ranks, share the work and the cores too. A kernel that
 * another is compiling is skipped, and a thread works only while it holds the cache's lock for one core. */
#include "runtime/pool.h"

#include "base/cores.h"
#include "base/error.h"
#include "base/thread.h"
#include "base/util.h"
#include "jit/probe.h"

#include <malloc.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

enum { MOST_THREADS = 16 };

/* NVRTC parses one program at a time, which is a tenth of a compile. In a preload with this many threads they
 * would queue for that, so every other one uses a second copy of the library. */
enum { FEWEST_THREADS_FOR_COPY = 7 };

/* Compiles ahead start this far apart, which is about the time of one parse. So no queue forms at NVRTC's
 * parser, in which a caller's own compile would have to wait. */
static const double seconds_between_starts = 0.06;

/* Added to the niceness of threads that compile ahead. A caller may come to wait for one of them, and no
 * thread may raise its priority again, so on a busy machine they must still get a fair part of a core. */
enum { AHEAD_NICENESS = 5 };

enum { POLL_MICROSECONDS = 10000 };

/* In case a thread that is being stopped needs a lock that the stopping thread holds, as in a log callback.
 */
enum { LONGEST_STOP_SECONDS = 30 };

typedef struct worker {
    km_pool *pool;
    pthread_t thread;
    bool joinable;
    bool running; /* it will look at the queue again; guarded by the pool's mutex */
} worker;

/* A queue for each part of km_pool_work, most urgent first. A kernel may be in several, and is then found in
 * the cache when its second turn comes. */
enum { SOON, NEEDED, GUESSED, QUEUES };

typedef struct queue {
    km_kernel_list list;
    size_t next; /* the kernels before it have been taken */
} queue;

struct km_pool {
    km_jit *jit;
    km_pool_kind kind;
    int cpus[CPU_SETSIZE], cpu_count; /* the cores that the threads may take */
    worker workers[MOST_THREADS];
    atomic_bool stopping;
    atomic_int threads_alive;
    const km_compiler *compiler;
    atomic_bool wants_copy; /* until a thread tries to open it */
    _Atomic(km_compiler_copy *) compiler_copy;

    pthread_mutex_t mutex; /* guards the rest */
    queue queues[QUEUES];
    int driver_version;
    double next_start; /* when the next compile ahead may start */
    km_buffer *code;   /* in a preload's pool, one for each needed kernel */
};

km_pool *km_pool_create(km_jit *jit, km_pool_kind kind) {
    km_pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return NULL;
    pool->jit = jit;
    pool->kind = kind;
    pthread_mutex_init(&pool->mutex, NULL);
    const int spare_cores = km_usable_cores() - 1; /* the caller keeps one */
    cpu_set_t allowed = {0};
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (int cpu = 0; cpu < CPU_SETSIZE && pool->cpu_count < spare_cores; cpu++)
        if (CPU_ISSET((size_t)cpu, &allowed))
            pool->cpus[pool->cpu_count++] = cpu;
    return pool;
}

static kmint_status add_guessed(km_kernel_list *list, km_pool_work work, const km_arch *arch) {
    const size_t known = list->count;
    KM_TRY(km_kernel_list_add(list, work.guessed, arch));
    if (list->count > known)
        qsort(list->kernels + known, list->count - known, sizeof *list->kernels, work.order_of_guessed);
    return KMINT_OK;
}

kmint_status km_pool_add(km_pool *pool, km_pool_work work, const km_device *device) {
    pthread_mutex_lock(&pool->mutex);
    pool->driver_version = device->driver_version;
    km_kernel_list *needed = &pool->queues[NEEDED].list;
    kmint_status status = KMINT_OK;
    for (size_t i = 0; i < work.soon_count && status == KMINT_OK; i++)
        status = km_kernel_list_add_problem(&pool->queues[SOON].list, &work.soon[i], device->arch);
    if (status == KMINT_OK && work.workload)
        status = km_kernel_list_add(needed, work.workload, device->arch);
    if (status == KMINT_OK && work.guessed)
        status = add_guessed(&pool->queues[GUESSED].list, work, device->arch);
    if (status == KMINT_OK && pool->kind == KM_POOL_PRELOAD &&
        !(pool->code = calloc(needed->count + 1, sizeof *pool->code)))
        status = km_out_of_memory();
    if (!pool->compiler) {
        pool->compiler = km_compiler_for(device->arch->vendor);
        if (!pool->compiler->compiles_in_parallel)
            pool->cpu_count = 0;
        pool->wants_copy = pool->kind == KM_POOL_PRELOAD && pool->compiler->open_copy &&
                           pool->cpu_count >= FEWEST_THREADS_FOR_COPY;
    }
    pthread_mutex_unlock(&pool->mutex);
    return status;
}

/* Needs the mutex. */
static size_t count_queued(const km_pool *pool) {
    size_t count = 0;
    for (int i = 0; i < QUEUES; i++)
        count += pool->queues[i].list.count - pool->queues[i].next;
    return count;
}

/* ---- One kernel ---- */

/* A kernel that a thread has taken from a queue. */
typedef struct task {
    queue *from;
    size_t index;
    km_listed_kernel kernel;
    int driver_version;
    double turn_ends;
    km_buffer code;
} task;

/* A thread picks its kernel only once its turn has come, so that an urgent one can still pass the others.
 * False if the queues are empty, or the pool is stopping. */
static bool take_task(km_pool *pool, task *taken) {
    pthread_mutex_lock(&pool->mutex);
    while (pool->kind == KM_POOL_AHEAD && km_now() < pool->next_start && count_queued(pool) &&
           !pool->stopping) {
        pthread_mutex_unlock(&pool->mutex);
        usleep(POLL_MICROSECONDS);
        pthread_mutex_lock(&pool->mutex);
    }
    const bool found = count_queued(pool) && !pool->stopping;
    if (found) {
        queue *from = pool->queues;
        while (from->next == from->list.count)
            from++;
        pool->next_start = km_now() + seconds_between_starts;
        *taken = (task){.from = from,
                        .index = from->next,
                        .kernel = from->list.kernels[from->next],
                        .driver_version = pool->driver_version,
                        .turn_ends = pool->next_start};
        from->next++;
    }
    pthread_mutex_unlock(&pool->mutex);
    return found;
}

static kmint_status compile(km_pool *pool, task *taken, bool uses_copy) {
    km_unit unit;
    km_request request;
    KM_TRY(km_listed_kernel_request(&taken->kernel, &unit, &request));
    unit.cancel = &pool->stopping;
    unit.compiler_copy = uses_copy ? pool->compiler_copy : NULL;
    request.driver_version = taken->driver_version;
    request.skip_if_locked = true;
    request.ahead = pool->kind == KM_POOL_AHEAD;
    kmint_status status = KMINT_OK;
    km_origin origin = KM_FROM_CACHE;
    if (km_jit_probe(pool->jit, &request).outcome != KM_DONE && !pool->stopping)
        status = km_jit_fetch(pool->jit, &request, &taken->code, &origin);
    km_unit_free(&unit);
    if (uses_copy && status == KMINT_OK && origin == KM_FROM_COMPILER &&
        atomic_exchange(&pool->wants_copy, false))
        pool->compiler_copy = pool->compiler->open_copy();
    return status;
}

/* A kernel that fails is passed over: whoever needs it will compile it, and get the error. */
static bool compile_next(km_pool *pool, bool uses_copy) {
    task taken;
    if (!take_task(pool, &taken))
        return false;
    const kmint_status status = compile(pool, &taken, uses_copy);

    pthread_mutex_lock(&pool->mutex);
    if (pool->code && status == KMINT_OK)
        pool->code[taken.index] = taken.code;
    else
        km_buffer_free(&taken.code);
    if (pool->next_start <= taken.turn_ends) /* what is left of its turn, as when it needed no compile */
        pool->next_start = 0;
    if (pool->stopping && taken.index < taken.from->next) {
        taken.from->next = taken.index;
    } else if (status == KMINT_ERROR_CACHE) { /* the rest could not be stored either */
        for (int i = 0; i < QUEUES; i++)
            pool->queues[i].next = pool->queues[i].list.count;
    }
    pthread_mutex_unlock(&pool->mutex);
    return true;
}

bool km_pool_compile_next(km_pool *pool) {
    return compile_next(pool, false);
}

/* ---- The threads ---- */

static bool keeps_running(worker *self) {
    km_pool *pool = self->pool;
    pthread_mutex_lock(&pool->mutex);
    const bool running = self->running = !pool->stopping && count_queued(pool) > 0;
    pthread_mutex_unlock(&pool->mutex);
    return running;
}

/* The pool's threads try different cores, so that they do not compete among themselves. */
static bool take_core(worker *self, km_lock *core) {
    km_pool *pool = self->pool;
    for (ptrdiff_t i = self - pool->workers; i < pool->cpu_count; i += MOST_THREADS)
        if (km_jit_take_core(pool->jit, pool->cpus[i], pool->kind == KM_POOL_AHEAD, core))
            return true;
    return false;
}

static void *work(void *argument) {
    worker *self = argument;
    km_pool *pool = self->pool;
    pool->threads_alive++;
    if (pool->kind == KM_POOL_AHEAD) /* on Linux, each thread has a niceness of its own */
        setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + AHEAD_NICENESS);
    while (keeps_running(self)) {
        km_lock core;
        if (take_core(self, &core)) {
            compile_next(pool, (self - pool->workers) % 2 == 0);
            km_lock_release(&core);
        } else {
            usleep(5 * POLL_MICROSECONDS);
        }
    }
    /* Each thread's heap would keep the compiler's freed memory, 10 MB or more. Whoever stops the pool is
     * waiting, though, and trimming a large program's heap takes long. */
    if (--pool->threads_alive == 0 && !pool->stopping)
        malloc_trim(0);
    return NULL;
}

static int count_running(const km_pool *pool) {
    int running = 0;
    for (int i = 0; i < MOST_THREADS; i++)
        running += pool->workers[i].running;
    return running;
}

void km_pool_start(km_pool *pool, double delay) {
    pthread_mutex_lock(&pool->mutex);
    const double start = km_now() + delay;
    if (pool->stopping || pool->next_start < start)
        pool->next_start = start;
    pool->stopping = false;
    const int64_t wanted = km_min(km_min(pool->cpu_count, MOST_THREADS), (int64_t)count_queued(pool));
    int running = count_running(pool);
    for (worker *idle = pool->workers; running < wanted; idle++) {
        if (idle->running)
            continue;
        if (idle->joinable)
            pthread_join(idle->thread, NULL);
        idle->pool = pool;
        idle->running = idle->joinable = km_thread_start(&idle->thread, "kmint-compile", work, idle);
        running++;
    }
    pthread_mutex_unlock(&pool->mutex);
}

bool km_pool_is_running(km_pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    const bool running = count_running(pool) > 0;
    pthread_mutex_unlock(&pool->mutex);
    return running;
}

/* `deadline` may be NULL. */
static void stop_workers(km_pool *pool, const struct timespec *deadline) {
    pool->stopping = true;
    for (worker *each = pool->workers; each < pool->workers + MOST_THREADS; each++)
        if (each->joinable)
            each->joinable = (deadline ? pthread_timedjoin_np(each->thread, NULL, deadline)
                                       : pthread_join(each->thread, NULL)) != 0;
}

void km_pool_stop(km_pool *pool) {
    stop_workers(pool, &(struct timespec){.tv_sec = time(NULL) + LONGEST_STOP_SECONDS});
}

void km_pool_take_compiled(km_pool *pool, void (*visit)(km_request request, void *user), void *user) {
    const km_kernel_list *list = &pool->queues[NEEDED].list;
    for (size_t i = 0; i < list->count; i++) {
        pthread_mutex_lock(&pool->mutex);
        km_buffer code = pool->code[i];
        pool->code[i] = (km_buffer){0};
        pthread_mutex_unlock(&pool->mutex);
        km_unit unit;
        km_request request;
        if (code.size > 0 && km_listed_kernel_request(&list->kernels[i], &unit, &request) == KMINT_OK) {
            request.code = &code;
            visit(request, user);
            km_unit_free(&unit);
        }
        km_buffer_free(&code);
    }
}

void km_pool_destroy(km_pool *pool) {
    if (!pool)
        return;
    stop_workers(pool, NULL);
    if (pool->compiler_copy)
        pool->compiler->close_copy(pool->compiler_copy);
    for (size_t i = 0; pool->code && i < pool->queues[NEEDED].list.count; i++)
        km_buffer_free(&pool->code[i]);
    free(pool->code);
    for (int i = 0; i < QUEUES; i++)
        km_kernel_list_free(&pool->queues[i].list);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}
