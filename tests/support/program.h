/* Runs the kmint program as a user would, in a scratch folder. */
#pragma once

#include <json.h>

typedef struct km_run {
    int status; /* the exit status, or 128 plus a signal's number */
    char *out;
    char *err;
    json_object *json; /* `out`, if that is JSON */
} km_run;

/* A suite's .init and .fini. The test runs in a new, empty folder, with kmint on PATH, KMINT_CACHE naming
 * "cache" in that folder, and no packs, remote, log level or compile mode set. */
void km_enter_scratch(void);
void km_leave_scratch(void);

/* Runs a shell command, such as "KMINT_PACKS=a.pack kmint check m.json --target h100 --json". The result
 * lives until km_leave_scratch. */
__attribute__((format(printf, 1, 2))) const km_run *km_shell(const char *format, ...);

/* Asserts the exit status, showing the output if it differs, and returns `run`. */
const km_run *km_exited(const km_run *run, int status);

#define succeeds(...) km_exited(km_shell(__VA_ARGS__), 0)

/* Asserts that `text` holds `part`. */
void km_assert_contains(const char *text, const char *part);

/* A member of a --json report, by JSON pointer: "/hits", "/missing/0/reason". It must be there. */
int64_t km_report_count(const km_run *run, const char *pointer);
const char *km_report_text(const km_run *run, const char *pointer);

void km_write_file(const char *path, const char *text);

/* A copy, for the caller to free, with " for each ': JSON is easier to read in C that way. */
char *km_double_quoted(const char *text);

/* Writes a manifest of `count` tiny kernels of a user's, which compile much faster than any op's. */
void km_write_tiny_manifest(const char *path, int count);
