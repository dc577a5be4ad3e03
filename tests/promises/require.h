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
