#include "support/test.h"

#include <criterion/hooks.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void km_assert_status(kmint_status found, kmint_status wanted, const char *part, const char *call,
                      const char *file, int line) {
    /* Criterion sends even a passed assertion to its runner, which is slow in a loop. */
    if (found == wanted && strstr(kmint_last_error(), part))
        return;
    cr_assert_fail("%s:%d: %s gave status %d, \"%s\"; expected %d, \"%s\"", file, line, call, found,
                   found == KMINT_OK ? "" : kmint_last_error(), wanted, part);
}

/* Tests count compiles, so none happens in the background unless a test asks for it. */
__attribute__((constructor)) static void compile_only_on_a_miss(void) {
    setenv("KMINT_COMPILE", "on-miss", 0);
}

static char folder[PATH_MAX / 2];
static pid_t folder_owner;

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void remove_folder(void) {
    if (getpid() == folder_owner)
        nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

const char *km_test_folder(void) {
    if (!folder[0]) {
        const char *temporary = getenv("TMPDIR");
        snprintf(folder, sizeof folder, "%s/kmint-test-XXXXXX", temporary ? temporary : "/tmp");
        cr_assert_not_null(mkdtemp(folder));
        folder_owner = getpid();
        atexit(remove_folder);
    }
    return folder;
}

kmint_context *km_test_context(void) {
    char cache[PATH_MAX];
    snprintf(cache, sizeof cache, "%s/cache", km_test_folder());
    const kmint_options options = {
        .size = sizeof options, .cache = cache, .packs = "", .remote = "", .compile = KMINT_COMPILE_ON_MISS};
    kmint_context *context;
    KM_ASSERT_OK(kmint_create(&options, &context));
    return context;
}

kmint_stats km_test_stats(const kmint_context *context) {
    kmint_stats stats = {.size = sizeof stats};
    KM_ASSERT_OK(kmint_get_stats(context, &stats));
    return stats;
}

static bool is_runner;

/* Criterion's runner leaks a little, and runs none of our code. Each test's own process is still checked. */
__attribute__((visibility("default"))) int leak_check_is_off(void) __asm__("__lsan_is_turned_off");
int leak_check_is_off(void) {
    return is_runner;
}

/* Criterion's own summary leaves skipped tests out. */
ReportHook(POST_ALL)(struct criterion_global_stats *all) {
    is_runner = true;
    for (const struct criterion_suite_stats *suite = all->suites; suite; suite = suite->next)
        for (const struct criterion_test_stats *test = suite->tests; test; test = test->next)
            if (test->test_status == CR_STATUS_SKIPPED && test->message && test->message[0])
                fprintf(stderr, "[SKIP] %s::%s: %.70s\n", suite->suite->name, test->test->name,
                        test->message);
}
