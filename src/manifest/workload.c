#include "manifest/workload.h"

#include "base/error.h"
#include "manifest/array.h"

kmint_status km_check_problem_count(size_t count) {
    if (count > KM_MAX_PROBLEMS)
        return km_fail(KMINT_ERROR_INVALID, "the inputs hold more than %d problems, which is the limit",
                       KM_MAX_PROBLEMS);
    return KMINT_OK;
}

kmint_status km_workload_add(km_workload *workload, km_problem entry) {
    KM_TRY(km_op_at((km_op_id)entry.op)->complete(&entry));
    bool added = false;
    KM_TRY(km_key_set_add_bytes(&workload->known, &entry, sizeof entry, 0, &added));
    if (!added)
        return KMINT_OK;
    km_problem *entries = km_array_grow(workload->entries, workload->entry_count, sizeof entry);
    if (!entries)
        return km_out_of_memory();
    workload->entries = entries;
    entries[workload->entry_count++] = entry;
    return km_check_problem_count(workload->known.count);
}

kmint_status km_workload_add_user_kernel(km_workload *workload, km_user_kernel kernel) {
    bool added = false;
    const kmint_status status = km_key_set_add(&workload->known, kernel.identity, &added);
    km_user_kernel *kernels =
        added ? km_array_grow(workload->user_kernels, workload->user_kernel_count, sizeof kernel) : NULL;
    if (!kernels) {
        km_user_kernel_free(&kernel);
        return added ? km_out_of_memory() : status;
    }
    workload->user_kernels = kernels;
    kernels[workload->user_kernel_count++] = kernel;
    return km_check_problem_count(workload->known.count);
}

kmint_status km_workload_expand(const km_workload *workload, km_problem_visitor visit, void *user) {
    for (size_t i = 0; i < workload->entry_count; i++) {
        const km_problem *entry = &workload->entries[i];
        const kmint_status status = km_op_at((km_op_id)entry->op)->expand(entry, visit, user);
        if (status != KMINT_OK) {
            km_buffer text = {0};
            km_problem_print(entry, &text);
            km_set_error("entry %s: %s", km_buffer_text(&text), kmint_last_error());
            km_buffer_free(&text);
            return status;
        }
    }
    return KMINT_OK;
}

void km_workload_free(km_workload *workload) {
    for (size_t i = 0; i < workload->user_kernel_count; i++)
        km_user_kernel_free(&workload->user_kernels[i]);
    free(workload->user_kernels);
    free(workload->entries);
    km_key_set_free(&workload->known);
    *workload = (km_workload){0};
}
