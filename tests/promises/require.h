/* These programs replace or instrument what Criterion itself relies on, so they stand alone. */
#pragma once

#include <kmint.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition)                                                                                   \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            fprintf(stderr, "%s:%d: failed: %s (%s)\n", __FILE__, __LINE__, #condition, kmint_last_error()); \
            exit(1);                                                                                         \
        }                                                                                                    \
    } while (0)

/* NVRTC is not instrumented, so ThreadSanitizer sees its calls of malloc but not the atomics that order them.
 * A preload's second copy of it has a descriptor's path. */
__attribute__((visibility("default"))) const char *
race_suppressions(void) __asm__("__tsan_default_suppressions");
const char *race_suppressions(void) { // NOLINT(misc-definitions-in-headers): each program is one file
    return "called_from_lib:libnvrtc.so\nrace:/proc/self/fd/\n";
}
