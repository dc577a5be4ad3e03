/* What a user is told about kernels that were not stored: the error where they will not be compiled, and the
 * notice where compiling them has taken long. Both give the command that warms them. */
#include "jit/fetch.h"

#include "base/error.h"
#include "base/util.h"

static void print_quoted(km_buffer *command, const char *word) {
    km_buffer_printf(command, "'");
    for (const char *letter = word; *letter; letter++)
        km_buffer_printf(command, *letter == '\'' ? "'\\%c'" : "%c", *letter);
    km_buffer_printf(command, "'");
}

/* ---- The error ---- */

/* The command works as it is in a shell that has this process's environment. */
static void print_warm_command(const km_fetch_job *job, km_buffer *command) {
    km_buffer_printf(command, "echo '{\"problems\": [%s]}' | KMINT_COMPILE=on-miss kmint warm - --target %s",
                     job->request->entry, job->request->unit->arch->name);
    const km_folder *folder = km_store_folder(job->jit->cache);
    if (!folder->named)
        return;
    km_buffer_printf(command, " --cache ");
    print_quoted(command, folder->path);
}

static kmint_status print_why_not_compiled(const km_fetch_job *job, km_buffer *message) {
    if (job->jit->may_compile) {
        km_query query;
        const km_compiler_info *compiler;
        const kmint_status status = km_jit_query(job->request, &query, &compiler); /* for its message */
        km_buffer_printf(message, "%s", kmint_last_error());
        return status;
    }
    km_buffer_printf(message, "compiling is forbidden (KMINT_COMPILE=never)");
    if (job->refused_count > 0) /* warming would find the refused code, and change nothing */
        return KMINT_ERROR_DRIVER;
    if (job->request->entry) {
        km_buffer_printf(message, "; to warm it, run: ");
        print_warm_command(job, message);
    } else {
        km_buffer_printf(message, "; load it once where compiling is allowed");
    }
    return KMINT_ERROR_NOT_CACHED;
}

kmint_status km_fail_miss(const km_fetch_job *job) {
    static const char *const reasons[] = {
        [KM_ABSENT] = "is not cached",
        [KM_OTHER_COMPILER] = "is cached only for another compiler",
        [KM_UNAVAILABLE] = "is not cached, or is in a tier that cannot be read",
        [KM_DAMAGED] = "is damaged where it is stored",
    };
    km_buffer message = {0};
    km_buffer_printf(&message, "%s for %s %s", job->request->problem, job->request->unit->arch->name,
                     job->refused_count ? "is stored only as code that does not load" : reasons[job->reason]);
    if (job->faults.size > 0)
        km_buffer_printf(&message, " (%s)", job->faults.data);
    km_buffer_printf(&message, ", and ");
    const kmint_status status = print_why_not_compiled(job, &message);
    km_set_error("%s", km_buffer_text(&message));
    km_buffer_free(&message);
    return status;
}

/* ---- The notice ---- */

static const double notice_after_seconds = 2;

/* Of the whole process, in microseconds. Threads that wait side by side count once. */
static _Atomic int64_t waited, counted_until;
static atomic_bool noticed;

void km_jit_note_wait(km_jit *jit, double start, const km_arch *arch, const char *manifest) {
    const int64_t now = (int64_t)(1e6 * km_now());
    const int64_t earlier = atomic_exchange(&counted_until, now);
    const int64_t added = now - km_max((int64_t)(1e6 * start), earlier);
    const double seconds = 1e-6 * (double)(atomic_fetch_add(&waited, added) + added);
    if (seconds < notice_after_seconds || atomic_exchange(&noticed, true))
        return;

    km_buffer command = {0};
    if (manifest) {
        km_buffer_printf(&command, "kmint warm ");
        print_quoted(&command, manifest);
    } else {
        km_buffer_printf(&command, "kmint plan --seen ");
        print_quoted(&command, km_store_name(jit->cache));
        km_buffer_printf(&command, " > seen.json && kmint warm seen.json");
    }
    km_log(
        &jit->logger, KMINT_LOG_WARNING,
        "this process has waited %.1f s for kernels to compile. To compile them beforehand%s: %s --target %s",
        seconds, manifest ? "" : ", run this once it has ended", km_buffer_text(&command), arch->name);
    km_buffer_free(&command);
}
