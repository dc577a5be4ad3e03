/* Splits CUDA or HIP source into tokens as a C++17 preprocessor does. It expands nothing. */
#pragma once

#include "backend/arch.h"

#include <stddef.h>

typedef enum km_token_kind {
    KM_TOKEN_END,
    KM_TOKEN_NEWLINE,
    KM_TOKEN_WORD,    /* an identifier or a number */
    KM_TOKEN_LITERAL, /* a string or a character */
    KM_TOKEN_SYMBOL,  /* one character of punctuation, or the digraph of # */
} km_token_kind;

typedef struct km_token {
    km_token_kind kind;
    const char *start, *end; /* may span continued lines */
    km_vendor vendor;        /* whose compiler is followed, where the two differ */
} km_token;

km_token km_first_token(const char *text, km_vendor vendor);
km_token km_next_token(km_token previous);

/* Reads the token again as the start of "name" or <name>, in which neither a backslash nor a comment is
 * special, and copies as much of the name as fits. */
km_token km_read_header_name(km_token token, char *name, size_t size);

/* Extends the token to the end of its line, over anything that looks like a comment or a quote. */
km_token km_read_rest_of_line(km_token token);

/* Joins the token's continued lines. */
bool km_token_is(km_token token, const char *spelling);
