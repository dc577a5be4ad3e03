/* kmint plan: merges models, manifests and what caches have recorded into one manifest. */
#include "base/error.h"
#include "cli/job.h"
#include "jit/probe.h"
#include "manifest/manifest.h"

#include <sys/stat.h>

enum { SEEN };

typedef struct seen_reader {
    const char *origin;
    km_workload *workload;
    kmint_status status;
} seen_reader;

static void add_seen_entry(const char *entry, void *user) {
    seen_reader *reader = user;
    if (reader->status == KMINT_OK)
        reader->status = km_manifest_parse_entry(reader->origin, entry, reader->workload);
}

/* `folder` is NULL for the environment's cache. */
static kmint_status read_seen(const char *folder, km_workload *workload) {
    seen_reader reader = {folder ? folder : "the cache", workload, KMINT_OK};
    KM_TRY(km_seen_each(folder, add_seen_entry, &reader));
    return reader.status;
}

static bool is_folder(const char *path) {
    struct stat file;
    return stat(path, &file) == 0 && S_ISDIR(file.st_mode);
}

static kmint_status gather(const km_args *args, km_workload *workload, km_buffer *notes) {
    const bool seen = args->own[SEEN] != NULL;
    if (!seen && args->operand_count == 0 && args->models.count == 0)
        return km_fail(KMINT_ERROR_INVALID, "there is no input; give --model CONFIG, --seen or a manifest");
    bool read[2] = {false, false};
    for (size_t i = 0; i == 0 || i < args->target_count; i++) {
        const bool fnuz = km_runs_fnuz(args->targets[i]);
        if (!read[fnuz])
            KM_TRY(km_read_models(args, fnuz, workload, notes));
        read[fnuz] = true;
    }

    size_t caches = seen ? args->caches.count : 0;
    for (size_t i = 0; i < caches; i++)
        KM_TRY(read_seen(args->caches.at[i], workload));
    for (size_t i = 0; i < args->operand_count; i++) {
        const bool is_cache = seen && is_folder(args->operands[i]);
        KM_TRY(is_cache ? read_seen(args->operands[i], workload)
                        : km_manifest_read(args->operands[i], workload));
        caches += is_cache;
    }
    if (seen && caches == 0)
        KM_TRY(read_seen(NULL, workload));
    if (workload->known.count == 0)
        return km_fail(KMINT_ERROR_CACHE, "no call has been recorded; run the program on this cache first "
                                          "(warming and preloading do not count)");
    return KMINT_OK;
}

static kmint_status run(const km_args *args) {
    km_workload workload = {0};
    km_buffer notes = {0};
    km_buffer manifest = {0};
    kmint_status status = gather(args, &workload, &notes);
    if (status == KMINT_OK) {
        km_print_notes(&notes);
        km_manifest_print(&workload, &manifest);
        status = km_buffer_status(&manifest);
    }
    if (status == KMINT_OK)
        fputs(manifest.data, stdout);
    km_buffer_free(&manifest);
    km_buffer_free(&notes);
    km_workload_free(&workload);
    return status;
}

const km_command km_command_plan = {
    .name = "plan",
    .operands = "[MANIFEST | CACHE]...",
    .summary = "Print the manifest of a model, or of the calls that caches have recorded",
    .takes = KM_TAKES_INPUTS | KM_TAKES_MANY_CACHES,
    .own = {[SEEN] = {"seen", 0, NULL,
                      "add the calls recorded in each cache that is named, or in the default one"}},
    .run = run,
};
