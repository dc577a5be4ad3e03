/* A recipe: a template, its named constants and the shape of its blocks. */
#pragma once

#include "backend/backend.h"

enum { KM_MAX_CONSTANTS = 64, KM_RECIPE_STATE_BYTES = 256 };

typedef struct km_recipe km_recipe;

struct km_recipe {
    const char *template_name;                  /* a path under templates/ */
    const char *entry;                          /* its kernel function, which takes one struct */
    kmint_constant constants[KM_MAX_CONSTANTS]; /* macros for the template; a NULL name ends them */
    /* Optional: generated source that goes between the constants and the template. Equal constants give equal
     * source. */
    void (*write_prelude)(const km_recipe *recipe, km_buffer *source);
    km_block block;
    /* Whatever the op's `pack` needs to know of this choice. It is not part of the key. */
    _Alignas(8) unsigned char state[KM_RECIPE_STATE_BYTES];
};
