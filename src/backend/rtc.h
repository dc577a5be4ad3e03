/* What NVRTC and hipRTC have in common: a program is created, compiled, read and destroyed. */
#pragma once

#include "backend/backend.h"

/* Results that have the same number in both. */
enum { KM_RTC_OUT_OF_MEMORY = 1, KM_RTC_INVALID_OPTION = 5 };

/* The result, with its message set, where the compiler was not run because the process is exiting. */
enum { KM_RTC_EXITING = -1 };

typedef struct km_rtc {
    const char *(*error_text)(int result);
    int (*create)(void **program, const char *source, const char *name, int header_count,
                  const char *const *texts, const char *const *names);
    int (*destroy)(void **program);
    int (*compile)(void *program, int option_count, const char *const *options);
    int (*log_size)(void *program, size_t *size);
    int (*log)(void *program, char *text);
    int (*code_size)(void *program, size_t *size);
    int (*code)(void *program, char *bytes);
    /* Optional. The compiler calls `callback` between its phases, and gives up if that returns 1. */
    int (*set_flow_callback)(void *program, int (*callback)(void *payload, void *reserved), void *payload);
} km_rtc;

enum { KM_RTC_MAX_OPTIONS = 8 };

/* Compiles with `options`, which NULL ends, followed by the unit's own. Returns the library's result. */
int km_rtc_compile(const km_rtc *rtc, const km_unit *unit, const char *const *options, km_buffer *code,
                   km_buffer *log);

/* Turns the library's result into a status and a message. It also checks that the unit's entry function was
 * compiled, so that code without it is never cached: the log must hold `before`, the function's name and
 * `after`, which is how each compiler reports a kernel. */
kmint_status km_rtc_status(const km_rtc *rtc, int result, const km_unit *unit, const km_buffer *log,
                           const char *before, const char *after);
