/* What a compile must not do to the process around it. */
#include "backend/rtc.h"

#include "support/test.h"

#include <locale.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* A compiler that does nothing, but for what each test gives it to do as `compile`. */
static int create(void **program, const char *source, const char *name, int count, const char *const *texts,
                  const char *const *names) {
    (void)program, (void)source, (void)name, (void)count, (void)texts, (void)names;
    return 0;
}

static int destroy(void **program) {
    (void)program;
    return 0;
}

static int no_size(void *program, size_t *size) {
    (void)program;
    *size = 0;
    return 0;
}

static void (*during_compile)(void);

static int compile(void *program, int count, const char *const *options) {
    (void)program, (void)count, (void)options;
    during_compile();
    return KM_RTC_INVALID_OPTION;
}

static int run_compiler(void) {
    static km_rtc rtc = {.create = create, .destroy = destroy, .compile = compile, .log_size = no_size};
    return km_rtc_compile(&rtc, &(km_unit){0}, (const char *const[]){NULL}, NULL, NULL);
}

static void switch_locale(void) {
    uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

Test(rtc, the_threads_locale_survives_a_compiler_that_changes_it) {
    during_compile = switch_locale;
    run_compiler();
    cr_assert_eq(uselocale((locale_t)0), LC_GLOBAL_LOCALE);
}

enum { DESTROYED_IN_USE = 3 };

static atomic_bool in_use;
static sem_t started;

static void destroy_statics(void) {
    usleep(20000); /* time for the other thread to start its next compile, if it may */
    _exit(in_use ? DESTROYED_IN_USE : 0);
}

/* As the real compilers do, it registers destructors in the middle of its first compile. */
static void use_statics(void) {
    static bool registered;
    in_use = true;
    if (!registered)
        registered = atexit(destroy_statics) == 0;
    sem_post(&started);
    usleep(200000);
    in_use = false;
}

static void *compile_for_ever(void *unused) {
    while (run_compiler() != KM_RTC_EXITING)
        continue;
    return unused;
}

static void *exit_during_compile(void *ordinal) {
    for (int i = 0; i < *(int *)ordinal; i++)
        sem_wait(&started);
    exit(1);
}

static int ending_of(bool from_main_thread, int compile_ordinal) {
    const pid_t child = fork();
    if (child == 0) {
        pthread_t thread;
        during_compile = use_statics;
        sem_init(&started, 0, 0);
        pthread_create(&thread, NULL, compile_for_ever, NULL);
        if (from_main_thread)
            exit_during_compile(&compile_ordinal);
        pthread_create(&thread, NULL, exit_during_compile, &compile_ordinal);
        pthread_join(thread, NULL);
    }
    int ending = -1;
    waitpid(child, &ending, 0);
    return ending;
}

Test(rtc, exit_waits_for_another_threads_compile_and_lets_none_start) {
    cr_expect_eq(ending_of(true, 1), 0);
    cr_expect_eq(ending_of(true, 2), 0);
    cr_expect_eq(ending_of(false, 2), 0);
}
