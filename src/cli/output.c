#include "cli/output.h"

#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* The length of the character at `text`, or 0 if it is broken UTF-8, a control or one that XML forbids. */
static size_t printable_length(const unsigned char *text) {
    if (text[0] < 0x80)
        return (text[0] >= ' ' && text[0] != 0x7F) || text[0] == '\t' || text[0] == '\n';
    if (text[0] < 0xC2 || text[0] > 0xF4)
        return 0;
    const size_t length = 2U + (text[0] >= 0xE0) + (text[0] >= 0xF0);
    uint32_t code = text[0] & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3FU);
    }
    static const uint32_t least[] = {[2] = 0xA0, [3] = 0x800, [4] = 0x10000};
    const bool reserved = (code >= 0xD800 && code <= 0xDFFF) || code == 0xFFFE || code == 0xFFFF;
    return code >= least[length] && code <= 0x10FFFF && !reserved ? length : 0;
}

void km_append_printable(km_buffer *out, const char *text) {
    while (*text) {
        text += text[0] == '\r' && text[1] == '\n';
        const size_t length = printable_length((const unsigned char *)text);
        km_buffer_append(out, length ? text : "\xEF\xBF\xBD", length ? length : 3);
        text += length ? length : 1;
    }
}

void km_print_line(FILE *stream, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = NULL;
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0)
        return;
    km_buffer line = {0};
    km_append_printable(&line, text);
    fprintf(stream, "%s\n", km_buffer_text(&line));
    km_buffer_free(&line);
    free(text);
}

static json_object *put(json_object *object, const char *name, json_object *value) {
    if (name)
        json_object_object_add(object, name, value);
    else
        json_object_array_add(object, value);
    return value;
}

void km_put_text(json_object *object, const char *name, const char *text) {
    km_buffer printable = {0};
    km_append_printable(&printable, text ? text : "");
    put(object, name, text ? json_object_new_string(km_buffer_text(&printable)) : NULL);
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
    puts(json_object_to_json_string_ext(report, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED |
                                                    JSON_C_TO_STRING_NOSLASHESCAPE));
    json_object_put(report);
}

kmint_status km_check_output(const char *option, const char *path, km_file_kind is_own, const char *what) {
    const int error = km_file_check_own(path, is_own);
    if (error == EEXIST)
        return km_fail(KMINT_ERROR_INVALID, "%s %s: that file exists and is not %s, so it is not overwritten",
                       option, path, what);
    return error ? km_fail(KMINT_ERROR_INVALID, "%s %s: %s", option, path, strerror(error)) : KMINT_OK;
}
