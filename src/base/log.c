#include "base/log.h"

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
    if (logger->write)
        logger->write(logger->user, level, line);
    else
        fprintf(stderr, "kmint: %s\n", line);
}
