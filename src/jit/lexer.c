#include "jit/lexer.h"

#include <string.h>

/* Clang, which is hipRTC's compiler, also ends a line at a lone carriage return. */
static bool is_line_end(char c, km_vendor vendor) {
    return c == '\n' || (c == '\r' && vendor == KM_AMD);
}

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool is_in_word(char c) {
    return is_digit(c) || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') || c == '_' || c == '$';
}

/* Skips each backslash that continues a line. Only Clang allows spaces between it and the line's end. */
static const char *joined(const char *at, km_vendor vendor) {
    while (*at == '\\') {
        const char *end = at + 1 + (vendor == KM_AMD ? strspn(at + 1, " \t\f\v") : 0);
        end += strncmp(end, "\r\n", 2) == 0 || (vendor == KM_AMD && strncmp(end, "\n\r", 2) == 0);
        if (!is_line_end(*end, vendor))
            break;
        at = end + 1;
    }
    return at;
}

static inline const char *next(const char *at, km_vendor vendor) {
    return at[1] == '\\' ? joined(at + 1, vendor) : at + 1;
}

/* Bytes beyond ASCII count as space, as Clang takes Unicode's spaces. */
static const char *skip_space_and_comments(const char *at, km_vendor vendor) {
    for (;;) {
        if (*at == ' ' || *at & 0x80 || (*at >= '\t' && *at <= '\r' && !is_line_end(*at, vendor))) {
            at = next(at, vendor);
        } else if (*at == '/' && *next(at, vendor) == '/') {
            while (*at && !is_line_end(*at, vendor))
                at = next(at, vendor);
        } else if (*at == '/' && *next(at, vendor) == '*') {
            at = next(next(at, vendor), vendor);
            while (*at && !(*at == '*' && *next(at, vendor) == '/'))
                at = next(at, vendor);
            at = *at ? next(next(at, vendor), vendor) : at;
        } else {
            return at;
        }
    }
}

/* A quote that is not closed, as in `#error don't`, runs to the end of its line. */
static const char *end_of_literal(const char *quote, km_vendor vendor) {
    const char *at = next(quote, vendor);
    for (bool escaped = false; *at && !is_line_end(*at, vendor); at = next(at, vendor)) {
        if (*at == *quote && !escaped)
            return at + 1;
        escaped = *at == '\\' && !escaped;
    }
    return at;
}

/* R"tag(...)tag", from its first quote. */
static const char *end_of_raw_string(const char *quote, km_vendor vendor) {
    const size_t tag = strcspn(quote + 1, "() \\\t\r\n");
    if (tag > 16 || quote[1 + tag] != '(')
        return end_of_literal(quote, vendor);
    for (const char *at = quote; (at = strchr(at + 1, ')'));)
        if (strncmp(at + 1, quote + 1, tag) == 0 && at[1 + tag] == '"')
            return at + tag + 2;
    return quote + strlen(quote);
}

/* A number may hold points, and apostrophes between its digits. */
static const char *end_of_word(const char *start, km_vendor vendor) {
    const char *last = start;
    for (const char *at = next(last, vendor);; last = at, at = next(at, vendor))
        if (!is_in_word(*at) &&
            !(is_digit(*start) && (*at == '.' || (*at == '\'' && is_in_word(*next(at, vendor))))))
            return last + 1;
}

static bool is_raw_prefix(km_token word) {
    return km_token_is(word, "R") || km_token_is(word, "u8R") || km_token_is(word, "uR") ||
           km_token_is(word, "UR") || km_token_is(word, "LR");
}

km_token km_first_token(const char *text, km_vendor vendor) {
    text = joined(text, vendor);
    const char *at = skip_space_and_comments(text, vendor);
    km_token token = {KM_TOKEN_SYMBOL, at, at + 1, at != text, vendor};
    if (!*at) {
        token.kind = KM_TOKEN_END;
        token.end = at;
    } else if (is_line_end(*at, vendor)) {
        token.kind = KM_TOKEN_NEWLINE;
    } else if (*at == '"' || *at == '\'') {
        token.kind = KM_TOKEN_LITERAL;
        token.end = end_of_literal(at, vendor);
    } else if (is_in_word(*at)) {
        token.kind = KM_TOKEN_WORD;
        token.end = end_of_word(at, vendor);
        if (*joined(token.end, vendor) == '"' && is_raw_prefix(token)) {
            token.kind = KM_TOKEN_LITERAL;
            token.end = end_of_raw_string(joined(token.end, vendor), vendor);
        }
    } else if (*at == '%' && *next(at, vendor) == ':') {
        token.end = next(at, vendor) + 1;
    }
    return token;
}

km_token km_next_token(km_token previous) {
    return km_first_token(previous.end, previous.vendor);
}

km_token km_read_header_name(km_token token, char *name, size_t size) {
    const int closer = *token.start == '<' ? '>' : '"';
    const char *at = next(token.start, token.vendor), *last = name + size - 1;
    for (; *at && *at != closer && !is_line_end(*at, token.vendor); at = next(at, token.vendor))
        if (name < last)
            *name++ = *at;
    *name = '\0';
    token.end = at + (*at == closer);
    return token;
}

km_token km_read_rest_of_line(km_token token) {
    token.end = joined(token.end, token.vendor);
    while (*token.end && !is_line_end(*token.end, token.vendor))
        token.end = next(token.end, token.vendor);
    return token;
}

bool km_token_is(km_token token, const char *spelling) {
    const char *at = token.start;
    for (; at < token.end && *at == *spelling; at = next(at, token.vendor))
        spelling++;
    return at >= token.end && !*spelling;
}

void km_token_append(km_token token, km_buffer *text) {
    const size_t size = (size_t)(token.end - token.start);
    const bool is_raw = token.kind == KM_TOKEN_LITERAL && is_in_word(*token.start);
    if (is_raw || !memchr(token.start, '\\', size)) {
        km_buffer_append(text, token.start, size);
        return;
    }
    for (const char *at = token.start; at < token.end; at = next(at, token.vendor))
        km_buffer_append(text, at, 1);
}

/* Whether two tokens would read as one if the space between them went. */
static bool would_merge(km_token left, km_token right) {
    static const char operators[] = "++ -- -> << >> <= >= == != && || += -= *= /= %= &= |= ^= :: ## // /*";
    if (left.kind == KM_TOKEN_SYMBOL && right.kind == KM_TOKEN_SYMBOL)
        return strstr(operators, (const char[]){*left.start, *right.start, '\0'});
    return left.kind != KM_TOKEN_SYMBOL && right.kind != KM_TOKEN_SYMBOL;
}

void km_append_bare_code(const char *source, km_buffer *code) {
    km_token previous = {.kind = KM_TOKEN_SYMBOL, .start = ";"};
    int place = -1; /* of the token in its directive, whose # is 0; -1 outside one */
    bool defines = false, spaced = false;
    for (km_token token = km_first_token(source, KM_NVIDIA); token.kind != KM_TOKEN_END;
         token = km_next_token(token)) {
        spaced |= token.after_space || token.kind == KM_TOKEN_NEWLINE;
        if (token.kind == KM_TOKEN_NEWLINE) {
            if (place >= 0)
                km_buffer_append(code, "\n", 1);
            place = -1;
            continue;
        }
        place += place >= 0 || *token.start == '#';
        defines = place == 1 ? km_token_is(token, "define") : defines;
        /* A space after a macro's name decides whether the parenthesis holds its parameters. */
        const bool follows_macro_name = defines && place == 3 && *token.start == '(';
        if (spaced && (follows_macro_name || would_merge(previous, token)))
            km_buffer_append(code, " ", 1);
        km_token_append(token, code);
        previous = token;
        spaced = false;
    }
}
