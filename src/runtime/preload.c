/* Loading a whole manifest before a server serves. */
#include "manifest/manifest.h"
#include "runtime/context.h"

static kmint_status load_problem(const km_problem *problem, void *context) {
    return km_preload_problem(context, problem);
}

static kmint_status load_workload(kmint_context *context, const km_workload *workload) {
    KM_TRY(km_workload_expand(workload, load_problem, context));
    for (size_t i = 0; i < workload->entry_count; i++)
        if (km_op_at((km_op_id)workload->entries[i].op)->compose)
            KM_TRY(km_preload_sequence(context, &workload->entries[i]));
    for (size_t i = 0; i < workload->user_kernel_count; i++) {
        const kmint_kernel *kernel = NULL;
        KM_TRY(kmint_kernel_load(context, &workload->user_kernels[i].source, &kernel));
    }
    return KMINT_OK;
}

static kmint_status preload(kmint_context *context, const char *manifest,
                            kmint_status (*read)(const char *, km_workload *)) {
    km_workload workload = {0};
    kmint_status status = read(manifest, &workload);
    if (status == KMINT_OK)
        status = load_workload(context, &workload);
    km_workload_free(&workload);
    return status;
}

kmint_status kmint_preload(kmint_context *context, const char *manifest_path) {
    KM_TRY(km_check_pointer(__func__, "context", context));
    KM_TRY(km_check_pointer(__func__, "manifest_path", manifest_path));
    return preload(context, manifest_path, km_manifest_read);
}

kmint_status kmint_preload_json(kmint_context *context, const char *manifest_text) {
    KM_TRY(km_check_pointer(__func__, "context", context));
    KM_TRY(km_check_pointer(__func__, "manifest_text", manifest_text));
    return preload(context, manifest_text, km_manifest_parse);
}
