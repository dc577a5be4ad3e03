/* kmint's own threads. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

/* Starts a joinable thread that leaves every signal to the program's threads, and has the stack that a
 * compiler needs. `name`, of at most 15 letters, shows in top and in debuggers. */
bool km_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);
