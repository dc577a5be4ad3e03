/* The device code under templates/, embedded at build time by embed.cmake. */
#pragma once

typedef struct km_template {
    const char *name; /* its path under templates/ */
    const char *text;
    _Atomic(char *) bare_code; /* the text without comments or layout, made at its first use */
} km_template;

/* In the order of their names. A NULL name ends them. */
extern km_template km_templates[];
