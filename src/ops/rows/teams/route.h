/* The fields of the router's manifest entries. One kernel serves an entry, at every token count, k and
 * scoring. */
#pragma once

#include "ops/op.h"

enum { KM_ROUTE_EXPERTS, KM_ROUTE_DTYPE, KM_ROUTE_GROUPS /* zero for a choice that groups do not limit */ };

enum { KM_ROUTE_MOST_EXPERTS = 1024, KM_ROUTE_MOST_GROUPS = 32, KM_ROUTE_MOST_K = 32 };
