/* Reports on standard output. Text from files and users is made safe for its format here. If memory
 * runs out, these functions end the program with exit status 1. */
#pragma once

#include "base/file.h"
#include "base/printable.h"

#include <json.h>
#include <stdio.h>

json_object *km_new_report(void);

/* Each sets a member of `object`, or appends to it if it is an
 * array and `name` is NULL. */
void km_put_text(json_object *object, const char *name, const char *text); /* NULL gives null */
void km_put_count(json_object *object, const char *name, uint64_t count);
void km_put_seconds(json_object *object, const char *name, double seconds);
void km_put_flag(json_object *object, const char *name, bool flag);
/* `json` is embedded as a value, or as a string if it is no JSON object. */
void km_put_json(json_object *object, const char *name, const char *json);
/* These return the new, empty member. */
json_object *km_put_object(json_object *object, const char *name);
json_object *km_put_array(json_object *object, const char *name);

/* Prints the report and frees it. */
void km_print_report(json_object *report);

/* Prints the text as km_append_printable leaves it, and a newline. */
__attribute__((format(printf, 2, 3))) void km_print_line(FILE *stream, const char *format, ...);

/* Fails if writing `path` would replace a file of another kind. `option` and `what` are for the message. */
kmint_status km_check_output(const char *option, const char *path, km_file_kind is_own, const char *what);

/* "" for one, else "s". */
static inline const char *km_plural(size_t count) {
    return count == 1 ? "" : "s";
}
