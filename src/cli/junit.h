/* The JUnit XML report of kmint check. Start from {0}. */
#pragma once

#include "base/buffer.h"

typedef struct km_junit {
    km_buffer properties;
    km_buffer cases;
    size_t tests;
    size_t failures;
} km_junit;

void km_junit_property(km_junit *junit, const char *name, const char *value);

/* `failure`, its kind, is NULL for a case that passed. */
void km_junit_case(km_junit *junit, const char *group, const char *name, const char *failure,
                   const char *message);

/* Refuses a path that holds anything but an earlier report, as when a manifest follows a bare --junit. */
kmint_status km_junit_check_path(const char *path);

/* Turns an earlier run's report at `path`, if there is one, into a failure that says this run did not finish.
 */
void km_junit_invalidate(const char *path);

kmint_status km_junit_write(const km_junit *junit, const char *path);
void km_junit_free(km_junit *junit);
