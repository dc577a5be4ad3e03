/* What a context holds, shared among the runtime's own files. */
#pragma once

#include "base/error.h"
#include "runtime/arguments.h"
#include "runtime/pool.h"
#include "runtime/runtime.h"
#include "runtime/table.h"

#include <pthread.h>
#include <semaphore.h>
#include <sys/types.h>

/* One unit's code in one device context. Plans whose units have equal keys share it. */
struct kmint_kernel {
    km_table_item item;
    pthread_mutex_t loading;
    const km_driver *driver;
    km_device device;
    km_function function; /* zero until it is loaded, and constant from then on */
};

typedef enum km_plan_use { KM_PLAN_UNUSED, KM_PLAN_USED, KM_PLAN_RECORDED } km_plan_use;

/* The tensor maps of a plan's first launch. Most later launches differ only in their addresses, and replacing
 * the address in a copy is cheaper than encoding a new map. */
typedef struct km_cached_maps {
    atomic_bool claimed; /* set by the one thread that fills in the other members */
    atomic_int count;    /* zero until they are filled in */
    km_tensor_map maps[KM_MAX_TENSOR_MAPS];
    unsigned char encoded[KM_MAX_TENSOR_MAPS][KM_TENSOR_MAP_BYTES];
} km_cached_maps;

/* All that a launch of one problem needs. An op of several launches also has a plan for its manifest entry,
 * which has no kernel and only tracks `use`. */
struct km_plan {
    km_table_item item;
    _Atomic km_plan_use use;
    const kmint_kernel *kernel;
    const km_op *op;
    km_problem problem;
    km_recipe recipe;
    km_cached_maps cached;
};

/* The thread that records uses of preloaded plans, because the calls themselves may do no I/O. */
typedef struct km_recorder {
    _Atomic pid_t process; /* the one that started the thread, or 0 */
    pthread_t thread;
    sem_t stop;
} km_recorder;

struct kmint_context {
    km_jit *jit;
    _Atomic(const km_driver *) driver; /* NULL until something needs a GPU */
    atomic_uint_fast64_t loaded;
    km_recorder recorder;
    struct {
        km_pool *pool;       /* NULL until a call has had to compile */
        km_device device;    /* of the latest such call */
        kmint_context *next; /* in ahead.c's list of the contexts with a pool */
    } ahead;
    km_table plans;
    km_table fallbacks; /* plans that use a more general kernel; also marks the entries warned about */
    km_table recipes;   /* from the hash of a recipe to its loaded kernel */
    km_table kernels;
};

/* ---- device.c ---- */

/* Opens the driver if need be, and identifies the device context that a launch on `stream` runs in. */
kmint_status km_context_enter(kmint_context *context, void *stream, uint64_t *device_context);

/* ---- kernel.c ---- */

/* Finds the request's kernel in the device context, or fetches and loads it. */
kmint_status km_kernel_get(kmint_context *context, uint64_t device_context, const km_device *device,
                           km_request request, const kmint_kernel **kernel);

/* As kmint_kernel_load, with a request to start from. */
kmint_status km_user_kernel_get(kmint_context *context, const kmint_kernel_source *source, km_request request,
                                const kmint_kernel **kernel);
void km_kernels_free(kmint_context *context);

/* ---- plan.c ---- */

km_table_key km_plan_key(uint64_t device_context, const km_problem *problem);

/* Loads the kernel of the plan's recipe, and sets `plan->kernel`. `entry` is what the error of a miss tells
 * the user to warm. `request` gives the options of the fetch. */
kmint_status km_plan_load(kmint_context *context, const km_device *device, const km_problem *entry,
                          km_request request, km_plan *plan);

/* Inserts a copy of `draft`, and gives it as `plan`. If another thread has inserted the same key first, gives
 * that thread's plan instead. */
kmint_status km_plan_insert(km_table *table, const km_plan *draft, km_plan **plan);
void km_plans_free(kmint_context *context);

/* ---- registry.c ---- */

/* Finds or makes the plan that a call launches, and notes its use. */
kmint_status km_plan_for_call(kmint_context *context, const km_problem *problem, void *stream,
                              const km_plan **plan);

/* Finds or makes the plan of each launch in a sequence, and notes the use of the sequence's manifest entry.
 */
kmint_status km_plans_for_sequence(kmint_context *context, const km_sequence *sequence, void *stream,
                                   const km_plan **plans);

/* ---- fallback.c ---- */

/* For a plan whose kernel has just failed to load with the status `miss`. Makes one with a more general
 * kernel, or else returns `miss` with its message. */
kmint_status km_plan_fall_back(kmint_context *context, const km_device *device, const km_problem *entry,
                               km_plan draft, kmint_status miss, km_plan **plan);

/* ---- ahead.c ---- */

/* Starts to compile the entry's kernels in the background, if the context's settings ask for that. Those of
 * the `count` launches that the caller will make `next` come first. */
void km_compile_ahead(kmint_context *context, const km_device *device, const km_problem *entry,
                      const km_problem *next, size_t count);

/* Adds more work, for the device of the latest compile. It does nothing until a call has had to compile. */
void km_compile_ahead_more(kmint_context *context, km_pool_work work);
void km_compile_ahead_finish(kmint_context *context);

/* ---- seen.c ---- */

/* Records the plan's manifest entry, if a call has used it and it is not recorded yet. */
void km_plan_record(kmint_context *context, km_plan *plan);
void km_recorder_start(kmint_context *context);
void km_recorder_finish(kmint_context *context);
