/* Checks of the pointers and structs that callers pass. `function` and `name` are for the message. */
#pragma once

#include <kmint.h>

kmint_status km_check_pointer(const char *function, const char *name, const void *pointer);

/* Checks the size that a public struct starts with. `size` is the struct's in this release. */
kmint_status km_check_size(const char *function, const char *name, const void *given, size_t size);

/* Copies a caller's public struct, which starts with its size, into this library's `whole` one of `size`
 * bytes. The fields that an older header lacks become zero. Those that only a newer one has must be zero. */
kmint_status km_read_struct(const char *function, const char *name, const void *given, void *whole,
                            size_t size);
kmint_status km_refuse_size(const char *function, const char *name, size_t stated, size_t size);
