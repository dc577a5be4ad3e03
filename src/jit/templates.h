/* The device code under templates/, embedded at build time by embed.cmake. */
#pragma once

#include <kmint.h>

/* Named by their paths under templates/, in that order. A NULL name ends them. */
extern const kmint_header km_templates[];
