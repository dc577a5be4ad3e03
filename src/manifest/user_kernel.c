#include "manifest/user_kernel.h"

#include "base/error.h"
#include "base/util.h"
#include "jit/user/source.h"
#include "manifest/json_file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_FILE_BYTES = 256 << 20 };

static const struct {
    const char *name;
    json_type type;
} fields[] = {{"op", json_type_string},          {"name", json_type_string},
              {"source", json_type_string},      {"file", json_type_string},
              {"constants", json_type_object},   {"headers", json_type_object},
              {"header_files", json_type_object}};

static kmint_status check_fields(json_object *entry) {
    km_for_members(member, entry) {
        size_t i = 0;
        while (i < KM_COUNT(fields) && strcmp(fields[i].name, member.key) != 0)
            i++;
        if (i == KM_COUNT(fields))
            return km_fail(KMINT_ERROR_INVALID,
                           "kernel has no field \"%.60s\"; its fields are name, source, file, constants, "
                           "headers, header_files",
                           member.key);
        if (!json_object_is_type(member.val, fields[i].type))
            return km_fail(KMINT_ERROR_INVALID, "\"%s\" is %s; it must be a JSON %s", member.key,
                           km_json_quote(member.val).text, json_type_to_name(fields[i].type));
    }
    if (!json_object_object_get(entry, "name"))
        return km_fail(KMINT_ERROR_INVALID, "a kernel needs \"name\", the name of its function");
    if (!json_object_object_get(entry, "source") == !json_object_object_get(entry, "file"))
        return km_fail(KMINT_ERROR_INVALID, "a kernel needs either \"source\" or \"file\", and not both");
    return KMINT_OK;
}

/* Sets `object[name]` to the text of the file that `path` names. */
static kmint_status put_file(json_object *object, const char *name, const char *folder, json_object *path,
                             size_t *file_bytes) {
    if (!json_object_is_type(path, json_type_string))
        return km_fail(KMINT_ERROR_INVALID, "the file of \"%.60s\" is %s; it must be a path", name,
                       km_json_quote(path).text);
    km_buffer full = {0};
    km_buffer text = {0};
    const char *given = json_object_get_string(path);
    km_buffer_printf(&full, "%s%s", given[0] == '/' ? "" : folder, given);
    kmint_status status = km_text_read(km_buffer_text(&full), &text);
    if (status == KMINT_OK && (*file_bytes += text.size) > MOST_FILE_BYTES)
        status =
            km_fail(KMINT_ERROR_INVALID, "the kernels' files come to more than %d MiB, which is the limit",
                    MOST_FILE_BYTES >> 20);
    if (status == KMINT_OK && json_object_object_add(object, name, json_object_new_string(text.data)) != 0)
        status = km_out_of_memory();
    km_buffer_free(&full);
    km_buffer_free(&text);
    return status;
}

static kmint_status inline_files(json_object *entry, const char *folder, size_t *file_bytes) {
    json_object *file = json_object_object_get(entry, "file");
    if (file)
        KM_TRY(put_file(entry, "source", folder, file, file_bytes));

    json_object *header_files = json_object_object_get(entry, "header_files");
    if (!header_files)
        return KMINT_OK;
    if (!json_object_object_get(entry, "headers"))
        json_object_object_add(entry, "headers", json_object_new_object());
    json_object *headers = json_object_object_get(entry, "headers");
    if (!headers)
        return km_out_of_memory();
    km_for_members(member, header_files) {
        if (json_object_object_get_ex(headers, member.key, NULL))
            return km_fail(KMINT_ERROR_INVALID, "\"%.60s\" is in both \"headers\" and \"header_files\"",
                           member.key);
        KM_TRY(put_file(headers, member.key, folder, member.val, file_bytes));
    }

    return KMINT_OK;
}

/* A constant and a header both start with their name. */
static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static kmint_status read_constants(json_object *object, kmint_kernel_source *source) {
    kmint_constant *constants = calloc((size_t)json_object_object_length(object) + 1, sizeof *constants);
    if (!constants)
        return km_out_of_memory();
    source->constants = constants;
    km_for_members(member, object) {
        kmint_constant *constant = &constants[source->constant_count++];
        constant->name = member.key;
        if (json_object_is_type(member.val, json_type_boolean))
            constant->value = json_object_get_boolean(member.val);
        else /* json-c gives INT64_MIN for every lower number too */
            KM_TRY(km_json_integer(member.val, member.key, -INT64_MAX, INT64_MAX, &constant->value));
    }
    qsort(constants, source->constant_count, sizeof *constants, compare_names);
    return KMINT_OK;
}

static kmint_status read_headers(json_object *object, kmint_kernel_source *source) {
    kmint_header *headers = calloc((size_t)json_object_object_length(object) + 1, sizeof *headers);
    if (!headers)
        return km_out_of_memory();
    source->headers = headers;
    km_for_members(member, object) {
        if (!json_object_is_type(member.val, json_type_string))
            return km_fail(KMINT_ERROR_INVALID, "header \"%.60s\" is %s; it must be the header's text",
                           member.key, km_json_quote(member.val).text);
        headers[source->header_count++] = (kmint_header){member.key, json_object_get_string(member.val)};
    }
    qsort(headers, source->header_count, sizeof *headers, compare_names);
    return KMINT_OK;
}

static kmint_status describe(km_user_kernel *kernel) {
    kmint_kernel_source *source = &kernel->source;
    source->size = sizeof *source;
    source->name = json_object_get_string(json_object_object_get(kernel->entry, "name"));
    source->text = json_object_get_string(json_object_object_get(kernel->entry, "source"));
    json_object *member = NULL;
    if (json_object_object_get_ex(kernel->entry, "constants", &member))
        KM_TRY(read_constants(member, source));
    if (json_object_object_get_ex(kernel->entry, "headers", &member))
        KM_TRY(read_headers(member, source));

    /* The rules for names are the unit's, and are the same on every architecture. */
    km_unit unit = {0};
    KM_TRY(km_unit_from_source(source, km_arch_at(0), &unit));
    kernel->identity = km_unit_key(&unit);
    km_unit_free(&unit);
    return KMINT_OK;
}

kmint_status km_user_kernel_read(json_object *entry, const char *folder, size_t *file_bytes,
                                 km_user_kernel *kernel) {
    *kernel = (km_user_kernel){0};
    KM_TRY(check_fields(entry));
    if (json_object_deep_copy(entry, &kernel->entry, NULL) != 0)
        return km_out_of_memory();
    kmint_status status = inline_files(kernel->entry, folder, file_bytes);
    if (status == KMINT_OK)
        status = describe(kernel);
    if (status != KMINT_OK)
        km_user_kernel_free(kernel);
    return status;
}

static const char *as_json(json_object *object, const char *name) {
    return json_object_to_json_string_ext(json_object_object_get(object, name),
                                          JSON_C_TO_STRING_NOSLASHESCAPE);
}

/* Names need no escaping: the unit's rules allow no character that does. */
void km_user_kernel_print(const km_user_kernel *kernel, km_buffer *text) {
    const kmint_kernel_source *source = &kernel->source;
    km_buffer_printf(text, "{\"op\": \"" KM_USER_KERNEL_OP "\", \"name\": \"%s\", \"constants\": {",
                     source->name);
    for (size_t i = 0; i < source->constant_count; i++)
        km_buffer_printf(text, "%s\"%s\": %" PRId64, i ? ", " : "", source->constants[i].name,
                         source->constants[i].value);
    km_buffer_printf(text, "}, \"source\": %s, \"headers\": {", as_json(kernel->entry, "source"));
    for (size_t i = 0; i < source->header_count; i++)
        km_buffer_printf(text, "%s\"%s\": %s", i ? ", " : "", source->headers[i].name,
                         as_json(json_object_object_get(kernel->entry, "headers"), source->headers[i].name));
    km_buffer_printf(text, "}}");
}

void km_user_kernel_free(km_user_kernel *kernel) {
    free((void *)kernel->source.constants);
    free((void *)kernel->source.headers);
    json_object_put(kernel->entry);
    km_buffer_free(&kernel->origin);
    *kernel = (km_user_kernel){0};
}
