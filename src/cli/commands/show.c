/* kmint show: all that is stored about one kernel, and its code on request. */
#include "cli/places.h"

#include "base/error.h"

#include <elf.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { OPTION_OUTPUT, OPTION_HEADERS, OPTION_COMPILER };

/* The search for the one row whose key starts with the given digits. */
typedef struct choice {
    const char *compiler; /* part of a build's name; "" for any */
    const km_store *searching;

    const km_store *store; /* NULL until a row is chosen */
    km_row row;
    km_buffer sealed;
    km_buffer other_builds; /* a line each */
    bool ambiguous;
    km_key second_key;
    bool damaged;
} choice;

static void consider(const km_row *row, void *user) {
    choice *chosen = user;
    if (!strstr(row->record.compiler, chosen->compiler))
        return;
    if (!row->intact) {
        chosen->damaged = true;
    } else if (!chosen->store) {
        chosen->row = *row;
        km_record_seal(&row->record, &chosen->sealed);
        if (km_record_unseal(chosen->sealed.data, chosen->sealed.size, &chosen->row.record))
            chosen->store = chosen->searching;
    } else if (memcmp(&row->record.key, &chosen->row.record.key, sizeof(km_key)) != 0) {
        chosen->ambiguous = true;
        chosen->second_key = row->record.key;
    } else if (strcmp(row->record.compiler, chosen->row.record.compiler) != 0) {
        km_buffer_printf(&chosen->other_builds, "%s\n", row->record.compiler);
    }
}

static kmint_status choose(const char *prefix, const km_places *places, choice *chosen) {
    for (size_t i = 0; i < places->count; i++) {
        chosen->searching = places->stores[i];
        KM_TRY(km_outcome_status(km_store_each(places->stores[i], prefix, consider, chosen)));
    }
    KM_TRY(km_buffer_status(&chosen->sealed));
    if (chosen->ambiguous)
        return km_fail(KMINT_ERROR_INVALID, "both %s and %s start with %s; give more of the key",
                       km_key_format(chosen->row.record.key).hex, km_key_format(chosen->second_key).hex,
                       prefix);
    if (!chosen->store && chosen->damaged)
        return km_fail(KMINT_ERROR_CACHE, "kernel %s fails its checksum", prefix);
    if (!chosen->store)
        return km_fail(KMINT_ERROR_NOT_CACHED, "no stored kernel%s has a key that starts with %s",
                       chosen->compiler[0] ? " of that compiler" : "", prefix);
    return KMINT_OK;
}

/* A unit's source starts with its constants, as "#define NAME 4" or "#define NAME (-4)". An op's ends by
 * including its template; a user's has a #line before the user's text. */
static void put_recipe(json_object *recipe, const char *source) {
    static const char define[] = "#define ", include[] = "\n#include \"";
    json_object *constants = km_put_object(recipe, "constants");
    const char *line = source;
    while (strncmp(line, define, strlen(define)) == 0 && strchr(line, '\n')) {
        const char *name = line + strlen(define);
        const char *value = name + strcspn(name, " \n");
        char text[256];
        snprintf(text, sizeof text, "%.*s", (int)(value - name), name);
        json_object_object_add(constants, text,
                               json_object_new_int64(strtoll(value + strspn(value, " ("), NULL, 10)));
        line = strchr(line, '\n') + 1;
    }
    const char *file = NULL;
    if (strncmp(line, "#line", strlen("#line")) != 0)
        for (; (line = strstr(line, include)); line++)
            file = line + strlen(include);
    char *name = file ? strndup(file, strcspn(file, "\"")) : NULL;
    km_put_text(recipe, "template", name);
    free(name);
}

static void print_json(const choice *chosen) {
    const km_record *record = &chosen->row.record;
    json_object *report = km_new_report();
    km_put_row(report, &chosen->row, chosen->store);
    put_recipe(km_put_object(report, "recipe"), record->source);
    km_put_text(report, "options", record->options);
    km_put_text(report, "source", record->source);
    km_put_text(report, "headers", record->headers);
    json_object *builds = km_put_array(report, "other_compilers");
    char *rest = chosen->other_builds.data;
    for (const char *build; (build = strsep(&rest, "\n")) && build[0];)
        km_put_text(builds, NULL, build);
    km_print_report(report);
}

static void print_text(const choice *chosen, bool with_headers) {
    const km_record *record = &chosen->row.record;
    json_object *recipe = km_new_report();
    put_recipe(recipe, record->source);
    km_print_line(
        stdout,
        "key        %s\nin         %s\nproblem    %s\nrecipe     %s\ntarget     %s\nfunction   %s\n"
        "compiler   %s\noptions    %s\nregisters  %d\ncode       %s\nlast used  %s\n",
        km_key_format(record->key).hex, km_store_name(chosen->store), record->problem,
        json_object_to_json_string_ext(recipe, JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE),
        record->target, record->function, record->compiler, record->options, record->registers,
        km_format_bytes(record->code_size).text, km_format_use(&chosen->row).text);
    json_object_put(recipe);
    if (chosen->other_builds.size > 0)
        km_print_line(stdout, "also built by (choose with --compiler):\n%s", chosen->other_builds.data);
    km_print_line(stdout, "// ---- source ----\n%s\n%s", record->source, with_headers ? record->headers : "");
}

/* A cubin and an AMD code object are both ELF files for a GPU. */
static bool is_gpu_code(const char *head) {
    Elf64_Ehdr header;
    memcpy(&header, head, sizeof header);
    return memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 &&
           (header.e_machine == EM_CUDA || header.e_machine == EM_AMDGPU);
}

static kmint_status extract(const char *path, const km_record *record) {
    KM_TRY(km_check_output("-o", path, is_gpu_code, "a kernel's code"));
    FILE *file = fopen(path, "wb");
    bool written = file && fwrite(record->code, 1, record->code_size, file) == record->code_size;
    if (file && fclose(file) != 0)
        written = false;
    return written ? KMINT_OK : km_fail(KMINT_ERROR_CACHE, "cannot write %s: %s", path, strerror(errno));
}

static kmint_status show(const km_args *args, const km_places *places) {
    const char *prefix = args->operand_count > 0 ? args->operands[0] : "";
    const size_t digits = strspn(prefix, "0123456789abcdefABCDEF");
    if (digits == 0 || digits > 2 * sizeof(km_key) || prefix[digits])
        return km_fail(KMINT_ERROR_INVALID,
                       "the key is \"%s\"; it must be 1 to 32 hexadecimal digits, as kmint ls prints them",
                       prefix);

    choice chosen = {.compiler = args->own[OPTION_COMPILER] ? args->own[OPTION_COMPILER] : ""};
    kmint_status status = choose(prefix, places, &chosen);
    if (status == KMINT_OK && args->own[OPTION_OUTPUT])
        status = extract(args->own[OPTION_OUTPUT], &chosen.row.record);
    if (status == KMINT_OK && args->json)
        print_json(&chosen);
    else if (status == KMINT_OK)
        print_text(&chosen, args->own[OPTION_HEADERS] != NULL);
    km_buffer_free(&chosen.sealed);
    km_buffer_free(&chosen.other_builds);
    return status;
}

const km_command km_command_show = {
    .name = "show",
    .operands = "KEY [PACK...]",
    .summary = "Show one kernel, given the first digits of its key",
    .takes = KM_TAKES_CACHE,
    .own =
        {
            [OPTION_OUTPUT] = {"output", 'o', "FILE", "write the cubin or AMD code object to FILE"},
            [OPTION_HEADERS] = {"headers", 0, NULL, "print the template and every header after the source"},
            [OPTION_COMPILER] = {"compiler", 0, "TEXT", "choose the build whose compiler's name holds TEXT"},
        },
    .inspect = show,
    .first_pack = 1,
};
