/* kmint pack: seals a workload's kernels into one file, and warms the cache on the way if it can. */
#include "base/error.h"
#include "base/util.h"
#include "cli/places.h"
#include "cli/workers.h"

#include <stdlib.h>
#include <string.h>

enum { OPTION_OUTPUT };

/* Before the compiles, so that a mistake in the path does not waste them. */
static kmint_status check_output(const char *path) {
    if (!path || !path[0])
        return km_fail(KMINT_ERROR_INVALID, "pack needs -o FILE");
    if (strchr(path, ':'))
        return km_fail(KMINT_ERROR_INVALID,
                       "-o %s: a pack's path cannot hold a colon, which KMINT_PACKS splits at", path);
    const char *dot = strrchr(path, '.');
    if (dot && strcmp(dot, ".json") == 0)
        return km_fail(KMINT_ERROR_INVALID, "-o %s: that is the name of a manifest; try kernels.pack", path);
    return km_pack_check_output(path);
}

static int compare_keys(const void *left, const void *right) {
    return memcmp(&((const km_listed_kernel *)left)->key, &((const km_listed_kernel *)right)->key,
                  sizeof(km_key));
}

typedef struct pack_input {
    const km_kernel_list *list;
    km_spool *spool;
    km_buffer sealed;
    km_code_versions versions;
} pack_input;

static kmint_status read_record(size_t index, km_record *record, void *user) {
    pack_input *input = user;
    KM_TRY(km_spool_get(input->spool, index, &input->sealed, record));
    /* The cache names whichever problem first needed this code, which depends on its history. */
    record->problem = input->list->kernels[index].problem_text;
    int *newest = &input->versions.newest[input->list->kernels[index].arch->vendor];
    *newest = (int)km_max(*newest, record->compiler_version);
    return KMINT_OK;
}

static void report(const km_args *args, const km_job *job, const km_warm_counts *counts,
                   const km_code_versions *versions) {
    const char *path = args->own[OPTION_OUTPUT];
    struct stat file;
    const uint64_t bytes = stat(path, &file) == 0 ? (uint64_t)file.st_size : 0;
    json_object *json = km_new_report();
    km_put_text(json, "pack", path);
    km_job_describe(job, json);
    km_put_count(json, "compiled", counts->compiled);
    km_put_count(json, "hits", counts->hits);
    km_put_count(json, "bytes", bytes);
    km_buffer text = {0};
    km_job_print_size(job, &text);
    km_buffer_printf(&text, ", %s (%zu compiled)", km_format_bytes(bytes).text, counts->compiled);
    km_describe_oldest_drivers(versions, &text, json);
    if (args->json)
        km_print_report(json_object_get(json));
    else
        km_print_line(stdout, "%s: %s", path, km_buffer_text(&text));
    json_object_put(json);
    km_buffer_free(&text);
}

static kmint_status pack(const km_args *args, km_job *job) {
    const char *path = args->own[OPTION_OUTPUT];
    /* In order of key, so that the pack's bytes do not depend on the order of the inputs. */
    qsort(job->list.kernels, job->list.count, sizeof *job->list.kernels, compare_keys);
    pack_input input = {.list = &job->list};
    KM_TRY(km_spool_open(path, job->list.count, &input.spool));
    km_warm_counts counts;
    kmint_status status = km_job_warm(job, &args->options, args->jobs, input.spool, &counts);
    if (status == KMINT_OK)
        status = km_pack_write(path, job->list.count, read_record, &input);
    km_spool_close(input.spool);
    km_buffer_free(&input.sealed);
    if (status == KMINT_OK)
        report(args, job, &counts, &input.versions);
    return status;
}

static kmint_status run(const km_args *args) {
    KM_TRY(check_output(args->own[OPTION_OUTPUT]));
    km_job job;
    kmint_status status = km_job_open(args, &job);
    if (status == KMINT_OK)
        status = pack(args, &job);
    km_job_free(&job);
    return status;
}

const km_command km_command_pack = {
    .name = "pack",
    .operands = "-o FILE [MANIFEST...]",
    .summary = "Seal a workload's kernels into one read-only file, for KMINT_PACKS",
    .takes = KM_TAKES_INPUTS | KM_TAKES_CACHE | KM_TAKES_JOBS,
    .cache_role = KM_FOLLOWS_CALLS,
    .own = {[OPTION_OUTPUT] = {"output", 'o', "FILE", "the pack to write"}},
    .run = run,
};
