/* A server whose cache lacks a call's own kernels, and which may not compile them. */
#pragma once

#include "base/buffer.h"
#include "ops/op.h"

/* Compiles into km_test_context's cache what each of the call's launches would fall back to after `steps`
 * steps, or after as many as it has. */
void km_warm_fallbacks(const km_op *op, const void *args, int steps);

/* A context on that cache, which the caller destroys. It appends each warning to `log`, as a line. */
kmint_context *km_server_context(kmint_compile_mode compile, km_buffer *log);
