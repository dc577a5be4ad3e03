/* Users' text and JSON files: read within limits, with messages that name the file and the line. */
#pragma once

#include "base/buffer.h"

#include <json.h>

enum { KM_MAX_FILE_BYTES = 16 << 20, KM_MAX_DEPTH = 64 };

/* json-c's own loop macro without GNU C: `member.key` and `member.val` are each member in turn. */
#define km_for_members(member, object)                                                                       \
    for (json_object_iter member = {.entry = lh_table_head(json_object_get_object(object))};                 \
         (member).entry &&                                                                                   \
         ((member).key = lh_entry_k((member).entry), (member).val = lh_entry_v((member).entry), 1);          \
         (member).entry = lh_entry_next((member).entry))

/* Fills an empty `text` with a file that holds no NUL; `text->data` is then not NULL. "-" names standard
 * input. */
kmint_status km_text_read(const char *path, km_buffer *text);

typedef enum km_repeated_names { KM_REFUSE_REPEATS, KM_LAST_REPEAT_WINS } km_repeated_names;

/* Parses a text whose top level is an object. It may have a byte-order mark, comments, trailing commas and
 * Python's Infinity and NaN. `name` begins each message. */
kmint_status km_json_parse(const char *name, const char *text, km_repeated_names repeats, json_object **root);
kmint_status km_json_read(const char *path, km_repeated_names repeats, json_object **root);

/* A whole number within bounds, however it is spelt: 4096, 4096.0 or 4.096e3. */
kmint_status km_json_integer(json_object *value, const char *name, int64_t least, int64_t most,
                             int64_t *integer);

typedef struct km_json_text {
    char text[160];
} km_json_text;

/* The value as JSON, cut short to fit in a message. */
km_json_text km_json_quote(json_object *value);
