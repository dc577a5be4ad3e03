/* A real NVIDIA GPU, for tests. Any failure fails the test. */
#pragma once

#include "backend/backend.h"
#include "support/test.h"

/* Makes the first GPU current and returns a context, which has the environment's cache and lasts for the
 * test. Without a GPU it skips the test or, under KMINT_REQUIRE_GPU=1, fails it. Call it first. */
kmint_context *km_gpu_start(void);
const km_device *km_gpu_device(void);

/* A NaN in every dtype but the FNUZ ones, and -1 as an index. */
enum { KM_POISON = 0xff, KM_GUARD_BYTES = 4096 };

/* 256-byte aligned memory full of poison, between two guard bands of the same. */
void *km_gpu_alloc(size_t bytes);

/* Both assert that the guard bands are untouched. */
void km_gpu_check_guards(const void *memory);
void km_gpu_free(void *memory);

/* These wait for all streams, both before and after, so none may be used during a capture. */
void km_gpu_fill(void *memory, int byte, size_t bytes);
void km_gpu_upload(void *memory, const void *host, size_t bytes);
void km_gpu_download(void *host, const void *memory, size_t bytes);
void *km_gpu_copy_of(const void *host, size_t bytes);
void km_gpu_wait(void);

/* A new stream that does not synchronise with the default one. */
void *km_gpu_stream(void);

/* Makes `stream` wait for what is now queued on `other`. In a capture, this forks or joins. */
void km_gpu_stream_after(void *stream, void *other);

/* Captures in global mode, the strictest. The end returns a graph that is ready to launch. */
void km_gpu_capture_begin(void *stream);
void *km_gpu_capture_end(void *stream);
void km_gpu_graph_launch(void *graph, void *stream);

/* Calls any other function of the driver by its exported name. Arguments need their exact types. */
#define KM_CUDA(name, ...) km_gpu_check(km_gpu_function(#name)(__VA_ARGS__), #name)
typedef int (*km_cuda_function)();
km_cuda_function km_gpu_function(const char *name);
void km_gpu_check(int result, const char *name);
