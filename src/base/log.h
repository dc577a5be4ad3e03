/* Log lines, sent to a callback or to standard error, with control characters replaced. */
#pragma once

#include <kmint.h>

typedef struct km_logger {
    kmint_log_level level;
    kmint_log_fn write; /* NULL for standard error */
    void *user;
} km_logger;

__attribute__((format(printf, 3, 4))) void km_log(const km_logger *logger, kmint_log_level level,
                                                  const char *format, ...);
