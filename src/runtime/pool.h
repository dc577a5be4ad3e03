/* Threads that compile a list of kernels into the cache. They never touch the GPU.
 *
 * One thread at a time may call these functions on a pool. */
#pragma once

#include "manifest/kernels.h"

typedef struct km_pool km_pool;

typedef enum km_pool_kind {
    KM_POOL_PRELOAD, /* a caller is waiting: full speed, and the code is also kept for it to load */
    KM_POOL_AHEAD    /* nobody is waiting yet: gives way to other work */
} km_pool_kind;

/* NULL when memory runs out. */
km_pool *km_pool_create(km_jit *jit, km_pool_kind kind);

/* Stops the pool first. Accepts NULL. */
void km_pool_destroy(km_pool *pool);

/* Three parts, each optional. No kernel of a part starts while one of an earlier part is queued, whichever
 * call of km_pool_add it came from. */
typedef struct km_pool_work {
    const km_problem *soon; /* of launches that are expected soon */
    size_t soon_count;
    const km_workload *workload;
    const km_workload *guessed;                          /* which may never be wanted */
    int (*order_of_guessed)(const void *, const void *); /* compares km_listed_kernels, for qsort */
} km_pool_work;

/* Queues the kernels that the pool has not had before. A preload's pool takes one workload, and no guesses.
 */
kmint_status km_pool_add(km_pool *pool, km_pool_work work, const km_device *device);

/* Starts threads, which end when the queue is empty. They compile nothing for the first `delay` seconds. */
void km_pool_start(km_pool *pool, double delay);

/* Compiles the next kernel of the queue on the calling thread. False if there is none. */
bool km_pool_compile_next(km_pool *pool);

/* Whether any thread still has work. */
bool km_pool_is_running(km_pool *pool);

/* Cancels the compiles in progress, which go back in the queue, and waits for the threads to end. */
void km_pool_stop(km_pool *pool);

/* Visits each kernel that a preload's pool has compiled since the last call, with the request's `code` set.
 */
void km_pool_take_compiled(km_pool *pool, void (*visit)(km_request request, void *user), void *user);
