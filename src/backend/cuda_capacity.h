/* How much of an NVIDIA GPU a launch can use. A stream of a green context has only some of its SMs. */
#pragma once

#include "backend/backend.h"

/* Called once, with the opened driver. */
void km_cuda_capacity_bind(void *library);

/* The largest cluster that `stream` can run if each block takes a whole SM, so it is safe for any kernel. Too
 * slow for the launch path. */
int km_cuda_largest_cluster(const km_function *function, void *stream);

/* As km_driver's `capacity`. */
km_capacity km_cuda_capacity(const km_function *function, void *stream);

/* The stream's green context, as an ordinary context's handle; NULL if it has none. */
void *km_cuda_green_context(void *stream);
