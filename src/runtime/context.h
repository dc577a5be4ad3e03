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

/* The tensor maps of a plan's first launch. Later ones mostly differ from them only in their addresses. */
typedef struct km_first_maps {
    atomic_bool claimed; /* by the one thread that fills in the rest */
    atomic_int count;    /* zero until it has */
    km_tensor_map maps[KM_MAX_TENSOR_MAPS];
    unsigned char encoded[KM_MAX_TENSOR_MAPS][KM_TENSOR_MAP_BYTES];
} km_first_maps;

/* The entry of an op of several launches has one too, with no kernel, which only notes its use. */
struct km_plan {
    km_table_item item;
    _Atomic km_plan_use use;
    const kmint_kernel *kernel;
    const km_op *op;
    km_problem problem;
    km_recipe recipe;
    km_first_maps first;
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
        kmint_context *next; /* in ahead.c's list of the contexts with a pool */
    } ahead;
    km_table plans;
    km_table fallbacks; /* plans with a more general kernel, and a mark for each entry that has had one */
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

/* Loads the kernel of a draft's recipe. `entry` is what a miss tells the user to warm. `request` is
 * filled in with the unit and the texts. */
kmint_status km_plan_load(kmint_context *context, const km_device *device, const km_problem *entry,
                          km_request request, km_plan *plan);

/* Gives the table's plan under the draft's key: a copy of the draft, unless another thread was first. */
kmint_status km_plan_file(km_table *table, const km_plan *draft, km_plan **plan);
void km_plans_free(kmint_context *context);

/* ---- registry.c ---- */

/* Finds or makes the plan that a call launches, and notes its use. */
kmint_status km_plan_for_call(kmint_context *context, const km_problem *problem, void *stream,
                              const km_plan **plan);

/* The same for each launch of a sequence. The use that it notes is that of the sequence's entry. */
kmint_status km_plans_for_sequence(kmint_context *context, const km_sequence *sequence, void *stream,
                                   const km_plan **plans);

/* ---- fallback.c ---- */

/* For a draft whose kernel has just failed to load with the status `miss`. Files a plan with a more general
 * kernel, or else returns `miss` with its message. */
kmint_status km_plan_fall_back(kmint_context *context, const km_device *device, const km_problem *entry,
                               km_plan draft, kmint_status miss, km_plan **plan);

/* ---- ahead.c ---- */

/* Starts to compile the entry's kernels in the background, if the context's settings ask for that. */
void km_compile_ahead(kmint_context *context, const km_device *device, const km_problem *entry);
void km_compile_ahead_finish(kmint_context *context);

/* ---- seen.c ---- */

/* Records the plan's manifest entry, if a call has used it and it is not recorded yet. */
void km_plan_record(kmint_context *context, km_plan *plan);
void km_recorder_start(kmint_context *context);
void km_recorder_finish(kmint_context *context);
