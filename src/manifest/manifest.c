#include "manifest/manifest.h"

#include "base/dtype.h"
#include "base/error.h"
#include "manifest/json_file.h"

#include <string.h>
#include <strings.h>

static void list_name(km_buffer *list, const char *name) {
    km_buffer_printf(list, "%s%s", list->size ? ", " : "", name);
}

/* Fails with `"name" is value; it must be one of list`, and frees the list. */
static kmint_status refuse_choice(const char *name, json_object *value, km_buffer *list) {
    km_set_error("\"%s\" is %s; it must be one of %s", name, value ? km_json_quote(value).text : "not set",
                 km_buffer_text(list));
    km_buffer_free(list);
    return KMINT_ERROR_INVALID;
}

static bool is_word(json_object *value, const char *word) {
    return json_object_is_type(value, json_type_string) &&
           strcasecmp(json_object_get_string(value), word) == 0;
}

static kmint_status read_choice(const km_field *field, json_object *value, int32_t *slot) {
    for (*slot = 0; field->choices[*slot]; ++*slot)
        if (is_word(value, field->choices[*slot]))
            return KMINT_OK;
    km_buffer list = {0};
    for (const char *const *choice = field->choices; *choice; choice++)
        list_name(&list, *choice);
    return refuse_choice(field->name, value, &list);
}

static kmint_status read_dtype(const km_field *field, json_object *value, int32_t *slot) {
    if (json_object_is_type(value, json_type_string))
        *slot = (int32_t)km_dtype_parse(json_object_get_string(value));
    if (*slot)
        return KMINT_OK;
    km_buffer list = {0};
    for (kmint_dtype dtype = KMINT_F32; dtype < KMINT_I64; dtype++)
        list_name(&list, km_dtype_name(dtype));
    return refuse_choice(field->name, value, &list);
}

static kmint_status read_field(const km_field *field, json_object *value, int32_t *slot) {
    int64_t size = 0;
    switch (field->kind) {
    case KM_FIELD_DTYPE: return read_dtype(field, value, slot);
    case KM_FIELD_CHOICE: return read_choice(field, value, slot);
    case KM_FIELD_SIZE:
        KM_TRY(km_json_integer(value, field->name, 1, field->derived ? INT32_MAX : field->largest, &size));
        *slot = (int32_t)size;
        break;
    case KM_FIELD_FLAG:
        if (!json_object_is_type(value, json_type_boolean))
            return km_fail(KMINT_ERROR_INVALID, "\"%s\" is %s; it must be true or false", field->name,
                           km_json_quote(value).text);
        *slot = json_object_get_boolean(value);
        break;
    }
    return KMINT_OK;
}

static bool is_settable(const km_field *field, bool derived_too) {
    return field->name[0] && (derived_too || !field->derived);
}

static kmint_status read_member(const char *name, json_object *value, bool derived_too, km_problem *entry) {
    const km_op *op = km_op_at((km_op_id)entry->op);
    for (int i = 0; op->fields[i].name; i++)
        if (is_settable(&op->fields[i], derived_too) && strcmp(op->fields[i].name, name) == 0)
            return read_field(&op->fields[i], value, &entry->field[i]);
    km_buffer list = {0};
    for (const km_field *field = op->fields; field->name; field++)
        if (is_settable(field, derived_too))
            list_name(&list, field->name);
    const bool counts_rows = strcmp(name, "m") == 0 || strcmp(name, "rows") == 0;
    km_set_error("%s has no field \"%.60s\"%s; its fields are %s", op->name, name,
                 counts_rows ? " (an entry covers every row count)" : "", km_buffer_text(&list));
    km_buffer_free(&list);
    return KMINT_ERROR_INVALID;
}

static kmint_status read_op(json_object *name, int32_t *op) {
    for (*op = 0; *op < KM_OP_COUNT; ++*op)
        if (is_word(name, km_op_name(*op)))
            return KMINT_OK;
    km_buffer list = {0};
    for (int32_t id = 0; id < KM_OP_COUNT; id++)
        list_name(&list, km_op_name(id));
    list_name(&list, KM_USER_KERNEL_OP);
    return refuse_choice("op", name, &list);
}

static kmint_status read_problem(json_object *object, bool derived_too, km_problem *problem) {
    *problem = (km_problem){0};
    KM_TRY(read_op(json_object_object_get(object, "op"), &problem->op));
    km_for_members(member, object) {
        if (strcmp(member.key, "op") != 0)
            KM_TRY(read_member(member.key, member.val, derived_too, problem));
    }
    return KMINT_OK;
}

static kmint_status read_entry(json_object *object, const char *folder, km_workload *workload) {
    if (!json_object_is_type(object, json_type_object))
        return km_fail(KMINT_ERROR_INVALID, "an entry must be an object, such as {\"op\": \"gemm\", ...}");
    if (is_word(json_object_object_get(object, "op"), KM_USER_KERNEL_OP)) {
        km_user_kernel kernel;
        KM_TRY(km_user_kernel_read(object, folder, &workload->file_bytes, &kernel));
        return km_workload_add_user_kernel(workload, kernel);
    }
    km_problem entry;
    KM_TRY(read_problem(object, false, &entry));
    return km_workload_add(workload, entry);
}

static kmint_status read_root(json_object *root, const char *name, const char *folder,
                              km_workload *workload) {
    json_object *problems = json_object_object_get(root, "problems");
    if (!problems &&
        (json_object_object_get(root, "model_type") || json_object_object_get(root, "architectures")))
        return km_fail(KMINT_ERROR_INVALID, "%s: is a model's config, not a manifest; give it with --model",
                       name);
    km_for_members(member, root) {
        if (strcmp(member.key, "problems") != 0)
            return km_fail(KMINT_ERROR_INVALID,
                           "%s: a manifest has no field \"%.60s\"; it is {\"problems\": [...]}", name,
                           member.key);
    }
    if (!json_object_is_type(problems, json_type_array))
        return km_fail(KMINT_ERROR_INVALID, "%s: \"problems\" is %s; it must be a list of entries", name,
                       problems ? km_json_quote(problems).text : "not set");
    if (json_object_array_length(problems) == 0)
        return km_fail(KMINT_ERROR_INVALID, "%s: \"problems\" is empty; a manifest must list at least one",
                       name);
    for (size_t i = 0; i < json_object_array_length(problems); i++) {
        json_object *entry = json_object_array_get_idx(problems, i);
        const size_t user_kernels = workload->user_kernel_count;
        const kmint_status status = read_entry(entry, folder, workload);
        if (status != KMINT_OK)
            return km_fail(status, "%s: entry %zu, %s: %s", name, i + 1, km_json_quote(entry).text,
                           kmint_last_error());
        if (workload->user_kernel_count > user_kernels)
            km_buffer_printf(&workload->user_kernels[user_kernels].origin, "%s: entry %zu: ", name, i + 1);
    }
    return KMINT_OK;
}

kmint_status km_manifest_read(const char *path, km_workload *workload) {
    json_object *root = NULL;
    KM_TRY(km_json_read(path, KM_REFUSE_REPEATS, &root));
    const char *slash = strrchr(path, '/');
    km_buffer folder = {0};
    km_buffer_append(&folder, path, slash ? (size_t)(slash - path) + 1 : 0);
    const kmint_status status = read_root(root, path, km_buffer_text(&folder), workload);
    km_buffer_free(&folder);
    json_object_put(root);
    return status;
}

kmint_status km_manifest_parse(const char *text, km_workload *workload) {
    json_object *root = NULL;
    KM_TRY(km_json_parse("manifest", text, KM_REFUSE_REPEATS, &root));
    const kmint_status status = read_root(root, "manifest", "", workload);
    json_object_put(root);
    return status;
}

kmint_status km_manifest_parse_entry(const char *origin, const char *text, km_workload *workload) {
    json_object *entry = NULL;
    KM_TRY(km_json_parse(origin, text, KM_REFUSE_REPEATS, &entry));
    const kmint_status status = read_entry(entry, "", workload);
    if (status != KMINT_OK)
        km_set_error("%s: entry %s: %s", origin, km_json_quote(entry).text, kmint_last_error());
    json_object_put(entry);
    return status;
}

kmint_status km_problem_parse(const char *text, km_problem *problem) {
    json_object *object = NULL;
    KM_TRY(km_json_parse("problem", text, KM_LAST_REPEAT_WINS, &object));
    const kmint_status status = read_problem(object, true, problem);
    json_object_put(object);
    return status;
}

void km_manifest_print(const km_workload *workload, km_buffer *text) {
    km_buffer_printf(text, "{\"problems\": [");
    for (size_t i = 0; i < workload->entry_count + workload->user_kernel_count; i++) {
        km_buffer_printf(text, "%s\n  ", i ? "," : "");
        if (i < workload->entry_count)
            km_problem_print(&workload->entries[i], text);
        else
            km_user_kernel_print(&workload->user_kernels[i - workload->entry_count], text);
    }
    km_buffer_printf(text, "\n]}\n");
}
