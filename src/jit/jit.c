/* A fetch: each tier in turn, then the compiler under the key's lock, then the write back. */
#include "jit/jit.h"

#include "base/error.h"
#include "base/util.h"
#include "jit/compile.h"
#include "jit/tiers.h"
#include "store/lock.h"

typedef struct fetch {
    km_jit *jit;
    const km_request *request;
    km_query query;
    const km_compiler_info *compiler; /* NULL if this host cannot compile */
    km_outcome reason;                /* why the tiers tried so far missed */
    km_buffer *sealed;
    km_record *record;
    km_origin origin;
} fetch;

static void count(km_jit *jit, km_counter counter, int64_t amount) {
    jit->counts[counter] += amount;
    km_store_count(jit->cache, counter, amount);
}

static bool hit(fetch *job, km_origin origin, km_outcome outcome) {
    static const km_counter counters[] = {KM_PACK_HITS, KM_CACHE_HITS, KM_REMOTE_HITS};
    static const char *const tiers[] = {"a pack", "the cache", "the remote"};
    if (outcome != KM_DONE) {
        job->reason = km_worse(job->reason, outcome);
        return false;
    }
    job->origin = origin;
    count(job->jit, counters[origin], 1);
    km_log(&job->jit->logger, KMINT_LOG_DEBUG, "found %s in %s", job->request->problem, tiers[origin]);
    return true;
}

static bool in_packs(fetch *job, const km_query *query) {
    const km_store *pack;
    return hit(job, KM_FROM_PACK, km_jit_find_in_packs(job->jit, query, job->sealed, job->record, &pack));
}

static bool in_cache(fetch *job) {
    const km_outcome outcome = km_store_find(job->jit->cache, &job->query, job->sealed, job->record);
    return hit(job, KM_FROM_CACHE, km_jit_report(job->jit, outcome));
}

static bool on_remote(fetch *job) {
    km_jit *jit = job->jit;
    return jit->remote &&
           hit(job, KM_FROM_REMOTE,
               km_jit_report(jit, km_remote_find(jit->remote, &job->query, job->sealed, job->record)));
}

static kmint_status keep(fetch *job) {
    km_jit *jit = job->jit;
    const bool must_store = job->request->must_store;
    km_outcome outcome = km_store_put(jit->cache, job->record, must_store);
    if (outcome == KM_DAMAGED) {
        km_jit_report(jit, outcome);
        outcome = km_store_put(jit->cache, job->record, must_store);
    }
    if (outcome == KM_DONE)
        return KMINT_OK;
    count(jit, KM_STORE_FAILURES, 1);
    if (must_store)
        return KMINT_ERROR_CACHE;
    km_jit_report(jit, outcome);
    return KMINT_OK;
}

/* It must work when pasted into a shell that has this process's environment. */
static void print_warm_command(const fetch *job, km_buffer *command) {
    km_buffer_printf(command, "echo '{\"problems\": [%s]}' | KMINT_COMPILE=on-miss kmint warm - --target %s",
                     job->request->entry, job->request->unit->arch->name);
    const km_folder *folder = km_store_folder(job->jit->cache);
    if (!folder->named)
        return;
    km_buffer_printf(command, " --cache '");
    for (const char *letter = folder->path; *letter; letter++)
        km_buffer_printf(command, *letter == '\'' ? "'\\%c'" : "%c", *letter);
    km_buffer_printf(command, "'");
}

static kmint_status refuse_to_compile(const fetch *job) {
    static const char *const reasons[] = {
        [KM_ABSENT] = "is not cached",
        [KM_OTHER_COMPILER] = "is cached only for another compiler",
        [KM_UNAVAILABLE] = "is not cached, or its cache or pack cannot be read",
        [KM_DAMAGED] = "is damaged in its cache or pack",
    };
    const km_request *request = job->request;
    const char *target = request->unit->arch->name;
    if (job->jit->may_compile) {
        km_query query;
        const km_compiler_info *compiler;
        const kmint_status status = km_jit_query(request, &query, &compiler); /* for its message */
        return km_fail(status, "%s for %s %s, and %s", request->problem, target, reasons[job->reason],
                       kmint_last_error());
    }
    km_set_error("%s for %s %s, and compiling is forbidden (KMINT_COMPILE=never)", request->problem, target,
                 reasons[job->reason]);
    if (!request->entry)
        return km_fail(KMINT_ERROR_NOT_CACHED, "%s; load it once where compiling is allowed",
                       kmint_last_error());
    km_buffer command = {0};
    print_warm_command(job, &command);
    km_set_error("%s; to warm it, run: %s", kmint_last_error(), km_buffer_text(&command));
    km_buffer_free(&command);
    return KMINT_ERROR_NOT_CACHED;
}

static kmint_status compile(fetch *job) {
    static const km_counter misses[] = {[KM_ABSENT] = KM_MISSES_ABSENT,
                                        [KM_OTHER_COMPILER] = KM_MISSES_COMPILER,
                                        [KM_UNAVAILABLE] = KM_MISSES_UNAVAILABLE,
                                        [KM_DAMAGED] = KM_MISSES_DAMAGED};
    km_jit *jit = job->jit;
    count(jit, misses[job->reason], 1);
    if (!jit->may_compile || !job->compiler)
        return refuse_to_compile(job);
    const double start = km_now();
    KM_TRY(km_compile_record(job->request, job->compiler, job->sealed, job->record));
    const double seconds = km_now() - start;
    job->origin = KM_FROM_COMPILER;
    count(jit, KM_COMPILED, 1);
    count(jit, KM_COMPILE_MICROSECONDS, (int64_t)(1e6 * seconds));
    km_log(&jit->logger, KMINT_LOG_INFO, "compiled %s for %s in %.2f s as %s", job->request->problem,
           job->record->target, seconds, km_key_format(job->request->key).hex);
    return KMINT_OK;
}

/* Whoever holds the key's lock asks the remote and compiles; the others then find the result in the cache. */
static kmint_status fill_cache(fetch *job) {
    km_jit *jit = job->jit;
    km_lock lock = {.file = -1};
    const bool exclusive = (jit->remote || (jit->may_compile && job->compiler)) &&
                           km_jit_report(jit, km_store_create(jit->cache)) == KM_DONE;
    if (exclusive &&
        !km_lock_acquire(km_store_folder(jit->cache)->path, job->query.key, jit->deadlines.compile, &lock))
        km_log(&jit->logger, KMINT_LOG_WARNING, "another process has been compiling %s for %g s; not waiting",
               job->request->problem, jit->deadlines.compile);

    kmint_status status = KMINT_OK;
    if (!exclusive || !in_cache(job)) {
        /* Warming may copy from a pack, but only what the cache would serve. */
        if (!(job->request->must_store && in_packs(job, &job->query)) && !on_remote(job))
            status = compile(job);
        if (status == KMINT_OK)
            status = keep(job);
    }
    km_lock_release(&lock);
    return status;
}

/* Damage found halfway would set aside what the first half had stored, so warming looks for it first. */
static kmint_status prepare_to_warm(km_jit *jit) {
    const km_folder *folder = km_store_folder(jit->cache);
    if (folder->named && folder->diverted)
        return km_fail(
            KMINT_ERROR_CACHE,
            "the cache folder is on a network file system, where SQLite's locks are not safe; use a "
            "local folder, or share kernels with `kmint pack -o FILE` and KMINT_PACKS");
    if (jit->cache_examined)
        return KMINT_OK;
    if (km_store_heal(jit->cache) == KM_DAMAGED)
        km_jit_report(jit, KM_DAMAGED);
    jit->cache_examined = true;
    return KMINT_OK;
}

static kmint_status run(fetch *job) {
    km_jit *jit = job->jit;
    const km_request *request = job->request;
    /* A pack is an operator's pin: it serves whichever compiler made it, and before any is looked for. */
    const km_query pinned = {.key = request->key, .driver_version = request->driver_version};
    if (request->must_store)
        KM_TRY(prepare_to_warm(jit));
    else if (in_packs(job, &pinned))
        return KMINT_OK;

    km_jit_query(request, &job->query, &job->compiler);
    if (!in_cache(job))
        KM_TRY(fill_cache(job));
    /* Warming also shares what this node had before it had a remote. */
    const bool share =
        job->origin == KM_FROM_COMPILER || (request->must_store && job->origin != KM_FROM_REMOTE);
    if (jit->remote && share)
        km_jit_report(jit, km_remote_put(jit->remote, job->record));
    return KMINT_OK;
}

kmint_status km_jit_fetch_record(km_jit *jit, const km_request *request, km_buffer *sealed, km_record *record,
                                 km_origin *origin) {
    fetch job = {.jit = jit, .request = request, .reason = KM_ABSENT, .sealed = sealed, .record = record};
    const kmint_status status = run(&job);
    *origin = job.origin;
    return status;
}

kmint_status km_jit_fetch(km_jit *jit, const km_request *request, km_buffer *code, km_origin *origin) {
    km_buffer sealed = {0};
    km_record record = {0};
    const kmint_status status = km_jit_fetch_record(jit, request, &sealed, &record, origin);
    if (status == KMINT_OK)
        km_buffer_append(code, record.code, record.code_size);
    km_buffer_free(&sealed);
    return status == KMINT_OK ? km_buffer_status(code) : status;
}
