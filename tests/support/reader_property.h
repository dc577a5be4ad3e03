/* What holds for any text that the manifest and config readers are given. The seeded test and the fuzzer
 * share it. */
#pragma once

#include "manifest/manifest.h"
#include "model/model.h"

#include <string.h>

/* Returns what is wrong with the outcome of a read, or NULL: a refusal must be one of bad input and name its
 * source, and what was accepted must print as a manifest that reads back the same. */
static inline const char *km_reader_fault(kmint_status status, const char *source,
                                          const km_workload *workload) {
    if (status != KMINT_OK && status != KMINT_ERROR_INVALID && status != KMINT_ERROR_UNSUPPORTED)
        return "the status is not one of bad input";
    if (status != KMINT_OK)
        return strncmp(kmint_last_error(), source, strlen(source)) != 0 ? "the message names no file" : NULL;
    km_workload again = {0};
    km_buffer first = {0}, second = {0};
    km_manifest_print(workload, &first);
    const bool same = km_manifest_parse(first.data, &again) == KMINT_OK &&
                      (km_manifest_print(&again, &second), strcmp(first.data, second.data) == 0);
    km_buffer_free(&first);
    km_buffer_free(&second);
    km_workload_free(&again);
    return same ? NULL : "the printed manifest does not read back the same";
}

/* Reads `text` as a manifest and, through the file at `path`, as a config. Counts the readers that accept it.
 */
static inline const char *km_readers_fault(const char *text, const char *path, int32_t tp, int *accepted) {
    km_workload manifest = {0}, model = {0};
    km_buffer notes = {0};
    kmint_status status = km_manifest_parse(text, &manifest);
    *accepted += status == KMINT_OK;
    const char *fault = km_reader_fault(status, "manifest: ", &manifest);
    FILE *file = fopen(path, "w");
    if (file) {
        fputs(text, file);
        fclose(file);
    }
    if (!fault) {
        status = km_model_read(path, &(km_model_options){.tp = tp, .max_k = 2}, &model, &notes);
        *accepted += status == KMINT_OK;
        fault = file ? km_reader_fault(status, path, &model) : "the config cannot be written";
    }
    km_workload_free(&manifest);
    km_workload_free(&model);
    km_buffer_free(&notes);
    return fault;
}
