#include "jit/user/lexer.h"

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

/* Skips each line splice: a backslash and the line end after it. Only Clang allows spaces between the two. */
static const char *skip_line_splices(const char *at, km_vendor vendor) {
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
    return at[1] == '\\' ? skip_line_splices(at + 1, vendor) : at + 1;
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
    const char *at = skip_space_and_comments(skip_line_splices(text, vendor), vendor);
    km_token token = {KM_TOKEN_SYMBOL, at, at + 1, vendor};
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
        if (*skip_line_splices(token.end, vendor) == '"' && is_raw_prefix(token)) {
            token.kind = KM_TOKEN_LITERAL;
            token.end = end_of_raw_string(skip_line_splices(token.end, vendor), vendor);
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
    token.end = skip_line_splices(token.end, token.vendor);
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
