/* kmint pack: warms the cache, then seals the workload's kernels into one file. */
#include "cli/job.h"
#include "cli/places.h"

#include "base/error.h"

#include <errno.h>
#include <ftw.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OPTION_OUTPUT };

/* Before the compiles, so that a slip does not cost them. */
static kmint_status check_output(const km_args *args, const char *path) {
    if (!path || !path[0])
        return km_fail(KMINT_ERROR_INVALID, "pack needs -o FILE");
    if (strchr(path, ':'))
        return km_fail(KMINT_ERROR_INVALID,
                       "-o %s: a pack's path cannot hold a colon, which KMINT_PACKS splits at", path);
    const char *slash = strrchr(path, '/'), *dot = strrchr(path, '.');
    if (strcmp(slash ? slash + 1 : path, KM_STORE_FILE) == 0 || (dot && strcmp(dot, ".json") == 0))
        return km_fail(KMINT_ERROR_INVALID,
                       "-o %s: that is the name of a cache's database or of a manifest; try kernels.pack",
                       path);
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    const char *folder = dirname(copy);
    if (access(folder, W_OK | X_OK) != 0)
        return km_fail(KMINT_ERROR_INVALID, "-o %s: cannot write in %s: %s", path, folder, strerror(errno));
    struct stat output, input;
    if (stat(path, &output) != 0)
        return KMINT_OK;
    if (!S_ISREG(output.st_mode))
        return km_fail(KMINT_ERROR_INVALID, "-o %s: it exists and is not a regular file", path);
    for (size_t i = 0; i < args->operand_count + args->models.count; i++) {
        const char *name =
            i < args->operand_count ? args->operands[i] : args->models.at[i - args->operand_count];
        if (stat(name, &input) == 0 && input.st_dev == output.st_dev && input.st_ino == output.st_ino)
            return km_fail(KMINT_ERROR_INVALID, "-o %s: that would overwrite the input %s", path, name);
    }
    return KMINT_OK;
}

static bool can_warm(const km_settings *settings) {
    km_store *cache = km_settings_open_cache(settings);
    const bool usable = cache && !(km_store_folder(cache)->named && km_store_folder(cache)->diverted) &&
                        km_store_create(cache) != KM_UNAVAILABLE && km_store_heal(cache) != KM_UNAVAILABLE;
    km_store_close(cache);
    return usable;
}

static kmint_status fetch(km_jit *jit, const km_listed_kernel *kernel, km_buffer *sealed, km_record *record) {
    km_unit unit;
    km_request request;
    km_origin origin;
    KM_TRY(km_listed_kernel_request(kernel, &unit, &request));
    const kmint_status status = km_jit_fetch_record(jit, &request, sealed, record, &origin);
    km_unit_free(&unit);
    /* The cache names whichever problem first needed this code, which depends on its history. */
    record->problem = kernel->problem_text;
    return status;
}

static kmint_status seal(const km_kernel_list *list, const kmint_options *options, const char *path) {
    km_settings settings;
    km_jit *jit;
    KM_TRY(km_settings_read(options, &settings));
    settings.packs = "";              /* another pack may hold another compiler's code */
    settings.mode = KM_STORE_INSPECT; /* reading back what was just warmed is no hit */
    KM_TRY(km_jit_open_with(&settings, &jit));
    km_buffer *sealed = calloc(list->count, sizeof *sealed);
    km_record *records = calloc(list->count, sizeof *records);
    kmint_status status = sealed && records ? KMINT_OK : km_out_of_memory();
    for (size_t i = 0; status == KMINT_OK && i < list->count; i++)
        status = fetch(jit, &list->kernels[i], &sealed[i], &records[i]);
    if (status == KMINT_OK)
        status = km_pack_write(path, records, list->count);
    for (size_t i = 0; sealed && i < list->count; i++)
        km_buffer_free(&sealed[i]);
    free(sealed);
    free(records);
    km_jit_close(jit);
    return status;
}

static void report(const km_args *args, const km_job *job, const km_warm_counts *counts) {
    const char *path = args->own[OPTION_OUTPUT];
    struct stat file;
    const uint64_t bytes = stat(path, &file) == 0 ? (uint64_t)file.st_size : 0;
    if (!args->json) {
        km_print_line(stdout, "%s: %zu kernel%s for %zu target%s, %s (%zu compiled)", path, job->list.count,
                      km_plural(job->list.count), job->target_count, km_plural(job->target_count),
                      km_format_bytes(bytes).text, counts->compiled);
        return;
    }
    json_object *object = json_object_new_object();
    km_put_text(object, "pack", path);
    km_job_describe(job, object);
    km_put_count(object, "compiled", counts->compiled);
    km_put_count(object, "hits", counts->hits);
    km_put_count(object, "bytes", bytes);
    km_print_report(object);
}

static int remove_file(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

static kmint_status pack(const km_args *args, const km_job *job) {
    kmint_options options = args->options;
    km_settings settings;
    KM_TRY(km_settings_read(&options, &settings));

    /* Packs are the answer where no cache can be written, so baking one must not need it. */
    char scratch[PATH_MAX] = "";
    if (!can_warm(&settings)) {
        const char *temporary = getenv("TMPDIR");
        snprintf(scratch, sizeof scratch, "%s/kmint-XXXXXX", temporary && temporary[0] ? temporary : "/tmp");
        options.cache = mkdtemp(scratch);
        if (!options.cache)
            return km_fail(KMINT_ERROR_CACHE, "neither the cache nor %s can be written: %s", scratch,
                           strerror(errno));
    }
    km_warm_counts counts;
    kmint_status status = km_job_warm(job, &options, args->jobs, &counts);
    if (status == KMINT_OK)
        status = seal(&job->list, &options, args->own[OPTION_OUTPUT]);
    if (scratch[0])
        nftw(scratch, remove_file, 1, FTW_DEPTH | FTW_PHYS);
    if (status == KMINT_OK)
        report(args, job, &counts);
    return status;
}

static int run(const km_args *args) {
    kmint_status status = check_output(args, args->own[OPTION_OUTPUT]);
    if (status != KMINT_OK)
        return km_exit_status(status);
    km_job job;
    status = km_job_open(args, &job);
    if (status == KMINT_OK)
        status = pack(args, &job);
    km_job_free(&job);
    return km_exit_status(status);
}

const km_command km_command_pack = {
    .name = "pack",
    .operands = "-o FILE [MANIFEST...]",
    .summary = "Seal a workload's kernels into one read-only file, for KMINT_PACKS",
    .takes = KM_TAKES_INPUTS | KM_TAKES_CACHE | KM_TAKES_JOBS,
    .own = {[OPTION_OUTPUT] = {"output", 'o', "FILE", "the pack to write"}},
    .run = run,
};
