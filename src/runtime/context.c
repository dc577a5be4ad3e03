#include "runtime/context.h"

#include "base/util.h"

#include <stdlib.h>
#include <string.h>

enum { NUMERICS_VERSION = 3 };

const char *kmint_version(void) {
    return KM_VERSION;
}

int kmint_numerics_version(void) {
    return NUMERICS_VERSION;
}

kmint_status kmint_create(const kmint_options *options, kmint_context **context) {
    KM_TRY(km_check_pointer(__func__, "context", context));
    *context = NULL;
    kmint_options whole = {.size = sizeof whole};
    if (options)
        KM_TRY(km_read_struct(__func__, "options", options, &whole, sizeof whole));
    kmint_context *made = calloc(1, sizeof *made);
    if (!made)
        return km_out_of_memory();
    const kmint_status status = km_jit_open(&whole, &made->jit);
    if (status == KMINT_OK)
        *context = made;
    else
        free(made);
    return status;
}

void kmint_destroy(kmint_context *context) {
    if (!context)
        return;
    km_compile_ahead_finish(context);
    km_recorder_finish(context);
    km_plans_free(context);
    km_kernels_free(context);
    km_jit_close(context->jit);
    free(context);
}

kmint_status kmint_get_stats(const kmint_context *context, kmint_stats *stats) {
    KM_TRY(km_check_pointer(__func__, "context", context));
    KM_TRY(km_check_size(__func__, "stats", stats, sizeof *stats));
    kmint_stats counts = {0};
    km_jit_stats(context->jit, &counts);
    counts.size = stats->size;
    counts.loaded = atomic_load(&context->loaded);
    memcpy(stats, &counts, (size_t)km_min((int64_t)counts.size, sizeof counts));
    return KMINT_OK;
}

km_jit *km_context_jit(const kmint_context *context) {
    return context->jit;
}
