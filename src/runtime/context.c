#include "runtime/context.h"

#include "base/util.h"

#include <stdlib.h>
#include <string.h>

enum { NUMERICS_VERSION = 2, LARGEST_STRUCT = 4096 };

const char *kmint_version(void) {
    return KM_VERSION;
}

int kmint_numerics_version(void) {
    return NUMERICS_VERSION;
}

kmint_status km_check_pointer(const char *function, const char *name, const void *pointer) {
    return pointer ? KMINT_OK : km_fail(KMINT_ERROR_INVALID, "%s: %s is null", function, name);
}

kmint_status km_refuse_size(const char *function, const char *name, size_t stated, size_t size) {
    return km_fail(KMINT_ERROR_INVALID, "%s: %s->size is %zu; set it to the struct's sizeof, %zu", function,
                   name, stated, size);
}

/* Every public struct is aligned as its size is, and holds more than that. */
static kmint_status check_size(const char *function, const char *name, const void *given, size_t size) {
    KM_TRY(km_check_pointer(function, name, given));
    const size_t stated = *(const size_t *)given;
    if (stated <= sizeof stated || stated % sizeof stated || stated > LARGEST_STRUCT)
        return km_refuse_size(function, name, stated, size);
    return KMINT_OK;
}

kmint_status km_read_struct(const char *function, const char *name, const void *given, void *whole,
                            size_t size) {
    KM_TRY(check_size(function, name, given, size));
    for (size_t i = size; i < *(const size_t *)given; i++)
        if (((const unsigned char *)given)[i] != 0)
            return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: %s sets a field at byte %zu, which kmint %s lacks",
                           function, name, i, KM_VERSION);
    memset(whole, 0, size);
    memcpy(whole, given, (size_t)km_min((int64_t) * (const size_t *)given, (int64_t)size));
    memcpy(whole, &size, sizeof size);
    return KMINT_OK;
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
    KM_TRY(check_size(__func__, "stats", stats, sizeof *stats));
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

kmint_status km_context_enter(kmint_context *context, void *stream, uint64_t *device_context) {
    const km_driver *driver = context->driver;
    if (!driver) {
        KM_TRY(km_driver_find(&driver));
        context->driver = driver;
    }
    return driver->current(stream, device_context);
}

kmint_status km_context_device(kmint_context *context, km_device *device) {
    uint64_t device_context;
    KM_TRY(km_context_enter(context, NULL, &device_context));
    return context->driver->describe(device);
}
