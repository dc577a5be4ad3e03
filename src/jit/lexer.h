/* Splits CUDA or HIP source into tokens as a C++17 preprocessor does. It expands nothing. */
#pragma once

#include "base/buffer.h"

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
    bool after_space;        /* white space or a comment stands before it */
} km_token;

/* The first token at or after `text`. The one that follows it is km_next_token(token.end). */
km_token km_next_token(const char *text);

/* These two join a token's continued lines. */
bool km_token_is(km_token token, const char *spelling);
void km_token_append(km_token token, km_buffer *text);

/* Appends the source without comments, and with only the spaces and line ends that change its meaning. */
void km_append_bare_code(const char *source, km_buffer *code);
