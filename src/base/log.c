#include "base/log.h"

#include "base/printable.h"

#include <stdarg.h>
#include <stdio.h>

void km_log(const km_logger *logger, kmint_log_level level, const char *format, ...) {
    if (level > logger->level)
        return;
    char line[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    km_buffer printable = {0};
    km_append_printable(&printable, line);
    if (logger->write)
        logger->write(logger->user, level, km_buffer_text(&printable));
    else
        fprintf(stderr, "kmint: %s\n", km_buffer_text(&printable));
    km_buffer_free(&printable);
}
