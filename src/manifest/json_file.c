#include "manifest/json_file.h"

#include "base/error.h"
#include "base/util.h"
#include "manifest/workload.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

static kmint_status refuse_size(const char *name) {
    return km_fail(KMINT_ERROR_INVALID, "%s: is larger than %d MiB, which is the limit", name,
                   KM_MAX_FILE_BYTES >> 20);
}

kmint_status km_text_read(const char *path, km_buffer *text) {
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    if (!file)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s", path, strerror(errno));
    char chunk[1 << 14];
    size_t size = sizeof chunk;
    while (size == sizeof chunk && text->size <= KM_MAX_FILE_BYTES && !text->failed) {
        size = fread(chunk, 1, sizeof chunk, file);
        km_buffer_append(text, chunk, size);
    }
    const int error = ferror(file) ? errno : 0;
    if (file != stdin)
        fclose(file);
    if (error)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s", path, strerror(error));
    KM_TRY(km_buffer_status(text));
    if (text->size > KM_MAX_FILE_BYTES)
        return refuse_size(path);
    if (strlen(text->data) != text->size)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: holds NUL bytes, as UTF-16 and binary files do; save it as UTF-8", path);
    return KMINT_OK;
}

static size_t line_of(const char *text, const char *at) {
    size_t line = 1;
    for (; text < at; text++)
        line += *text == '\n';
    return line;
}

/* No input within the other limits has more objects and lists: a problem is at most four. */
enum { MAX_CONTAINERS = 4 * KM_MAX_PROBLEMS + 2 };

/* A pass over the brackets, commas and colons, for what json-c does not report: it keeps the last of two
 * equal names, cuts names at a NUL, and would spend gigabytes on a tree that is then refused for its size. */
typedef struct prescan {
    json_tokener *tokener; /* reads the strings */
    json_object *string;   /* the latest, which before a colon is a name */
    km_key_set *names;     /* NULL if they may repeat */
    size_t containers;
    int depth;
    struct {
        size_t ordinal, commas;
    } open[KM_MAX_DEPTH +
           2]; /* each unclosed object or list: its number in the file, and its commas so far */
} prescan;

static kmint_status prescan_string(prescan *s, const char **at, const char *end) {
    json_object_put(s->string);
    json_tokener_reset(s->tokener);
    s->string = json_tokener_parse_ex(s->tokener, *at, (int)(end - *at));
    *at = s->string ? *at + json_tokener_get_parse_end(s->tokener) : end;
    if (s->string &&
        strlen(json_object_get_string(s->string)) < (size_t)json_object_get_string_len(s->string))
        return km_fail(KMINT_ERROR_INVALID, "a string holds \\u0000, which no name or source may");
    return KMINT_OK;
}

static kmint_status prescan_name(prescan *s) {
    const char *name = json_object_get_string(s->string);
    bool added = true;
    if (s->names && name)
        KM_TRY(km_key_set_add_bytes(s->names, name, strlen(name), s->open[s->depth].ordinal, &added));
    return added ? KMINT_OK
                 : km_fail(KMINT_ERROR_INVALID, "\"%.60s\" is given twice in one object; keep one", name);
}

/* Takes in one string, comment or character, and moves `*at` past it. */
static kmint_status prescan_step(prescan *s, const char **at, const char *end) {
    const char *first = *at;
    if (s->open[s->depth].commas >= KM_MAX_PROBLEMS && !strchr(" \t\r\n/]}", *first))
        return km_fail(KMINT_ERROR_INVALID, "a list holds more than %d problems or items, which is the limit",
                       KM_MAX_PROBLEMS);
    if (*first == '"' || *first == '\'')
        return prescan_string(s, at, end);
    ++*at;
    if (*first == '/') {
        const char *closer = first[1] == '*' ? "*/" : "\n",
                   *close = first[1] ? strstr(first + 2, closer) : NULL;
        *at = close ? close + strlen(closer) : end;
    } else if (*first == '[' || *first == '{') {
        s->open[++s->depth].ordinal = ++s->containers;
        s->open[s->depth].commas = 0;
    }
    s->depth -= (*first == ']' || *first == '}') && s->depth > 0;
    s->open[s->depth].commas += *first == ',';
    if (s->depth > KM_MAX_DEPTH)
        return km_fail(KMINT_ERROR_INVALID, "nests more than %d levels deep, which is the limit",
                       KM_MAX_DEPTH);
    if (s->containers > MAX_CONTAINERS)
        return km_fail(KMINT_ERROR_INVALID, "holds more than %d objects and lists, which is the limit",
                       MAX_CONTAINERS);
    return *first == ':' ? prescan_name(s) : KMINT_OK;
}

/* It stops without a word at a string that does not parse, which the real parse then reports. */
static kmint_status prescan_text(const char *name, const char *text, km_repeated_names repeats) {
    km_key_set names = {0};
    prescan s = {.tokener = json_tokener_new(), .names = repeats == KM_REFUSE_REPEATS ? &names : NULL};
    kmint_status status = s.tokener ? KMINT_OK : km_out_of_memory();
    const char *step = text;
    for (const char *at = text, *end = text + strlen(text); at < end && status == KMINT_OK;) {
        step = at;
        status = prescan_step(&s, &at, end);
    }
    km_key_set_free(&names);
    json_object_put(s.string);
    if (s.tokener)
        json_tokener_free(s.tokener);
    if (status != KMINT_OK)
        return km_fail(status, "%s: line %zu: %s", name, line_of(text, step), kmint_last_error());
    return KMINT_OK;
}

static kmint_status refuse_syntax(const char *name, const char *text, const char *at, const char *fault) {
    if (!*at)
        return km_fail(KMINT_ERROR_INVALID, "%s: %s", name,
                       text[strspn(text, " \t\r\n")] ? "ends before its JSON does" : "is empty");
    return km_fail(KMINT_ERROR_INVALID, "%s: line %zu: is not JSON at `%.*s`: %s", name, line_of(text, at),
                   (int)km_min((int64_t)strcspn(at, "\r\n"), 40), at, fault);
}

kmint_status km_json_parse(const char *name, const char *text, km_repeated_names repeats,
                           json_object **root) {
    *root = NULL;
    if (strnlen(text, KM_MAX_FILE_BYTES + 1) > KM_MAX_FILE_BYTES)
        return refuse_size(name);
    if (strncmp(text, "\xEF\xBB\xBF", 3) == 0)
        text += 3;
    KM_TRY(prescan_text(name, text, repeats));

    json_tokener *tokener = json_tokener_new_ex(KM_MAX_DEPTH + 1);
    if (!tokener)
        return km_out_of_memory();
    const size_t size = strlen(text);
    errno = 0;
    json_object *value = json_tokener_parse_ex(tokener, text, (int)size + 1);
    const bool out_of_memory = errno == ENOMEM; /* json-c reports that as a fault in the text */
    const enum json_tokener_error error = json_tokener_get_error(tokener);
    const char *end = text + km_min((int64_t)json_tokener_get_parse_end(tokener), (int64_t)size);
    json_tokener_free(tokener);

    kmint_status status = KMINT_OK;
    if (out_of_memory && (error != json_tokener_success || *end))
        status = km_out_of_memory();
    else if (error != json_tokener_success)
        status = refuse_syntax(name, text, end, json_tokener_error_desc(error));
    else if (*end)
        status = refuse_syntax(name, text, end, "more text follows the first value");
    else if (!json_object_is_type(value, json_type_object))
        status = km_fail(KMINT_ERROR_INVALID, "%s: holds a JSON %s; it must hold an object", name,
                         json_type_to_name(json_object_get_type(value)));
    if (status == KMINT_OK)
        *root = value;
    else
        json_object_put(value);
    return status;
}

kmint_status km_json_read(const char *path, km_repeated_names repeats, json_object **root) {
    km_buffer text = {0};
    *root = NULL;
    kmint_status status = km_text_read(path, &text);
    if (status == KMINT_OK)
        status = km_json_parse(path, text.data, repeats, root);
    km_buffer_free(&text);
    return status;
}

kmint_status km_json_integer(json_object *value, const char *name, int64_t least, int64_t most,
                             int64_t *integer) {
    bool whole = false;
    if (json_object_is_type(value, json_type_int)) {
        whole = json_object_get_uint64(value) <= INT64_MAX;
    } else if (json_object_is_type(value, json_type_double)) {
        const double real = json_object_get_double(value);
        whole = fabs(real) <= 0x1p53 && real == floor(real);
    }
    *integer = whole ? json_object_get_int64(value) : 0;
    if (!whole || *integer < least || *integer > most)
        return km_fail(KMINT_ERROR_INVALID,
                       "\"%.60s\" is %s; it must be a whole number from %" PRId64 " to %" PRId64 "%s", name,
                       km_json_quote(value).text, least, most,
                       json_object_is_type(value, json_type_string) ? ", without quotes" : "");
    return KMINT_OK;
}

km_json_text km_json_quote(json_object *value) {
    km_json_text quoted;
    const char *json = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (snprintf(quoted.text, sizeof quoted.text, "%s", json ? json : "") >= (int)sizeof quoted.text) {
        size_t end = sizeof quoted.text - sizeof "...";
        while (end > 0 && (quoted.text[end] & 0xC0) == 0x80) /* within a UTF-8 sequence */
            end--;
        memcpy(quoted.text + end, "...", sizeof "...");
    }
    return quoted;
}
