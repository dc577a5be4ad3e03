/* Both compilers read absolute paths, and hipRTC also searches the system's folders. No option stops that, so
 * the operand of each #include and __has_include is rewritten:
 *
 *   one of the unit's headers   stays as it is
 *   any other name              becomes a name that no file has
 *   a macro                     is wrapped, so that what it expands to becomes the middle of a longer name
 *
 * Each header gets aliases with those longer names, which no file on the disk has. A source that would get
 * round the rewriting is refused. This guards the cache against mistakes: it is no sandbox. */
#include "jit/user/includes.h"

#include "base/error.h"
#include "base/util.h"
#include "jit/unit.h"
#include "jit/user/lexer.h"

#include <stdlib.h>
#include <string.h>

#define ALIAS_PREFIX "kmint_header="
#define ALIAS_SUFFIX ".kmint_header" /* Clang retries a missing name without its last punctuation */
#define UNKNOWN_PREFIX "not among the kernel's headers: "

static const char macros[] =
    "#define KMINT_QUOTED_(...) #__VA_ARGS__\n"
    "#define KMINT_HEADER_(...) <" ALIAS_PREFIX "KMINT_QUOTED_(__VA_ARGS__)" ALIAS_SUFFIX ">\n";

enum { NAME_BYTES = 512 };

typedef struct operand {
    const char *start, *end;
    char opener;           /* " or <, or NUL for a macro */
    char name[NAME_BYTES]; /* between the two, if there is an opener; cut short if it is longer */
    bool skips_own_folder; /* of #include_next */
} operand;

typedef struct scanner {
    km_token token;
    bool in_directive, in_macro;
} scanner;

static bool ends_line(km_token token) {
    return token.kind == KM_TOKEN_NEWLINE || token.kind == KM_TOKEN_END;
}

static bool is_any_of(km_token token, const char *const *spellings) {
    while (*spellings && !km_token_is(token, *spellings))
        spellings++;
    return *spellings != NULL;
}

#define IS_ANY_OF(token, ...) is_any_of(token, (const char *const[]){__VA_ARGS__, NULL})

static bool tests_for_file(km_token word) {
    return IS_ANY_OF(word, "__has_include", "__has_include_next", "__has_embed");
}

/* Reads the operand that follows the scanner's token. A macro's runs to the end of the line, or to the
 * parenthesis that closes __has_include. In a macro's body, <name> may hold its parameters. */
static void read_operand(scanner *s, operand *found) {
    km_token token = km_next_token(s->token);
    *found = (operand){.start = token.start, .end = token.start};
    if (*token.start == '"' || (*token.start == '<' && !s->in_macro)) {
        found->opener = *token.start;
        s->token = km_read_header_name(token, found->name, sizeof found->name);
        found->end = s->token.end;
        return;
    }
    for (int depth = 0; !ends_line(token); token = km_next_token(token)) {
        depth += (*token.start == '(') - (*token.start == ')');
        if (depth < 0)
            break;
        s->token = token;
        found->end = token.end;
    }
}

/* Finds the next operand that names a file. False at the end of the text. */
static bool next_operand(scanner *s, operand *found) {
    for (; s->token.kind != KM_TOKEN_END; s->token = km_next_token(s->token)) {
        km_token word = s->token;
        bool names_file = false;
        if (word.kind == KM_TOKEN_NEWLINE) {
            s->in_directive = s->in_macro = false;
        } else if (!s->in_directive && IS_ANY_OF(word, "#", "%:")) {
            s->in_directive = true;
            word = km_next_token(word);
            names_file = IS_ANY_OF(word, "include", "include_next", "import", "embed");
            s->in_macro = km_token_is(word, "define");
            if (s->in_macro && km_next_token(word).kind == KM_TOKEN_WORD)
                s->token = km_next_token(word); /* its name, which may be __has_include */
            /* Clang sees no comment in these two. */
            if (word.vendor == KM_AMD && IS_ANY_OF(word, "warning", "error"))
                s->token = km_read_rest_of_line(word);
        } else if (tests_for_file(word)) {
            names_file = km_token_is(km_next_token(word), "(");
        }
        if (names_file) {
            s->token = *word.start == '_' ? km_next_token(word) : word;
            read_operand(s, found);
            found->skips_own_folder = IS_ANY_OF(word, "include_next", "__has_include_next");
            s->token = km_next_token(s->token);
            return true;
        }
    }
    return false;
}

/* Refuses the names in `macros`, and a __has_include that a macro would give its operand to, or would paste
 * together from __has_. Directives and `defined` may name it without an operand. */
static kmint_status check_words(const char *name, const char *text, km_vendor vendor) {
    bool is_macro_name = false;
    for (km_token word = km_first_token(text, vendor); word.kind != KM_TOKEN_END;
         word = km_next_token(word)) {
        const int length = (int)(word.end - word.start);
        if (IS_ANY_OF(word, "KMINT_HEADER_", "KMINT_QUOTED_", "kmint_header"))
            return km_fail(KMINT_ERROR_INVALID, "kernel: %s uses the name %.*s, which is reserved", name,
                           length, word.start);
        if (km_token_is(word, "__has_") ||
            (tests_for_file(word) && !is_macro_name && !km_token_is(km_next_token(word), "(")))
            return km_fail(KMINT_ERROR_INVALID,
                           "kernel: %s uses %.*s with no operand; write __has_include(name), so that kmint "
                           "can keep it from the disk",
                           name, length, word.start);
        is_macro_name =
            IS_ANY_OF(word, "defined", "define", "undef", "ifdef", "ifndef", "elifdef", "elifndef") ||
            (is_macro_name && km_token_is(word, "("));
    }
    return KMINT_OK;
}

/* AMD's assembler reads files too. A directive's operand starts with a quote, escaped or not. */
static kmint_status check_assembly(const char *name, const char *text) {
    for (const char *const *directive = (const char *const[]){".include", ".incbin", NULL}; *directive;
         directive++)
        for (const char *at = text; (at = strcasestr(at, *directive));) {
            at += strlen(*directive);
            at += strspn(at, " \t");
            if (*at == '"' || *at == '\\')
                return km_fail(KMINT_ERROR_INVALID,
                               "kernel: %s uses the assembler's %s; pass the file as a header, so that the "
                               "cache sees it change",
                               name, *directive);
        }
    return KMINT_OK;
}

kmint_status km_check_includes(const char *name, const char *text, km_vendor vendor) {
    KM_TRY(check_words(name, text, vendor));
    if (vendor == KM_AMD)
        KM_TRY(check_assembly(name, text));
    scanner s = {.token = km_first_token(text, vendor)};
    for (operand found; next_operand(&s, &found);)
        if (found.name[0] == '/')
            return km_fail(KMINT_ERROR_INVALID,
                           "kernel: %s includes %c%s%c; pass the file as a header, so that the cache sees it "
                           "change",
                           name, found.opener, found.name, found.opener == '<' ? '>' : '"');
    return KMINT_OK;
}

/* Resolves "." and ".." in place. False if the path leaves the folder that it starts in. */
static bool resolve_dots(char *path) {
    char *end = path;
    for (const char *part = path; *part; part += *part == '/') {
        const size_t length = strcspn(part, "/");
        if (length == 2 && strncmp(part, "..", 2) == 0) {
            if (end == path)
                return false;
            char *slash = memrchr(path, '/', (size_t)(end - path));
            end = slash ? slash : path;
        } else if (length > 0 && !(length == 1 && *part == '.')) {
            if (end > path)
                *end++ = '/';
            end = (char *)memmove(end, part, length) + length;
        }
        part += length;
    }
    *end = '\0';
    return true;
}

static bool names_header_from(const km_unit *unit, const char *includer, const char *name) {
    const char *slash = strrchr(includer, '/');
    char path[2 * NAME_BYTES];
    snprintf(path, sizeof path, "%.*s%s", slash ? (int)(slash - includer) + 1 : 0, includer, name);
    return km_unit_has_header(unit, path) || (resolve_dots(path) && km_unit_has_header(unit, path));
}

/* `includer` is a header's name, or "" for the source. hipRTC also looks in the includer's own folder. */
static bool names_header(const km_unit *unit, const char *includer, const operand *found) {
    if (found->name[0] == '/' || (found->skips_own_folder && *includer && unit->arch->vendor == KM_AMD))
        return false;
    return names_header_from(unit, "", found->name) ||
           (found->opener == '"' && names_header_from(unit, includer, found->name));
}

/* Returns whether a macro names any file. */
static bool append_confined(const km_unit *unit, const char *includer, const char *text,
                            km_buffer *confined) {
    bool has_macros = false;
    scanner s = {.token = km_first_token(text, unit->arch->vendor)};
    for (operand found; next_operand(&s, &found);) {
        if (found.opener && names_header(unit, includer, &found))
            continue;
        km_buffer_append(confined, text, (size_t)(found.start - text));
        text = found.end;
        if (!found.opener) {
            km_buffer_printf(confined, "KMINT_HEADER_(%.*s)", (int)(found.end - found.start), found.start);
            has_macros = true;
            continue;
        }
        /* The name stays for the compiler's message, as far as it holds nothing that could end it. */
        km_buffer_printf(confined, "\"" UNKNOWN_PREFIX "%.*s\"", (int)strcspn(found.name, "\"\\"),
                         found.name);
        for (const char *at = found.start; at < found.end; at++)
            if (*at == '\n')
                km_buffer_printf(confined, "\\\n");
    }
    km_buffer_printf(confined, "%s",
                     confined->size || *text ? text : "\n"); /* hipRTC refuses an empty header */
    return has_macros;
}

static kmint_status add_aliases(km_unit *confined, const char *name) {
    char text[NAME_BYTES], quoted[NAME_BYTES], angled[NAME_BYTES];
    snprintf(text, sizeof text, "#include <%s>\n", name);
    snprintf(quoted, sizeof quoted, ALIAS_PREFIX "\"\\\"%s\\\"\"" ALIAS_SUFFIX, name);
    snprintf(angled, sizeof angled, ALIAS_PREFIX "\"<%s>\"" ALIAS_SUFFIX, name);
    KM_TRY(km_unit_add_header(confined, &(kmint_header){quoted, text}));
    return km_unit_add_header(confined, &(kmint_header){angled, text});
}

static kmint_status confine(const km_unit *unit, km_unit *confined) {
    km_buffer_printf(&confined->source, "%s", macros);
    bool has_macros = append_confined(unit, "", km_buffer_text(&unit->source), &confined->source);
    for (const kmint_header *header = unit->headers; header < unit->headers + unit->header_count; header++) {
        km_buffer text = {0};
        has_macros |= append_confined(unit, header->name, header->text, &text);
        kmint_status status = km_buffer_status(&text);
        if (status == KMINT_OK)
            status = km_unit_add_header(confined, &(kmint_header){header->name, text.data});
        km_buffer_free(&text);
        KM_TRY(status);
    }
    for (size_t i = 0; has_macros && i < unit->header_count; i++)
        KM_TRY(add_aliases(confined, unit->headers[i].name));
    return km_buffer_status(&confined->source);
}

kmint_status km_compile_confined(const km_unit *unit, km_buffer *code, km_buffer *log) {
    km_unit confined = {.arch = unit->arch, .cancel = unit->cancel, .entry = strdup(unit->entry)};
    memcpy(confined.options, unit->options, sizeof confined.options);
    kmint_status status = confined.entry ? confine(unit, &confined) : km_out_of_memory();
    if (status == KMINT_OK)
        status = km_compiler_for(unit->arch->vendor)->compile(&confined, code, log);
    if (status == KMINT_ERROR_COMPILE && strstr(km_buffer_text(log), ALIAS_PREFIX "\""))
        km_set_error("a macro makes an #include name a file that is not among the kernel's headers; pass the "
                     "file as a header, so that the cache sees it change. %s",
                     kmint_last_error());
    km_unit_free(&confined);
    return status;
}
