/* From a recipe, or a user's source, to the unit that is compiled and the key that it is stored under. */
#pragma once

#include "base/key.h"
#include "jit/recipe.h"
#include "jit/templates.h"

/* The unit is a stub and the embedded files that it reaches. The stub defines KM_ARCH (the version), KM_WARP,
 * KM_CLUSTERS and KM_DEPENDENT_LAUNCH, then the recipe's constants, then includes the vendor's
 * primitives/nvidia.cuh or primitives/amd.cuh, then holds the prelude, then includes the template. */
kmint_status km_unit_from_recipe(const km_recipe *recipe, const km_arch *arch, km_unit *unit);

/* The same with other files than the embedded ones. They must outlive the unit. */
kmint_status km_unit_from_templates(const km_recipe *recipe, const km_arch *arch, km_template *templates,
                                    km_unit *unit);

kmint_status km_unit_from_source(const kmint_kernel_source *source, const km_arch *arch, km_unit *unit);

/* Appends a copy of the header. */
kmint_status km_unit_add_header(km_unit *unit, const kmint_header *header);
bool km_unit_has_header(const km_unit *unit, const char *name);

/* Safe on a zeroed unit, which is what a failed constructor leaves. */
void km_unit_free(km_unit *unit);

/* XXH3-128 of the length-prefixed unit and architecture. Templates count without their comments and layout,
 * though the compiler gets them whole, so they must not use __LINE__. A user's source counts as it is. */
km_key km_unit_key(const km_unit *unit);
