/* Cases for the router, and what FP64 on the host makes of them. */
#pragma once

#include "support/test.h"

typedef struct km_router {
    const char *name;
    int32_t experts, k, groups, top_groups;
    kmint_scoring scoring;
    bool renormalize;
    float scale;
    kmint_dtype dtype, bias_dtype; /* zero for no bias */
    int32_t shared_experts;
} km_router;

/* Those of real models, and then awkward ones. A NULL name ends them. */
extern const km_router km_routers[];

/* Arguments in host memory of exact size. The first tokens are hard ones: constant, masked, infinite and NaN.
 */
kmint_route_args km_route_args(const km_router *router, int64_t tokens);
void km_route_args_free(const kmint_route_args *args);

/* Fails the test unless the outputs, in host memory, are right. */
void km_assert_routed(const km_router *router, const kmint_route_args *args);
