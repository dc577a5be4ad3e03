#include "backend/exit_gate.h"

#include "base/error.h"
#include "base/util.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* In case the exiting thread holds a lock that the compiler needs, as it may in a signal handler. */
enum { LONGEST_WAIT_SECONDS = 30 };

static atomic_int inside;
static atomic_bool closed;
static _Thread_local int own_inside;
static _Thread_local bool is_exiting;
static _Atomic(void (*)(void)) stop_threads;

void km_exit_gate_on_close(void (*stop)(void)) {
    stop_threads = stop;
}

static void close_gate(void) {
    void (*stop)(void) = stop_threads;
    if (stop)
        stop();
    closed = is_exiting = true;
    for (const double end = km_now() + LONGEST_WAIT_SECONDS; inside > own_inside && km_now() < end;)
        usleep(1000);
}

static void forget_other_threads(void) {
    inside = own_inside;
}

static void close_gate_from_main_thread(void *unused) {
    (void)unused;
    close_gate();
}

/* What C++ compilers call to register a thread_local's destructor. */
int register_thread_destructor(void (*destructor)(void *), void *object,
                               void *owner) __asm__("__cxa_thread_atexit_impl");

/* exit() runs its handlers newest first, and compilers register more of them all through their first compile,
 * so no handler of ours can be sure to run ahead of those. The calling thread's thread-local destructors do,
 * and the main thread's run only from exit(). */
__attribute__((constructor)) static void watch_for_exit(void) {
    pthread_atfork(NULL, NULL, forget_other_threads);
    if (syscall(SYS_gettid) == getpid())
        register_thread_destructor(close_gate_from_main_thread, NULL, &inside);
}

kmint_status km_exit_gate_enter(void) {
    inside++;
    if (closed && !is_exiting) {
        inside--;
        return km_fail(KMINT_ERROR_COMPILE, "the process is exiting");
    }
    own_inside++;
    return KMINT_OK;
}

void km_exit_gate_leave(void) {
    own_inside--;
    inside--;
}

void km_exit_gate_renew(void) {
    atexit(close_gate);
}
