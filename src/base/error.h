/* Failures: a status is returned, and its message is kept per thread. */
#pragma once

#include <kmint.h>

/* Sets this thread's message. The arguments may include kmint_last_error(), to add context to it. */
__attribute__((format(printf, 1, 2), cold)) void km_set_error(const char *format, ...);

/* Sets the message and yields `status`: `return km_fail(KMINT_ERROR_INVALID, "...");` */
#define km_fail(status, ...) (km_set_error(__VA_ARGS__), (kmint_status)(status))

#define km_out_of_memory() km_fail(KMINT_ERROR_MEMORY, "out of memory")

#define KM_TRY(call)                                                                                         \
    do {                                                                                                     \
        const kmint_status km_tried = (call);                                                                \
        if (km_tried != KMINT_OK)                                                                            \
            return km_tried;                                                                                 \
    } while (0)
