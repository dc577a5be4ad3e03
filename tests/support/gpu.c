#include "support/gpu.h"

#include "runtime/runtime.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ALLOCATIONS = 4096, NON_BLOCKING = 1, NO_TIMING = 2, GLOBAL_MODE = 0 };

typedef struct allocation {
    unsigned char *start;
    size_t bytes;
} allocation;

static void *library;
static kmint_context *context;
static km_device device;
static allocation allocations[MOST_ALLOCATIONS];

km_cuda_function km_gpu_function(const char *name) {
    void *address = library ? dlsym(library, name) : NULL;
    if (!address)
        cr_assert_fail("%s is missing, or km_gpu_start was not called", name);
    return (km_cuda_function)address;
}

void km_gpu_check(int result, const char *name) {
    if (result == 0)
        return;
    const char *error = "an unknown error";
    km_gpu_function("cuGetErrorName")(result, &error);
    cr_assert_fail("%s gave %s", name, error);
}

kmint_context *km_gpu_start(void) {
    if (context)
        return context;
    if (km_cuda.open() != KMINT_OK) {
        const char *required = getenv("KMINT_REQUIRE_GPU");
        if (required && required[0] && strcmp(required, "0") != 0)
            cr_assert_fail("KMINT_REQUIRE_GPU is set, but %s", kmint_last_error());
        cr_skip_test("needs an NVIDIA GPU");
    }
    library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    KM_ASSERT_OK(kmint_create(NULL, &context));
    KM_ASSERT_OK(km_context_device(context, &device));
    return context;
}

const km_device *km_gpu_device(void) {
    return &device;
}

static allocation *allocation_at(const void *memory) {
    for (size_t i = 0; i < MOST_ALLOCATIONS; i++)
        if (allocations[i].start == memory)
            return &allocations[i];
    cr_assert_fail("%p is not from km_gpu_alloc, or too many allocations are live", memory);
    abort();
}

void *km_gpu_alloc(size_t bytes) {
    const size_t total = KM_GUARD_BYTES + bytes + KM_GUARD_BYTES;
    unsigned char *base = NULL;
    KM_CUDA(cuMemAlloc_v2, &base, total);
    km_gpu_fill(base, KM_POISON, total);
    *allocation_at(NULL) = (allocation){base + KM_GUARD_BYTES, bytes};
    return base + KM_GUARD_BYTES;
}

static void check_guard(const allocation *guarded, ptrdiff_t offset) {
    unsigned char guard[KM_GUARD_BYTES];
    km_gpu_download(guard, guarded->start + offset, sizeof guard);
    for (ptrdiff_t i = 0; i < KM_GUARD_BYTES; i++)
        if (guard[i] != KM_POISON)
            cr_assert_fail("byte %td of a buffer of %zu bytes was written", offset + i, guarded->bytes);
}

void km_gpu_check_guards(const void *memory) {
    const allocation *guarded = allocation_at(memory);
    check_guard(guarded, -KM_GUARD_BYTES);
    check_guard(guarded, (ptrdiff_t)guarded->bytes);
}

void km_gpu_free(void *memory) {
    if (!memory)
        return;
    km_gpu_check_guards(memory);
    KM_CUDA(cuMemFree_v2, (unsigned char *)memory - KM_GUARD_BYTES);
    *allocation_at(memory) = (allocation){0};
}

void km_gpu_wait(void) {
    KM_CUDA(cuCtxSynchronize, );
}

void km_gpu_fill(void *memory, int byte, size_t bytes) {
    km_gpu_wait();
    KM_CUDA(cuMemsetD8_v2, memory, byte, bytes);
    km_gpu_wait();
}

void km_gpu_upload(void *memory, const void *host, size_t bytes) {
    km_gpu_wait();
    KM_CUDA(cuMemcpyHtoD_v2, memory, host, bytes);
    km_gpu_wait();
}

void km_gpu_download(void *host, const void *memory, size_t bytes) {
    km_gpu_wait();
    KM_CUDA(cuMemcpyDtoH_v2, host, memory, bytes);
}

void *km_gpu_copy_of(const void *host, size_t bytes) {
    void *memory = km_gpu_alloc(bytes);
    km_gpu_upload(memory, host, bytes);
    return memory;
}

void *km_gpu_stream(void) {
    void *stream = NULL;
    KM_CUDA(cuStreamCreate, &stream, NON_BLOCKING);
    return stream;
}

void km_gpu_stream_after(void *stream, void *other) {
    void *event = NULL;
    KM_CUDA(cuEventCreate, &event, NO_TIMING);
    KM_CUDA(cuEventRecord, event, other);
    KM_CUDA(cuStreamWaitEvent, stream, event, 0);
    KM_CUDA(cuEventDestroy_v2, event);
}

void km_gpu_capture_begin(void *stream) {
    KM_CUDA(cuStreamBeginCapture_v2, stream, GLOBAL_MODE);
}

void *km_gpu_capture_end(void *stream) {
    void *graph = NULL, *executable = NULL;
    KM_CUDA(cuStreamEndCapture, stream, &graph);
    KM_CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0ULL);
    KM_CUDA(cuGraphDestroy, graph);
    return executable;
}

void km_gpu_graph_launch(void *graph, void *stream) {
    KM_CUDA(cuGraphLaunch, graph, stream);
}
