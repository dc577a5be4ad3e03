/* A growing run of bytes, always followed by a NUL. Start from {0}. */
#pragma once

#include <kmint.h>
#include <stdbool.h>

typedef struct km_buffer {
    char *data;
    size_t size;
    size_t capacity;
    bool failed; /* an allocation failed; later writes do nothing, so check once at the end */
} km_buffer;

/* Adds `size` uninitialised bytes and returns them, or NULL. */
char *km_buffer_extend(km_buffer *buffer, size_t size);
void km_buffer_append(km_buffer *buffer, const void *bytes, size_t size);
__attribute__((format(printf, 2, 3))) void km_buffer_printf(km_buffer *buffer, const char *format, ...);

/* The contents as a string; never NULL. */
const char *km_buffer_text(const km_buffer *buffer);
kmint_status km_buffer_status(const km_buffer *buffer);

/* Leaves the buffer empty and ready for reuse. */
void km_buffer_free(km_buffer *buffer);
