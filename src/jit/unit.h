/* From a recipe to the unit that is compiled, and the key that a unit is stored under. */
#pragma once

#include "base/key.h"
#include "jit/recipe.h"

/* The unit is a stub and the embedded files that it reaches. The stub defines KM_ARCH (the version), KM_WARP,
 * KM_CLUSTERS and KM_DEPENDENT_LAUNCH, then the recipe's constants, then includes the vendor's
 * primitives/nvidia.cuh or primitives/amd.cuh, then holds the prelude, then includes the template. */
kmint_status km_unit_from_recipe(const km_recipe *recipe, const km_arch *arch, km_unit *unit);

/* Safe on a zeroed unit, which is what a failed constructor leaves. */
void km_unit_free(km_unit *unit);

/* XXH3-128 of the length-prefixed unit and architecture. Templates count without their comments,
 * though the compiler gets them whole, so they must not use __LINE__. A user's source counts as it is. */
km_key km_unit_key(const km_unit *unit);

/* ---- For building a unit from a user's source ---- */

void km_unit_start(km_unit *unit, const km_arch *arch, const char *entry);

/* Sorts the headers, or frees the unit if `status` or anything else has failed. */
kmint_status km_unit_finish(km_unit *unit, kmint_status status);

/* Appends a copy of the header. */
kmint_status km_unit_add_header(km_unit *unit, const kmint_header *header);
bool km_unit_has_header(const km_unit *unit, const char *name);

/* Appends text without a byte order mark or CRLF line ends, so that the key ignores them. */
void km_append_source(km_buffer *buffer, const char *text);
void km_append_define(km_buffer *source, const char *name, int64_t value);
