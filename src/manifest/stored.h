/* Stored kernels, as this build of kmint sees them. */
#pragma once

#include "store/record.h"

/* Whether this build derives the record's key from the record's problem and target. If not, another release
 * stored it, and no call will find it. A user's kernel passes, as its key depends on the user's source. */
bool km_record_is_current(const km_record *record);
