/* Loading a whole manifest before a server serves.
 *
 * Kernels are loaded one by one for as long as they are stored. At the first that is not, all the missing
 * ones are compiled on all cores, and the loading starts over. */
#include "base/util.h"
#include "manifest/manifest.h"
#include "runtime/context.h"

#include <unistd.h>

enum { POLL_MICROSECONDS = 10000 };

typedef struct preloading {
    kmint_context *context;
    uint64_t device_context;
    km_device device;
    km_workload workload;
    km_request request; /* what each kernel's request starts from */
    bool must_compile;
} preloading;

static kmint_status load_problem(const km_problem *problem, void *user) {
    const preloading *job = user;
    return km_preload_problem(job->context, problem, job->request);
}

static kmint_status load_workload(preloading *job) {
    const km_workload *workload = &job->workload;
    KM_TRY(km_workload_expand(workload, load_problem, job));
    /* An op of several launches also has a plan with no kernel, in which a call notes its use. */
    for (size_t i = 0; i < workload->entry_count; i++) {
        const km_op *op = km_op_at((km_op_id)workload->entries[i].op);
        if (op->compose) {
            const km_problem without_row_limit = op->entry_of(&workload->entries[i]);
            KM_TRY(load_problem(&without_row_limit, job));
        }
    }
    for (size_t i = 0; i < workload->user_kernel_count; i++) {
        const kmint_kernel *kernel = NULL;
        const km_user_kernel *listed = &workload->user_kernels[i];
        const kmint_status status = km_user_kernel_get(job->context, &listed->source, job->request, &kernel);
        if (status != KMINT_OK)
            return km_fail(status, "%s%s", km_buffer_text(&listed->origin), kmint_last_error());
    }
    return KMINT_OK;
}

static kmint_status stop_before_compiling(void *user) {
    preloading *job = user;
    job->must_compile = true;
    return KMINT_ERROR_NOT_CACHED;
}

/* A failure here recurs in load_workload, which reports it. */
static void load_compiled(km_request request, void *user) {
    const preloading *job = user;
    const kmint_kernel *kernel = NULL;
    km_kernel_get(job->context, job->device_context, &job->device, request, &kernel);
}

/* The caller compiles too, and between its compiles loads what has been finished. */
static kmint_status compile_missing(preloading *job) {
    km_jit *jit = job->context->jit;
    KM_TRY(km_context_enter(job->context, NULL, &job->device_context));
    KM_TRY(job->context->driver->describe(&job->device));
    km_pool *pool = km_pool_create(jit, KM_POOL_PRELOAD);
    const kmint_status status =
        pool ? km_pool_add(pool, (km_pool_work){.workload = &job->workload}, &job->device)
             : km_out_of_memory();
    if (status == KMINT_OK) {
        const double start = km_now();
        km_pool_start(pool, 0);
        for (bool busy = true; busy;) {
            if (!km_pool_compile_next(pool) && (busy = km_pool_is_running(pool)))
                usleep(POLL_MICROSECONDS);
            km_pool_take_compiled(pool, load_compiled, job);
            km_jit_note_wait(jit, start, job->device.arch, job->request.manifest);
        }
    }
    km_pool_destroy(pool);
    return status;
}

static kmint_status load_or_compile(preloading *job) {
    job->request.before_compile = stop_before_compiling;
    job->request.user = job;
    const kmint_status status = load_workload(job);
    if (!job->must_compile)
        return status;
    KM_TRY(compile_missing(job));
    job->request.before_compile = NULL;
    return load_workload(job);
}

/* Takes the manifest's path or else its text. */
static kmint_status preload(kmint_context *context, const char *path, const char *text) {
    preloading job = {.context = context, .request.manifest = path};
    kmint_status status =
        path ? km_manifest_read(path, &job.workload) : km_manifest_parse(text, &job.workload);
    if (status == KMINT_OK)
        status = load_or_compile(&job);
    km_workload_free(&job.workload);
    return status;
}

kmint_status kmint_preload(kmint_context *context, const char *manifest_path) {
    KM_TRY(km_check_pointer(__func__, "context", context));
    KM_TRY(km_check_pointer(__func__, "manifest_path", manifest_path));
    return preload(context, manifest_path, NULL);
}

kmint_status kmint_preload_json(kmint_context *context, const char *manifest_text) {
    KM_TRY(km_check_pointer(__func__, "context", context));
    KM_TRY(km_check_pointer(__func__, "manifest_text", manifest_text));
    return preload(context, NULL, manifest_text);
}
