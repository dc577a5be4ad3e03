/* The device code under templates/, embedded at build time by embed.cmake. */
#pragma once

typedef struct km_template {
    const char *name; /* its path under templates/ */
    const char *text;
    const char *digest; /* a hash of the text without its comments, indentation and line breaks */
} km_template;

/* In the order of their names. A NULL name ends them. */
extern const km_template km_templates[];
