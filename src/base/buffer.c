#include "base/buffer.h"

#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *km_buffer_extend(km_buffer *buffer, size_t size) {
    if (buffer->failed || size > SIZE_MAX / 4 - buffer->size) {
        buffer->failed = true;
        return NULL;
    }
    const size_t needed = buffer->size + size + 1;
    if (needed > buffer->capacity) {
        const size_t capacity = needed > 2 * buffer->capacity ? needed : 2 * buffer->capacity;
        char *data = realloc(buffer->data, capacity);
        if (!data) {
            buffer->failed = true;
            return NULL;
        }
        buffer->data = data;
        buffer->capacity = capacity;
    }
    char *added = buffer->data + buffer->size;
    buffer->size += size;
    buffer->data[buffer->size] = '\0';
    return added;
}

void km_buffer_append(km_buffer *buffer, const void *bytes, size_t size) {
    char *added = km_buffer_extend(buffer, size);
    if (added && size > 0)
        memcpy(added, bytes, size);
}

void km_buffer_printf(km_buffer *buffer, const char *format, ...) {
    /* Most pieces are short, and asking vsnprintf for a length alone costs more than printing them. */
    char piece[512];
    va_list arguments;
    va_start(arguments, format);
    const size_t size = (size_t)vsnprintf(piece, sizeof piece, format, arguments);
    va_end(arguments);
    if (size < sizeof piece) {
        km_buffer_append(buffer, piece, size);
        return;
    }

    char *added = km_buffer_extend(buffer, size);
    if (!added)
        return;
    va_start(arguments, format);
    vsnprintf(added, size + 1, format, arguments);
    va_end(arguments);
}

const char *km_buffer_text(const km_buffer *buffer) {
    return buffer->data ? buffer->data : "";
}

kmint_status km_buffer_status(const km_buffer *buffer) {
    return buffer->failed ? km_out_of_memory() : KMINT_OK;
}

void km_buffer_free(km_buffer *buffer) {
    free(buffer->data);
    *buffer = (km_buffer){0};
}
