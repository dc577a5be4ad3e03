#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Large enough for the head of a compiler's log, where its first errors are. */
enum { MESSAGE_BYTES = 8192 };

static _Thread_local char message[MESSAGE_BYTES];

void km_set_error(const char *format, ...) {
    char next[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(next, sizeof next, format, arguments);
    va_end(arguments);
    memcpy(message, next, strlen(next) + 1);
}

const char *kmint_last_error(void) {
    return message;
}
