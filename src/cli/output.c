#include "cli/output.h"

#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* json-c aborts on a container that it could not allocate, and a report with a part missing would mislead. */
static void require_memory(bool allocated) {
    if (allocated)
        return;
    fputs("kmint: out of memory\n", stderr);
    exit(EXIT_FAILURE);
}

void km_print_line(FILE *stream, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = NULL;
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    require_memory(length >= 0);
    km_buffer line = {0};
    km_append_printable(&line, text);
    require_memory(!line.failed);
    fprintf(stream, "%s\n", km_buffer_text(&line));
    km_buffer_free(&line);
    free(text);
}

json_object *km_new_report(void) {
    json_object *report = json_object_new_object();
    require_memory(report != NULL);
    return report;
}

static void put_nullable(json_object *object, const char *name, json_object *value) {
    require_memory(
        (name ? json_object_object_add(object, name, value) : json_object_array_add(object, value)) == 0);
}

static json_object *put(json_object *object, const char *name, json_object *value) {
    require_memory(value != NULL);
    put_nullable(object, name, value);
    return value;
}

void km_put_text(json_object *object, const char *name, const char *text) {
    if (!text) {
        put_nullable(object, name, NULL);
        return;
    }
    km_buffer printable = {0};
    km_append_printable(&printable, text);
    require_memory(!printable.failed);
    put(object, name, json_object_new_string(km_buffer_text(&printable)));
    km_buffer_free(&printable);
}

void km_put_count(json_object *object, const char *name, uint64_t count) {
    put(object, name, json_object_new_uint64(count));
}

void km_put_seconds(json_object *object, const char *name, double seconds) {
    char text[32];
    snprintf(text, sizeof text, "%.3f", seconds);
    put(object, name, json_object_new_double_s(seconds, text));
}

void km_put_flag(json_object *object, const char *name, bool flag) {
    put(object, name, json_object_new_boolean(flag));
}

void km_put_json(json_object *object, const char *name, const char *json) {
    km_buffer printable = {0};
    km_append_printable(&printable, json ? json : "");
    json_object *value = json_tokener_parse(km_buffer_text(&printable));
    km_buffer_free(&printable);
    if (json_object_is_type(value, json_type_object)) {
        put(object, name, value);
    } else {
        json_object_put(value);
        km_put_text(object, name, json);
    }
}

json_object *km_put_object(json_object *object, const char *name) {
    return put(object, name, json_object_new_object());
}

json_object *km_put_array(json_object *object, const char *name) {
    return put(object, name, json_object_new_array());
}

void km_print_report(json_object *report) {
    errno = 0;
    const char *text = json_object_to_json_string_ext(
        report, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE);
    require_memory(text && errno != ENOMEM); /* json-c leaves out what it had no room for */
    puts(text);
    json_object_put(report);
}

kmint_status km_check_output(const char *option, const char *path, km_file_kind is_own, const char *what) {
    const int error = km_file_check_own(path, is_own);
    if (error == EEXIST)
        return km_fail(KMINT_ERROR_INVALID, "%s %s: that file exists and is not %s, so it is not overwritten",
                       option, path, what);
    return error ? km_fail(KMINT_ERROR_INVALID, "%s %s: %s", option, path, strerror(error)) : KMINT_OK;
}
