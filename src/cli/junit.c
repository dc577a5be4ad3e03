#include "cli/junit.h"

#include "base/error.h"
#include "cli/output.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

static void append_attribute(km_buffer *xml, const char *name, const char *value) {
    km_buffer printable = {0};
    km_append_printable(&printable, value);
    km_buffer_printf(xml, " %s=\"", name);
    for (const char *at = km_buffer_text(&printable); *at; at++) {
        if (strchr("<>&\"'\t\n", *at))
            km_buffer_printf(xml, "&#%d;", *at);
        else
            km_buffer_append(xml, at, 1);
    }
    km_buffer_printf(xml, "\"");
    xml->failed |= printable.failed;
    km_buffer_free(&printable);
}

void km_junit_property(km_junit *junit, const char *name, const char *value) {
    km_buffer_printf(&junit->properties, "      <property");
    append_attribute(&junit->properties, "name", name);
    append_attribute(&junit->properties, "value", value);
    km_buffer_printf(&junit->properties, "/>\n");
}

void km_junit_case(km_junit *junit, const char *group, const char *name, const char *failure,
                   const char *message) {
    km_buffer *xml = &junit->cases;
    junit->tests++;
    km_buffer_printf(xml, "    <testcase");
    append_attribute(xml, "classname", group);
    append_attribute(xml, "name", name);
    if (failure) {
        junit->failures++;
        km_buffer_printf(xml, "><failure");
        append_attribute(xml, "type", failure);
        append_attribute(xml, "message", message);
    }
    km_buffer_printf(xml, failure ? "/></testcase>\n" : "/>\n");
}

/* How every report starts. */
#define OPENING "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite name=\"kmint check\""

static bool is_report(const char *head) {
    return memcmp(head, OPENING, strlen(OPENING)) == 0;
}

kmint_status km_junit_check_path(const char *path) {
    return km_check_output("--junit", path, is_report, "a report of kmint's");
}

kmint_status km_junit_write(const km_junit *junit, const char *path) {
    KM_TRY(km_buffer_status(&junit->properties));
    KM_TRY(km_buffer_status(&junit->cases));
    FILE *file = fopen(path, "we");
    if (!file)
        return km_fail(KMINT_ERROR_INVALID, "cannot write %s: %s", path, strerror(errno));
    const int written = fprintf(file,
                                OPENING " tests=\"%zu\" failures=\"%zu\" errors=\"0\">\n"
                                        "    <properties>\n%s    </properties>\n%s"
                                        "  </testsuite>\n"
                                        "</testsuites>\n",
                                junit->tests, junit->failures, km_buffer_text(&junit->properties),
                                km_buffer_text(&junit->cases));
    if (fclose(file) != 0 || written < 0)
        return km_fail(KMINT_ERROR_CACHE, "cannot write %s: %s", path, strerror(errno));
    return KMINT_OK;
}

void km_junit_invalidate(const char *path) {
    struct stat file;
    if (stat(path, &file) != 0 || !S_ISREG(file.st_mode) || file.st_size == 0 ||
        km_file_check_own(path, is_report) != 0)
        return;
    km_junit junit = {0};
    km_junit_case(&junit, "kmint", "check", "unfinished", "kmint check did not finish; its output says why");
    km_junit_write(&junit, path);
    km_junit_free(&junit);
}

void km_junit_free(km_junit *junit) {
    km_buffer_free(&junit->properties);
    km_buffer_free(&junit->cases);
}
