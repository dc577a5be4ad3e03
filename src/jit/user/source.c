#include "jit/user/source.h"

#include "base/error.h"
#include "jit/user/includes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_NAME = 255, MOST_ITEMS = 1024, LONGEST_TEXT = 16 << 20 };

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
        km_buffer_printf(&unit->constants, "%s\"%s\": %" PRId64, i ? ", " : "", sorted[i].name,
                         sorted[i].value);
        if (i > 0 && strcmp(sorted[i - 1].name, sorted[i].name) == 0)
            return km_fail(KMINT_ERROR_INVALID, "kernel: the constant %s is given twice", sorted[i].name);
        km_append_define(&unit->source, sorted[i].name, sorted[i].value);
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

    km_unit_start(unit, arch, source->name);
    kmint_status status = define_constants(unit, source->constants, source->constant_count);
    if (status == KMINT_OK)
        status = add_headers(unit, source->headers, source->header_count);
    km_buffer_printf(&unit->source, "#line 1 \"%s.cu\"\n", source->name);
    km_append_source(&unit->source, source->text);
    return km_unit_finish(unit, status);
}
