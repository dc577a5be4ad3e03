/* The runtime as the rest of the project sees it. Everything acts on the thread's current device context. */
#pragma once

#include "jit/jit.h"
#include "ops/op.h"

/* A problem's recipe and its loaded kernel. Its context owns it. */
typedef struct km_plan km_plan;

km_jit *km_context_jit(const kmint_context *context);

/* Opens the driver and describes the device that a call on this thread would use. */
kmint_status km_context_device(kmint_context *context, km_device *device);

/* Runs a call, given the op's whole argument struct. */
kmint_status km_run(kmint_context *context, const km_op *op, const void *args, void *stream);

/* Loads a problem ahead of its calls. It is recorded as seen only once a call has used it. `request` is
 * what its kernel's request starts from. */
kmint_status km_preload_problem(kmint_context *context, const km_problem *problem, km_request request);

/* Whether a call has had to compile, with compiling ahead switched on. */
bool km_has_compiled_ahead(const kmint_context *context);

/* A linear layer, whose weight is a contiguous [n, k]. */
typedef struct km_layer {
    int n, k;
} km_layer;

/* For a model that is about to run the `current` layer. Compiles in the background the kernels of its
 * `others` for as many rows, and then those of all of them for any number. It does nothing unless
 * km_has_compiled_ahead. */
void km_expect_layers(kmint_context *context, kmint_dtype dtype, int64_t rows, km_layer current,
                      const km_layer *others, size_t count);

/* Records now the preloaded problems that calls have used. A thread does this every second, and so does
 * kmint_destroy; this is for a program that exits without destroying its context. */
void km_record_seen(kmint_context *context);

/* Returns how many parameters a kernel has, or -1 where the driver cannot tell, and writes the sizes of the
 * first `most`. It asks the driver each time. */
int km_kernel_parameters(const kmint_kernel *kernel, uint32_t *bytes, int most);

/* For tuning: loads any recipe for the problem, as a plan that ordinary calls never find. */
kmint_status km_plan_from_recipe(kmint_context *context, const km_problem *problem, const km_recipe *recipe,
                                 const km_plan **plan);

/* Packs and launches a call that its op has described, and that is not empty. */
kmint_status km_plan_launch(const km_plan *plan, km_call *call, void *stream);
