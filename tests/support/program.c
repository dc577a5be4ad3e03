#include "support/program.h"

#include "base/buffer.h"
#include "manifest/json_file.h"
#include "support/test.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct kept_run {
    km_run run;
    struct kept_run *earlier;
} kept_run;

static kept_run *latest;

void km_enter_scratch(void) {
    cr_assert_eq(chdir(km_test_folder()), 0);
    cr_assert_eq(mkdir("work", 0700), 0);
    cr_assert_eq(chdir("work"), 0);
    km_buffer value = {0};
    km_buffer_printf(&value, "%s:%s", KM_BIN_DIR, getenv("PATH"));
    setenv("PATH", value.data, 1);
    km_buffer_free(&value);
    km_buffer_printf(&value, "%s/work/cache", km_test_folder());
    setenv("KMINT_CACHE", value.data, 1);
    km_buffer_free(&value);
    for (const char *const *name =
             (const char *[]){"KMINT_PACKS", "KMINT_REMOTE", "KMINT_LOG", "KMINT_CACHE_SIZE", NULL};
         *name; name++)
        unsetenv(*name);
    setenv("KMINT_COMPILE", "on-miss", 1);
}

void km_leave_scratch(void) {
    while (latest) {
        kept_run *kept = latest;
        latest = kept->earlier;
        free(kept->run.out);
        free(kept->run.err);
        json_object_put(kept->run.json);
        free(kept);
    }
}

static char *read_output(const char *name) {
    km_buffer path = {0}, text = {0};
    km_buffer_printf(&path, "%s/%s", km_test_folder(), name);
    KM_ASSERT_OK(km_text_read(path.data, &text));
    km_buffer_free(&path);
    return text.data;
}

const km_run *km_shell(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *command = NULL;
    cr_assert_geq(vasprintf(&command, format, arguments), 0);
    va_end(arguments);
    km_buffer script = {0};
    km_buffer_printf(&script, "(%s\n) </dev/null >'%s/out' 2>'%s/err'", command, km_test_folder(),
                     km_test_folder());
    const int ending = system(script.data);
    km_buffer_free(&script);
    free(command);

    kept_run *kept = malloc(sizeof *kept);
    cr_assert_not_null(kept);
    *kept = (kept_run){{.status = WIFEXITED(ending) ? WEXITSTATUS(ending) : 128 + WTERMSIG(ending),
                        .out = read_output("out"),
                        .err = read_output("err")},
                       latest};
    kept->run.json = json_tokener_parse(kept->run.out);
    latest = kept;
    return &kept->run;
}

const km_run *km_exited(const km_run *run, int status) {
    cr_assert_eq(run->status, status, "exit status %d, not %d\n%.4000s\n%.4000s", run->status, status,
                 run->out, run->err);
    return run;
}

void km_assert_contains(const char *text, const char *part) {
    cr_assert_not_null(strstr(text, part), "no `%s` in:\n%.4000s", part, text);
}

static json_object *report_member(const km_run *run, const char *pointer, json_type type) {
    json_object *member = NULL;
    cr_assert(run->json && json_pointer_get(run->json, pointer, &member) == 0 &&
                  json_object_is_type(member, type),
              "no %s at %s in:\n%.4000s\n%.4000s", json_type_to_name(type), pointer, run->out, run->err);
    return member;
}

int64_t km_report_count(const km_run *run, const char *pointer) {
    return json_object_get_int64(report_member(run, pointer, json_type_int));
}

const char *km_report_text(const km_run *run, const char *pointer) {
    return json_object_get_string(report_member(run, pointer, json_type_string));
}

void km_write_file(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    cr_assert_not_null(file, "cannot write %s", path);
    fputs(text, file);
    cr_assert_eq(fclose(file), 0);
}

char *km_double_quoted(const char *text) {
    char *json = strdup(text);
    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    return json;
}

void km_write_tiny_manifest(const char *path, int count) {
    km_buffer text = {0};
    km_buffer_printf(&text, "{\"problems\": [");
    for (int i = 0; i < count; i++)
        km_buffer_printf(
            &text,
            "%s\n{\"op\": \"kernel\", \"name\": \"tiny\", \"constants\": {\"VALUE\": %d}, \"source\": "
            "\"extern \\\"C\\\" __global__ void tiny(int *out) { *out = VALUE; }\"}",
            i ? "," : "", i);
    km_buffer_printf(&text, "\n]}\n");
    km_write_file(path, text.data);
    km_buffer_free(&text);
}
