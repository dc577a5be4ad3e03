/* From a user's own kernel to a unit. */
#pragma once

#include "jit/unit.h"

/* Checks the names and the limits. The unit's source is the constants, as macros, and then the user's text.
 */
kmint_status km_unit_from_source(const kmint_kernel_source *source, const km_arch *arch, km_unit *unit);
