#include "runtime/arguments.h"

#include "base/error.h"
#include "base/util.h"

#include <string.h>

enum { LARGEST_STRUCT = 4096 };

kmint_status km_check_pointer(const char *function, const char *name, const void *pointer) {
    return pointer ? KMINT_OK : km_fail(KMINT_ERROR_INVALID, "%s: %s is null", function, name);
}

kmint_status km_refuse_size(const char *function, const char *name, size_t stated, size_t size) {
    return km_fail(KMINT_ERROR_INVALID, "%s: %s->size is %zu; set it to the struct's sizeof, %zu", function,
                   name, stated, size);
}

/* A real size is a multiple of sizeof(size_t), and covers more than the `size` member itself. */
kmint_status km_check_size(const char *function, const char *name, const void *given, size_t size) {
    KM_TRY(km_check_pointer(function, name, given));
    const size_t stated = *(const size_t *)given;
    if (stated <= sizeof stated || stated % sizeof stated || stated > LARGEST_STRUCT)
        return km_refuse_size(function, name, stated, size);
    return KMINT_OK;
}

kmint_status km_read_struct(const char *function, const char *name, const void *given, void *whole,
                            size_t size) {
    KM_TRY(km_check_size(function, name, given, size));
    for (size_t i = size; i < *(const size_t *)given; i++)
        if (((const unsigned char *)given)[i] != 0)
            return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: %s sets a field at byte %zu, which kmint %s lacks",
                           function, name, i, KM_VERSION);
    memset(whole, 0, size);
    memcpy(whole, given, (size_t)km_min((int64_t) * (const size_t *)given, (int64_t)size));
    memcpy(whole, &size, sizeof size);
    return KMINT_OK;
}
