#include "jit/unit.h"

#include "base/error.h"
#include "jit/includes.h"
#include "jit/lexer.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Inlined so that the state can live on the stack; its forced inlining does not compile at -Og. */
#define XXH_INLINE_ALL
#define XXH_NO_INLINE_HINTS 1
#include <xxhash.h>

enum { LONGEST_NAME = 255, MOST_ITEMS = 1024, LONGEST_TEXT = 16 << 20 };

static void start_unit(km_unit *unit, const km_arch *arch, const char *entry) {
    *unit = (km_unit){.arch = arch, .entry = strdup(entry)};
    const char *const *options = km_compiler_for(arch->vendor)->options;
    for (size_t i = 0; options[i]; i++)
        unit->options[i] = options[i];
}

static int compare_headers(const void *a, const void *b) {
    return strcmp(((const kmint_header *)a)->name, ((const kmint_header *)b)->name);
}

/* Sorts the headers, or frees the unit if anything has failed. */
static kmint_status finish_unit(km_unit *unit, kmint_status status) {
    if (status == KMINT_OK)
        status = unit->entry ? km_buffer_status(&unit->source) : km_out_of_memory();
    if (status != KMINT_OK)
        km_unit_free(unit);
    else if (unit->header_count > 1)
        qsort(unit->headers, unit->header_count, sizeof *unit->headers, compare_headers);
    return status;
}

/* Appends source text without a byte order mark or CRLF line ends, so that its key ignores them. */
static void append_text(km_buffer *buffer, const char *text) {
    if (strncmp(text, "\xEF\xBB\xBF", 3) == 0)
        text += 3;
    for (const char *end; (end = strstr(text, "\r\n")); text = end + 1)
        km_buffer_append(buffer, text, (size_t)(end - text));
    km_buffer_append(buffer, text, strlen(text));
}

kmint_status km_unit_add_header(km_unit *unit, const kmint_header *header) {
    kmint_header *headers = realloc(unit->headers, (unit->header_count + 1) * sizeof *headers);
    if (!headers)
        return km_out_of_memory();
    km_buffer text = {0};
    append_text(&text, header->text);
    char *name = strdup(header->name);
    unit->headers = headers;
    headers[unit->header_count++] = (kmint_header){name, text.data};
    return name ? km_buffer_status(&text) : km_out_of_memory();
}

bool km_unit_has_header(const km_unit *unit, const char *name) {
    for (size_t i = 0; i < unit->header_count; i++)
        if (strcmp(unit->headers[i].name, name) == 0)
            return true;
    return false;
}

static void define(km_buffer *source, const char *name, int64_t value) {
    if (value >= 0)
        km_buffer_printf(source, "#define %s %" PRId64 "\n", name, value);
    else if (value > INT64_MIN)
        km_buffer_printf(source, "#define %s (%" PRId64 ")\n", name, value);
    else
        km_buffer_printf(source, "#define %s (%" PRId64 " - 1)\n", name, value + 1);
}

/* ---- Recipes ---- */

static km_template *find_template(km_template *templates, const char *name, size_t length) {
    for (km_template *file = templates; file->name; file++)
        if (strncmp(file->name, name, length) == 0 && file->name[length] == '\0')
            return file;
    return NULL;
}

/* NULL when memory runs out. */
static const char *bare_code_of(km_template *file) {
    char *known = file->bare_code;
    if (known)
        return known;
    km_buffer code = {0};
    km_buffer_extend(&code, 0);
    km_append_bare_code(file->text, &code);
    if (!code.failed && atomic_compare_exchange_strong(&file->bare_code, &known, code.data))
        return code.data;
    km_buffer_free(&code);
    return known;
}

/* Adds the templates that `text` includes, and those that they do. A name that is no template's is the
 * compiler's to report, as it may stand in a branch for the host. */
static kmint_status add_included(km_unit *unit, km_template *templates, const char *text) {
    static const char directive[] = "#include";
    while ((text = strstr(text, directive))) {
        text += sizeof directive - 1;
        text += strspn(text, " \"");
        km_template *file = find_template(templates, text, strcspn(text, "\""));
        if (!file || km_unit_has_header(unit, file->name))
            continue;
        KM_TRY(km_unit_add_header(unit, &(kmint_header){file->name, file->text}));
        const char *code = bare_code_of(file);
        KM_TRY(code ? add_included(unit, templates, code) : km_out_of_memory());
    }
    return KMINT_OK;
}

static kmint_status list_bare_headers(km_unit *unit, km_template *templates) {
    unit->bare_headers = calloc(unit->header_count + 1, sizeof *unit->bare_headers);
    if (!unit->bare_headers) {
        km_unit_free(unit);
        return km_out_of_memory();
    }
    for (size_t i = 0; i < unit->header_count; i++) {
        const char *name = unit->headers[i].name;
        unit->bare_headers[i] = find_template(templates, name, strlen(name))->bare_code;
    }
    return KMINT_OK;
}

kmint_status km_unit_from_templates(const km_recipe *recipe, const km_arch *arch, km_template *templates,
                                    km_unit *unit) {
    start_unit(unit, arch, recipe->entry);
    km_buffer *source = &unit->source;
    define(source, "KM_ARCH", arch->version);
    define(source, "KM_WARP", arch->warp);
    define(source, "KM_CLUSTERS", arch->clusters);
    define(source, "KM_DEPENDENT_LAUNCH", arch->dependent_launch);
    for (size_t i = 0; i < KM_MAX_CONSTANTS && recipe->constants[i].name; i++)
        define(source, recipe->constants[i].name, recipe->constants[i].value);
    km_buffer_printf(source, "#include \"primitives/%s.cuh\"\n", arch->vendor == KM_AMD ? "amd" : "nvidia");
    if (recipe->write_prelude)
        recipe->write_prelude(recipe, source);
    km_buffer_printf(source, "\n#include \"%s\"\n", recipe->template_name);

    KM_TRY(finish_unit(unit, add_included(unit, templates, km_buffer_text(source))));
    return list_bare_headers(unit, templates);
}

kmint_status km_unit_from_recipe(const km_recipe *recipe, const km_arch *arch, km_unit *unit) {
    return km_unit_from_templates(recipe, arch, km_templates, unit);
}

/* ---- Users' source ---- */

#define WORD_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

static bool is_made_of(const char *name, const char *characters) {
    const size_t length = strspn(name, characters);
    return length > 0 && length <= LONGEST_NAME && name[length] == '\0';
}

static kmint_status check_identifier(const char *what, const char *name) {
    if (!name)
        return km_fail(KMINT_ERROR_INVALID, "kernel: %s is null", what);
    if (!is_made_of(name, WORD_CHARACTERS) || (name[0] >= '0' && name[0] <= '9'))
        return km_fail(KMINT_ERROR_INVALID,
                       "kernel: %s is \"%.80s\"; it must be a C identifier of at most %d characters", what,
                       name, LONGEST_NAME);
    return KMINT_OK;
}

static kmint_status check_text(const char *name, const char *text, km_vendor vendor) {
    if (!text)
        return km_fail(KMINT_ERROR_INVALID, "kernel: the text of %s is null", name);
    if (strnlen(text, LONGEST_TEXT + 1) > LONGEST_TEXT)
        return km_fail(KMINT_ERROR_INVALID, "kernel: the text of %s is over the limit of %d MiB", name,
                       LONGEST_TEXT >> 20);
    return km_check_includes(name, text, vendor);
}

static kmint_status check_list(const char *what, const void *items, size_t count) {
    if (count > MOST_ITEMS)
        return km_fail(KMINT_ERROR_INVALID, "kernel: there are %zu %s; the most is %d", count, what,
                       MOST_ITEMS);
    if (count > 0 && !items)
        return km_fail(KMINT_ERROR_INVALID, "kernel: %s is null but its count is %zu", what, count);
    return KMINT_OK;
}

static int compare_constants(const void *a, const void *b) {
    return strcmp(((const kmint_constant *)a)->name, ((const kmint_constant *)b)->name);
}

static kmint_status define_constants(km_unit *unit, const kmint_constant *constants, size_t count) {
    KM_TRY(check_list("constants", constants, count));
    kmint_constant sorted[MOST_ITEMS];
    for (size_t i = 0; i < count; i++) {
        KM_TRY(check_identifier("a constant's name", constants[i].name));
        sorted[i] = constants[i];
    }
    qsort(sorted, count, sizeof *sorted, compare_constants);
    for (size_t i = 0; i < count; i++) {
        if (i > 0 && strcmp(sorted[i - 1].name, sorted[i].name) == 0)
            return km_fail(KMINT_ERROR_INVALID, "kernel: the constant %s is given twice", sorted[i].name);
        define(&unit->source, sorted[i].name, sorted[i].value);
    }
    return KMINT_OK;
}

static kmint_status add_headers(km_unit *unit, const kmint_header *headers, size_t count) {
    KM_TRY(check_list("headers", headers, count));
    for (size_t i = 0; i < count; i++) {
        const char *name = headers[i].name;
        if (!name)
            return km_fail(KMINT_ERROR_INVALID, "kernel: a header's name is null");
        /* hipRTC writes each header into a temporary folder under its name. */
        if (!is_made_of(name, WORD_CHARACTERS "./+- ") || name[0] == '/' || strstr(name, ".."))
            return km_fail(KMINT_ERROR_INVALID,
                           "kernel: a header's name is \"%.80s\"; it must be a relative path without \"..\", "
                           "of at most %d letters, digits, spaces and _ . / + -",
                           name, LONGEST_NAME);
        if (km_unit_has_header(unit, name))
            return km_fail(KMINT_ERROR_INVALID, "kernel: the header %s is given twice", name);
        KM_TRY(check_text(name, headers[i].text, unit->arch->vendor));
        KM_TRY(km_unit_add_header(unit, &headers[i]));
    }
    return KMINT_OK;
}

kmint_status km_unit_from_source(const kmint_kernel_source *source, const km_arch *arch, km_unit *unit) {
    *unit = (km_unit){0};
    KM_TRY(check_identifier("name", source->name));
    KM_TRY(check_text(source->name, source->text, arch->vendor));

    start_unit(unit, arch, source->name);
    kmint_status status = define_constants(unit, source->constants, source->constant_count);
    if (status == KMINT_OK)
        status = add_headers(unit, source->headers, source->header_count);
    km_buffer_printf(&unit->source, "#line 1 \"%s.cu\"\n", source->name);
    append_text(&unit->source, source->text);
    return finish_unit(unit, status);
}

void km_unit_free(km_unit *unit) {
    for (size_t i = 0; i < unit->header_count; i++) {
        free((char *)unit->headers[i].name);
        free((char *)unit->headers[i].text);
    }
    free(unit->headers);
    free(unit->bare_headers);
    free(unit->entry);
    km_buffer_free(&unit->source);
    *unit = (km_unit){0};
}

/* ---- Keys ---- */

static void hash_count(XXH3_state_t *state, uint64_t count) {
    const uint64_t little = htole64(count);
    XXH3_128bits_update(state, &little, sizeof little);
}

static void hash_text(XXH3_state_t *state, const char *text) {
    const size_t length = strlen(text);
    hash_count(state, length);
    XXH3_128bits_update(state, text, length);
}

km_key km_unit_key(const km_unit *unit) {
    XXH3_state_t state;
    XXH3_128bits_reset(&state);
    hash_text(&state, unit->arch->name);
    hash_text(&state, unit->entry);
    hash_text(&state, km_buffer_text(&unit->source));
    hash_count(&state, unit->header_count);
    for (size_t i = 0; i < unit->header_count; i++) {
        hash_text(&state, unit->headers[i].name);
        hash_text(&state, unit->bare_headers ? unit->bare_headers[i] : unit->headers[i].text);
    }
    for (size_t i = 0; unit->options[i]; i++)
        hash_text(&state, unit->options[i]);

    XXH128_canonical_t canonical;
    XXH128_canonicalFromHash(&canonical, XXH3_128bits_digest(&state));
    km_key key;
    memcpy(key.bytes, canonical.digest, sizeof key.bytes);
    return key;
}
