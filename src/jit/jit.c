/* Fetching a kernel: it is looked for in each tier (packs, the cache, the remote). If none has it, it is
 * compiled under its key's lock, and stored. */
#include "jit/jit.h"

#include "base/error.h"
#include "base/util.h"
#include "jit/compile.h"
#include "jit/fetch.h"
#include "jit/packs.h"
#include "store/lock.h"

#include <string.h>

static const km_counter hit_counters[] = {KM_PACK_HITS, KM_CACHE_HITS, KM_REMOTE_HITS};
static const char *const tier_names[] = {"a pack", "the cache", "the remote"};

static void count(km_jit *jit, km_counter counter, int64_t amount) {
    jit->counts[counter] += amount;
    km_store_count(jit->cache, counter, amount);
}

void km_jit_count_fallback(km_jit *jit) {
    count(jit, KM_FALLBACKS, 1);
}

static bool is_warming(const km_request *request) {
    return request->must_store || request->for_pack;
}

static bool can_compile(const km_fetch_job *job) {
    return job->jit->may_compile && job->compiler;
}

/* Logs a tier's fault once per context, and remembers it for the error message if this fetch fails. */
static void note_fault(const char *message, void *user) {
    km_fetch_job *job = user;
    km_jit_warn(job->jit, message);
    if (!strstr(km_buffer_text(&job->faults), message))
        km_buffer_printf(&job->faults, "%s%s", job->faults.size ? "; " : "", message);
}

static bool note_lookup(km_fetch_job *job, km_origin origin, km_outcome outcome) {
    if (outcome >= KM_UNAVAILABLE)
        note_fault(kmint_last_error(), job);
    if (outcome != KM_DONE) {
        job->reason = km_worse(job->reason, outcome);
        return false;
    }
    job->origin = origin;
    count(job->jit, hit_counters[origin], !job->request->ahead);
    km_log(&job->jit->logger, KMINT_LOG_DEBUG, "found %s in %s", job->request->problem, tier_names[origin]);
    return true;
}

static bool in_packs(km_fetch_job *job) {
    return note_lookup(job, KM_FROM_PACK,
                       km_jit_find_in_packs(job->jit, &job->query, job->sealed, job->record));
}

static bool in_cache(km_fetch_job *job) {
    return note_lookup(job, KM_FROM_CACHE,
                       km_store_find(job->jit->cache, &job->query, job->sealed, job->record));
}

/* After a failure the remote is skipped for a while, but only on a host that can compile instead. */
static bool on_remote(km_fetch_job *job) {
    km_remote *remote = job->jit->remote;
    return remote && note_lookup(job, KM_FROM_REMOTE,
                                 (can_compile(job) ? km_remote_find : km_remote_insist)(
                                     remote, &job->query, job->sealed, job->record));
}

static kmint_status store_in_cache(km_fetch_job *job) {
    km_jit *jit = job->jit;
    const bool must_store = job->request->must_store || job->request->ahead;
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

static kmint_status compile(km_fetch_job *job) {
    static const km_counter misses[] = {[KM_ABSENT] = KM_MISSES_ABSENT,
                                        [KM_OTHER_COMPILER] = KM_MISSES_COMPILER,
                                        [KM_UNAVAILABLE] = KM_MISSES_UNAVAILABLE,
                                        [KM_DAMAGED] = KM_MISSES_DAMAGED};
    km_jit *jit = job->jit;
    const km_request *request = job->request;
    if (can_compile(job) && request->before_compile)
        KM_TRY(request->before_compile(request->user));
    count(jit, misses[job->reason], !request->ahead);
    if (!can_compile(job))
        return km_fail_miss(job);
    const double start = km_now();
    KM_TRY(km_compile_record(request, job->compiler, job->sealed, job->record));
    const double seconds = km_now() - start;
    job->origin = KM_FROM_COMPILER;
    count(jit, KM_COMPILED, 1);
    count(jit, KM_COMPILE_MICROSECONDS, (int64_t)(1e6 * seconds));
    km_log(&jit->logger, KMINT_LOG_INFO, "compiled %s for %s in %.2f s as %s%s", request->problem,
           job->record->target, seconds, km_key_format(request->key).hex, request->ahead ? ", ahead" : "");
    return KMINT_OK;
}

static kmint_status lock_key(km_fetch_job *job, km_lock *lock) {
    km_jit *jit = job->jit;
    const km_request *request = job->request;
    const double seconds = request->skip_if_locked ? 0 : jit->deadlines.compile;
    if (km_lock_acquire(km_store_folder(jit->cache)->path, request->key, seconds, lock))
        return KMINT_OK;
    if (request->skip_if_locked)
        return km_fail(KMINT_ERROR_NOT_CACHED, "%s is being compiled already", request->problem);
    km_log(&jit->logger, KMINT_LOG_WARNING, "another process has been compiling %s for %g s; not waiting",
           request->problem, seconds);
    return KMINT_OK;
}

/* Whoever holds the key's lock asks the remote and compiles; the others then find the result in the cache. */
static kmint_status fetch_on_miss(km_fetch_job *job) {
    km_jit *jit = job->jit;
    km_lock lock = {.file = -1};
    const bool exclusive =
        (jit->remote || can_compile(job)) && km_jit_report(jit, km_store_create(jit->cache)) == KM_DONE;
    if (exclusive)
        KM_TRY(lock_key(job, &lock));
    if (job->request->ahead && lock.file < 0)
        return km_fail(KMINT_ERROR_CACHE, "the cache takes no writes");

    kmint_status status = KMINT_OK;
    if (!exclusive || !in_cache(job)) {
        /* Warming may copy from a pack, but only the installed compiler's code. */
        if (!(is_warming(job->request) && in_packs(job)) && !on_remote(job))
            status = compile(job);
        if (status == KMINT_OK)
            status = store_in_cache(job);
    }
    km_lock_release(&lock);
    return status;
}

void km_jit_prepare_to_warm(km_jit *jit) {
    if (!jit->cache_examined && km_store_heal(jit->cache) == KM_DAMAGED)
        km_jit_report(jit, KM_DAMAGED);
    jit->cache_examined = true;
}

/* A pack's code is used whichever compiler made it, so a hit here needs no compiler to be installed. */
static bool served_by_packs(km_fetch_job *job) {
    const km_request *request = job->request;
    if (in_packs(job))
        return true;
    if (request->is_current)
        km_jit_review_packs(job->jit, request->unit->arch, request->driver_version, request->is_current,
                            note_fault, job);
    return false;
}

static kmint_status find_or_compile(km_fetch_job *job) {
    km_jit *jit = job->jit;
    const km_request *request = job->request;
    job->reason = KM_ABSENT;
    job->query = (km_query){.key = request->key,
                            .driver_version = request->driver_version,
                            .refused = job->refused,
                            .refused_count = job->refused_count};
    if (is_warming(request))
        km_jit_prepare_to_warm(jit);
    else if (served_by_packs(job))
        return KMINT_OK;

    km_query installed;
    km_jit_query(request, &installed, &job->compiler);
    job->query.compiler = installed.compiler;
    if (!in_cache(job)) {
        const double start = km_now();
        KM_TRY(fetch_on_miss(job));
        /* A hit in the cache at this point means that another thread or process was compiling it. */
        if (job->caller_waits && can_compile(job) && job->origin != KM_FROM_REMOTE)
            km_jit_note_wait(jit, start, request->unit->arch, request->manifest);
    }
    if (jit->remote && job->origin == KM_FROM_COMPILER && !is_warming(request))
        km_jit_report(jit, km_remote_put(jit->remote, job->record));
    return KMINT_OK;
}

kmint_status km_jit_fetch_record(km_jit *jit, const km_request *request, km_buffer *sealed, km_record *record,
                                 km_origin *origin) {
    km_fetch_job job = {.jit = jit, .request = request, .sealed = sealed, .record = record};
    const kmint_status status = find_or_compile(&job);
    km_buffer_free(&job.faults);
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

/* Fetches again whenever the driver refuses stored code. Loading can wait for running kernels, so it happens
 * with no lock of the cache held. */
static kmint_status fetch_until_loaded(km_fetch_job *job, km_code_loader load, void *user) {
    for (;;) {
        KM_TRY(find_or_compile(job));
        const km_record *record = job->record;
        const kmint_status status = load(record->code, record->code_size, user);
        if (status != KMINT_ERROR_DRIVER || job->origin == KM_FROM_COMPILER ||
            job->refused_count == KM_MOST_REFUSALS)
            return status;
        job->refused[job->refused_count++] = km_checksum(record->code, record->code_size);
        count(job->jit, hit_counters[job->origin], -1);
        km_set_error("code of %s in %s counts as a miss: %s", record->compiler, tier_names[job->origin],
                     kmint_last_error());
        note_fault(kmint_last_error(), job);
    }
}

kmint_status km_jit_load(km_jit *jit, const km_request *request, km_code_loader load, void *user) {
    if (request->code)
        return load(request->code->data, request->code->size, user);
    km_buffer sealed = {0};
    km_record record = {0};
    km_fetch_job job = {
        .jit = jit, .request = request, .caller_waits = true, .sealed = &sealed, .record = &record};
    const kmint_status status = fetch_until_loaded(&job, load, user);
    km_buffer_free(&job.faults);
    km_buffer_free(&sealed);
    return status;
}

void km_jit_share(km_jit *jit, const km_record *record) {
    if (!jit->remote)
        return;
    /* Looking before writing lets a user with read-only access pass, if the remote has the kernel already. */
    km_buffer sealed = {0};
    km_record found;
    const km_query query = {.key = record->key, .compiler = record->compiler};
    if (km_jit_report(jit, km_remote_find(jit->remote, &query, &sealed, &found)) != KM_DONE)
        km_jit_report(jit, km_remote_put(jit->remote, record));
    km_buffer_free(&sealed);
}
