#include "jit/unit.h"

#include "base/error.h"
#include "jit/templates.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Inlined so that the state can live on the stack; its forced inlining does not compile at -Og. */
#define XXH_INLINE_ALL
#define XXH_NO_INLINE_HINTS 1
#include <xxhash.h>

void km_unit_start(km_unit *unit, const km_arch *arch, const char *entry) {
    *unit = (km_unit){.arch = arch, .entry = strdup(entry)};
    const char *const *options = km_compiler_for(arch->vendor)->options;
    for (size_t i = 0; options[i]; i++)
        unit->options[i] = options[i];
}

static int compare_headers(const void *a, const void *b) {
    return strcmp(((const kmint_header *)a)->name, ((const kmint_header *)b)->name);
}

kmint_status km_unit_finish(km_unit *unit, kmint_status status) {
    if (status == KMINT_OK)
        status = unit->entry ? km_buffer_status(&unit->source) : km_out_of_memory();
    if (status != KMINT_OK)
        km_unit_free(unit);
    else if (unit->header_count > 1)
        qsort(unit->headers, unit->header_count, sizeof *unit->headers, compare_headers);
    return status;
}

void km_append_source(km_buffer *buffer, const char *text) {
    if (strncmp(text, "\xEF\xBB\xBF", 3) == 0)
        text += 3;
    for (const char *end; (end = strstr(text, "\r\n")); text = end + 1)
        km_buffer_append(buffer, text, (size_t)(end - text));
    km_buffer_append(buffer, text, strlen(text));
}

static kmint_status append_header(km_unit *unit, kmint_header header) {
    kmint_header *headers = realloc(unit->headers, (unit->header_count + 1) * sizeof *headers);
    if (!headers)
        return km_out_of_memory();
    unit->headers = headers;
    headers[unit->header_count++] = header;
    return KMINT_OK;
}

kmint_status km_unit_add_header(km_unit *unit, const kmint_header *header) {
    KM_TRY(append_header(unit, (kmint_header){0}));
    km_buffer text = {0};
    km_append_source(&text, header->text);
    char *name = strdup(header->name);
    unit->headers[unit->header_count - 1] = (kmint_header){name, text.data};
    return name ? km_buffer_status(&text) : km_out_of_memory();
}

bool km_unit_has_header(const km_unit *unit, const char *name) {
    for (size_t i = 0; i < unit->header_count; i++)
        if (strcmp(unit->headers[i].name, name) == 0)
            return true;
    return false;
}

void km_append_define(km_buffer *source, const char *name, int64_t value) {
    if (value >= 0)
        km_buffer_printf(source, "#define %s %" PRId64 "\n", name, value);
    else if (value > INT64_MIN)
        km_buffer_printf(source, "#define %s (%" PRId64 ")\n", name, value);
    else
        km_buffer_printf(source, "#define %s (%" PRId64 " - 1)\n", name, value + 1);
}

void km_unit_free(km_unit *unit) {
    for (size_t i = 0; i < unit->header_count && !unit->built_in; i++) {
        free((char *)unit->headers[i].name);
        free((char *)unit->headers[i].text);
    }
    free(unit->headers);
    free(unit->entry);
    km_buffer_free(&unit->source);
    km_buffer_free(&unit->constants);
    *unit = (km_unit){0};
}

/* ---- Recipes ---- */

static const km_template *find_template(const char *name, size_t length) {
    for (const km_template *file = km_templates; file->name; file++)
        if (strncmp(file->name, name, length) == 0 && file->name[length] == '\0')
            return file;
    return NULL;
}

/* Adds the templates that `text` includes, and those that they do. A name that is no template's is left for
 * the compiler to report, since its #include may be in a branch that only the host compiles. */
static kmint_status add_included(km_unit *unit, const char *text) {
    static const char directive[] = "#include \"";
    for (const char *at = text; (at = strstr(at, directive)); at++) {
        const char *name = at + sizeof directive - 1;
        const km_template *file = find_template(name, strcspn(name, "\""));
        if ((at > text && at[-1] != '\n') || !file || km_unit_has_header(unit, file->name))
            continue;
        KM_TRY(append_header(unit, (kmint_header){file->name, file->text}));
        KM_TRY(add_included(unit, file->text));
    }
    return KMINT_OK;
}

kmint_status km_unit_from_recipe(const km_recipe *recipe, const km_arch *arch, km_unit *unit) {
    km_unit_start(unit, arch, recipe->entry);
    unit->built_in = true;
    km_buffer *source = &unit->source;
    km_append_define(source, "KM_ARCH", arch->version);
    km_append_define(source, "KM_WARP", arch->warp);
    km_append_define(source, "KM_CLUSTERS", arch->clusters);
    km_append_define(source, "KM_DEPENDENT_LAUNCH", arch->dependent_launch);
    for (size_t i = 0; i < KM_MAX_CONSTANTS && recipe->constants[i].name; i++)
        km_append_define(source, recipe->constants[i].name, recipe->constants[i].value);
    km_buffer_printf(source, "#include \"primitives/%s.cuh\"\n", arch->vendor == KM_AMD ? "amd" : "nvidia");
    if (recipe->write_prelude)
        recipe->write_prelude(recipe, source);
    km_buffer_printf(source, "\n#include \"%s\"\n", recipe->template_name);
    return km_unit_finish(unit, add_included(unit, km_buffer_text(source)));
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
        const char *name = unit->headers[i].name;
        hash_text(&state, name);
        hash_text(&state, unit->built_in ? find_template(name, strlen(name))->digest : unit->headers[i].text);
    }
    for (size_t i = 0; unit->options[i]; i++)
        hash_text(&state, unit->options[i]);

    XXH128_canonical_t canonical;
    XXH128_canonicalFromHash(&canonical, XXH3_128bits_digest(&state));
    km_key key;
    memcpy(key.bytes, canonical.digest, sizeof key.bytes);
    return key;
}
