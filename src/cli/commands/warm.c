/* kmint warm: compiles what the cache lacks. */
#include "cli/output.h"
#include "cli/workers.h"

static void report(const km_args *args, const km_job *job, const km_warm_counts *counts) {
    if (args->json) {
        json_object *json = km_new_report();
        km_job_describe(job, json);
        km_put_count(json, "compiled", counts->compiled);
        km_put_count(json, "hits", counts->hits);
        km_put_count(json, "failed", counts->failed);
        km_put_count(json, "not_on_remote", counts->unshared);
        km_put_seconds(json, "seconds", counts->seconds);
        km_print_report(json);
        return;
    }
    km_buffer size = {0};
    km_job_print_size(job, &size);
    printf("%s: %zu compiled, %zu already cached", km_buffer_text(&size), counts->compiled, counts->hits);
    if (counts->failed)
        printf(", %zu failed", counts->failed);
    if (counts->unshared)
        printf(", %zu not on the remote", counts->unshared);
    printf(", in %.2f s\n", counts->seconds);
    km_buffer_free(&size);
}

static kmint_status run(const km_args *args) {
    km_job job;
    kmint_status status = km_job_open(args, &job);
    if (status == KMINT_OK) {
        km_warm_counts counts;
        status = km_job_warm(&job, &args->options, args->jobs, NULL, &counts);
        if (status != KMINT_ERROR_INVALID && status != KMINT_ERROR_UNSUPPORTED)
            report(args, &job, &counts);
    }
    km_job_free(&job);
    return status;
}

const km_command km_command_warm = {
    .name = "warm",
    .operands = "[MANIFEST]...",
    .summary = "Compile every kernel of manifests or a model into the cache",
    .takes = KM_TAKES_INPUTS | KM_TAKES_CACHE | KM_TAKES_JOBS,
    .cache_role = KM_MANAGES_CACHE,
    .run = run,
};
