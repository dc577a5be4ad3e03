#include "backend/cuda_capacity.h"

#include "backend/cuda_api.h"
#include "base/util.h"

#include <dlfcn.h>
#include <stdatomic.h>

static struct {
    int (*largest_cluster)(int *blocks, void *function, const km_cu_launch *config);
    int (*context_id)(void *context, unsigned long long *id);
    /* Green contexts came with CUDA 12.4. These are NULL before it. */
    int (*stream_green)(void *stream, void **green);
    int (*green_as_context)(void **context, void *green);
    int (*context_resource)(void *context, km_cu_resource *resource, int type);
} cu;

/* A green context's capacity never changes, and its ID is never reused. Each slot is one atomic word, so that
 * a launch reads it without a lock: the ID plus one, then 16 bits of SMs and 8 of cluster size. */
static _Atomic uint64_t known[256];

void km_cuda_capacity_bind(void *library) {
    *(void **)&cu.largest_cluster = dlsym(library, "cuOccupancyMaxPotentialClusterSize");
    *(void **)&cu.context_id = dlsym(library, "cuCtxGetId");
    *(void **)&cu.stream_green = dlsym(library, "cuStreamGetGreenCtx");
    *(void **)&cu.green_as_context = dlsym(library, "cuCtxFromGreenCtx");
    *(void **)&cu.context_resource = dlsym(library, "cuCtxGetDevResource");
}

int km_cuda_largest_cluster(const km_function *function, void *stream) {
    const km_cu_launch config = {.grid = {16, 1, 1},
                                 .block = {32, 1, 1},
                                 .shared_bytes = (uint32_t)function->most_shared_bytes,
                                 .stream = stream};
    int blocks = 0;
    return cu.largest_cluster(&blocks, function->handle, &config) == 0 && blocks > 0 ? blocks : 1;
}

void *km_cuda_green_context(void *stream) {
    void *green = NULL, *context = NULL;
    if (cu.stream_green && cu.stream_green(stream, &green) == 0 && green)
        cu.green_as_context(&context, green);
    return context;
}

__attribute__((cold)) static km_capacity measure(const km_function *function, void *context, void *stream) {
    km_cu_resource resource = {0};
    const bool counted = cu.context_resource(context, &resource, KM_CU_RESOURCE_SM) == 0 && resource.sms > 0;
    return (km_capacity){counted ? (int)resource.sms : function->capacity.sms,
                         km_cuda_largest_cluster(function, stream)};
}

km_capacity km_cuda_capacity(const km_function *function, void *stream) {
    void *context = km_cuda_green_context(stream);
    unsigned long long id;
    if (!context || cu.context_id(context, &id) != 0)
        return function->capacity;
    _Atomic uint64_t *slot = &known[id % KM_COUNT(known)];
    const uint64_t word = atomic_load_explicit(slot, memory_order_relaxed);
    if (word >> 24 == id + 1)
        return (km_capacity){(uint16_t)(word >> 8), (uint8_t)word};
    const km_capacity found = measure(function, context, stream);
    atomic_store_explicit(
        slot, (uint64_t)(id + 1) << 24 | (uint64_t)found.sms << 8 | (uint64_t)found.largest_cluster,
        memory_order_relaxed);
    return found;
}
