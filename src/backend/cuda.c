/* The driver table for NVIDIA: the CUDA Driver API, from CUDA 12.0 on. */
#include "backend/backend.h"
#include "backend/cuda_api.h"
#include "backend/cuda_capacity.h"
#include "backend/cuda_overlap.h"
#include "backend/library.h"
#include "base/error.h"
#include "base/util.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <unistd.h>

static struct {
    int (*init)(unsigned flags);
    int (*version)(int *version);
    int (*error_name)(int result, const char **name);
    int (*error_text)(int result, const char **text);
    int (*device_count)(int *count);
    int (*device_name)(char *name, int size, int device);
    int (*device_attribute)(int *value, int attribute, int device);
    int (*primary_state)(int device, unsigned *flags, int *active);
    int (*primary_retain)(void **context, int device);
    int (*context_get)(void **context);
    int (*context_set)(void *context);
    int (*context_id)(void *context, unsigned long long *id);
    int (*context_device)(int *device);
    int (*stream_context)(void *stream, void **context);
    int (*library_load)(void **library, const void *code, void *jit_options, void *jit_values,
                        unsigned jit_count, void *options, void *values, unsigned count);
    int (*library_unload)(void *library);
    int (*library_module)(void **module, void *library);
    int (*module_function)(void **function, void *module, const char *name);
    int (*function_get)(int *value, int attribute, void *function);
    int (*function_set)(void *function, int attribute, int value);
    int (*encode_tiled)(void *map, int type, uint32_t rank, const void *base, const uint64_t *sizes,
                        const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                        int swizzle, int promotion, int fill);
    int (*move_tiled)(void *map, const void *base);
    int (*launch)(const km_cu_launch *config, void *function, void **arguments, void **extra);
    int (*parameter)(void *function, size_t index, size_t *offset, size_t *size); /* NULL before 12.4 */
} cu;

static const km_symbol symbols[] = {
    {"cuInit", &cu.init},
    {"cuDriverGetVersion", &cu.version},
    {"cuGetErrorName", &cu.error_name},
    {"cuGetErrorString", &cu.error_text},
    {"cuDeviceGetCount", &cu.device_count},
    {"cuDeviceGetName", &cu.device_name},
    {"cuDeviceGetAttribute", &cu.device_attribute},
    {"cuDevicePrimaryCtxGetState", &cu.primary_state},
    {"cuDevicePrimaryCtxRetain", &cu.primary_retain},
    {"cuCtxGetCurrent", &cu.context_get},
    {"cuCtxSetCurrent", &cu.context_set},
    {"cuCtxGetId", &cu.context_id},
    {"cuCtxGetDevice", &cu.context_device},
    {"cuStreamGetCtx", &cu.stream_context},
    {"cuLibraryLoadData", &cu.library_load},
    {"cuLibraryUnload", &cu.library_unload},
    {"cuLibraryGetModule", &cu.library_module},
    {"cuModuleGetFunction", &cu.module_function},
    {"cuFuncGetAttribute", &cu.function_get},
    {"cuFuncSetAttribute", &cu.function_set},
    {"cuTensorMapEncodeTiled", &cu.encode_tiled},
    {"cuTensorMapReplaceAddress", &cu.move_tiled},
    {"cuLaunchKernelEx", &cu.launch},
};

static const km_library_search search = {
    .title = "the NVIDIA driver",
    .names = (const char *const[]){"libcuda.so.1", NULL},
    .advice = "running kernels needs driver 525 or newer",
    .missing = KMINT_ERROR_NO_DEVICE,
};

static km_once opened = KM_ONCE;
static pid_t opened_by;
static int driver_version;

__attribute__((cold)) static void set_cuda_error(int result, const char *action) {
    const char *name = NULL, *text = NULL;
    cu.error_name(result, &name);
    cu.error_text(result, &text);
    const bool forked = result == KM_CU_NOT_INITIALIZED && getpid() != opened_by;
    km_set_error("CUDA could not %s: %s (%s)%s", action, text ? text : "unknown error",
                 name ? name : "no name",
                 forked ? "; a process forked after its parent used CUDA cannot use the GPU" : "");
}

static inline kmint_status check(int result, kmint_status status, const char *action) {
    if (result == 0)
        return KMINT_OK;
    set_cuda_error(result, action);
    return status;
}

static kmint_status find(void) {
    void *library;
    KM_TRY(km_library_open(&search, &library));
    KM_TRY(km_library_bind(&search, library, symbols, KM_COUNT(symbols)));
    *(void **)&cu.parameter = dlsym(library, "cuFuncGetParamInfo");
    km_cuda_capacity_bind(library);
    cu.version(&driver_version);
    km_cuda_overlap_bind(library, driver_version);
    opened_by = getpid();
    return check(cu.init(0), KMINT_ERROR_NO_DEVICE, "start");
}

static kmint_status open_cuda(void) {
    return km_once_run(&opened, find);
}

int km_cuda_version(void) {
    void *library;
    int (*read_version)(int *version), version = 0;
    const km_symbol symbol = {"cuDriverGetVersion", &read_version};
    if (km_library_open(&search, &library) == KMINT_OK &&
        km_library_bind(&search, library, &symbol, 1) == KMINT_OK)
        read_version(&version);
    return version;
}

/* The first device that the process already uses, so that a rank's helper thread leaves device 0 alone. */
static int default_device(void) {
    int count = 0;
    cu.device_count(&count);
    for (int device = 0; device < count; device++) {
        unsigned flags;
        int active = 0;
        if (cu.primary_state(device, &flags, &active) == 0 && active)
            return device;
    }
    return 0;
}

/* The primary context whose modules the current green context shares; NULL if the current one is not green.
 */
__attribute__((cold)) static void *primary_behind_green(void) {
    int device;
    void *primary = NULL;
    if (km_cuda_green_context(NULL) && cu.context_device(&device) == 0)
        cu.primary_retain(&primary, device);
    return primary;
}

/* Gives a context to a thread that has none, as the CUDA runtime does at a thread's first call. A green
 * context may be current to only one thread, so its stream gives the primary one. */
__attribute__((cold)) static int adopt_context(void *stream, void **context) {
    const bool is_default = (uintptr_t)stream <= KM_CU_LAST_DEFAULT_STREAM;
    void *green = is_default ? NULL : km_cuda_green_context(stream);
    int result;
    if (green) {
        result = cu.context_set(green);
        *context = primary_behind_green();
    } else {
        result =
            is_default ? cu.primary_retain(context, default_device()) : cu.stream_context(stream, context);
    }
    return result != 0 ? result : cu.context_set(*context);
}

/* The ID of a green context's primary context, or any other context's own ID. Kernels are looked up by it, so
 * those that were preloaded serve green contexts too. Answers are cached without a lock: a slot holds `own` +
 * 1 in its high half, and the answer in its low half. */
static uint64_t primary_context_id(uint64_t own) {
    static _Atomic uint64_t known[256];
    _Atomic uint64_t *slot = &known[own % KM_COUNT(known)];
    const uint64_t word = atomic_load_explicit(slot, memory_order_relaxed);
    if (word >> 32 == own + 1)
        return (uint32_t)word;
    unsigned long long id = own;
    void *primary = primary_behind_green();
    if (primary)
        cu.context_id(primary, &id);
    if (own < UINT32_MAX && id <= UINT32_MAX)
        atomic_store_explicit(slot, (own + 1) << 32 | (uint32_t)id, memory_order_relaxed);
    return id;
}

static kmint_status current(void *stream, uint64_t *context) {
    void *handle = NULL;
    unsigned long long id = 0;
    int result = cu.context_get(&handle);
    if (result == 0 && !handle)
        result = adopt_context(stream, &handle);
    if (result == 0)
        result = cu.context_id(handle, &id);
    *context = result == 0 ? primary_context_id(id) : 0;
    return check(result, KMINT_ERROR_NO_DEVICE, "use this thread's device context");
}

static kmint_status read_attribute(int device, int attribute, int *value) {
    return check(cu.device_attribute(value, attribute, device), KMINT_ERROR_NO_DEVICE, "describe the GPU");
}

static kmint_status describe(km_device *device) {
    int ordinal, major, minor;
    void *context = NULL;
    if (cu.context_get(&context) != 0 || !context || cu.context_device(&ordinal) != 0)
        ordinal = default_device();
    *device = (km_device){0};
    KM_TRY(read_attribute(ordinal, KM_CU_CAPABILITY_MAJOR, &major));
    KM_TRY(read_attribute(ordinal, KM_CU_CAPABILITY_MINOR, &minor));
    KM_TRY(read_attribute(ordinal, KM_CU_SM_COUNT, &device->sms));
    cu.device_name(device->name, sizeof device->name, ordinal);
    device->driver_version = driver_version;
    return km_arch_of_capability(major, minor, &device->arch);
}

static kmint_status raise_limits(km_function *function) {
    int device, most_shared, static_shared = 0, has_clusters;
    KM_TRY(check(cu.context_device(&device), KMINT_ERROR_NO_DEVICE, "use this thread's context"));
    KM_TRY(read_attribute(device, KM_CU_SM_COUNT, &function->capacity.sms));
    KM_TRY(read_attribute(device, KM_CU_SHARED_BYTES_OPT_IN, &most_shared));
    KM_TRY(read_attribute(device, KM_CU_HAS_CLUSTERS, &has_clusters));
    int result = cu.function_get(&static_shared, KM_CU_STATIC_SHARED_BYTES, function->handle);
    function->most_shared_bytes = most_shared - static_shared;
    if (result == 0)
        result =
            cu.function_set(function->handle, KM_CU_MAX_DYNAMIC_SHARED_BYTES, function->most_shared_bytes);
    if (result == 0 && has_clusters)
        result = cu.function_set(function->handle, KM_CU_ALLOW_LARGE_CLUSTERS, 1);
    KM_TRY(check(result, KMINT_ERROR_DRIVER, "raise a kernel's limits"));
    function->capacity.largest_cluster = has_clusters ? km_cuda_largest_cluster(function, NULL) : 1;
    return KMINT_OK;
}

static void unload(km_function *function) {
    cu.library_unload(function->module);
    *function = (km_function){0};
}

/* A library, unlike a bare module, can still be unloaded after its context has been destroyed or reset. */
static kmint_status load_in_current_context(const void *code, const char *entry, km_function *function) {
    KM_TRY(check(cu.library_load(&function->module, code, NULL, NULL, 0, NULL, NULL, 0), KMINT_ERROR_DRIVER,
                 "load a kernel"));
    void *module;
    int result = cu.library_module(&module, function->module);
    if (result == 0)
        result = cu.module_function(&function->handle, module, entry);
    kmint_status status = check(result, KMINT_ERROR_DRIVER, "load a kernel");
    if (status == KMINT_OK)
        status = raise_limits(function);
    if (status != KMINT_OK)
        unload(function);
    return status;
}

/* A kernel must outlive a green context that happens to be current, so it is loaded in the primary one. */
static kmint_status load(const void *code, size_t size, const char *entry, km_function *function) {
    (void)size;
    void *callers = NULL, *primary = primary_behind_green();
    if (primary && cu.context_get(&callers) == 0)
        cu.context_set(primary);
    const kmint_status status = load_in_current_context(code, entry, function);
    if (callers)
        cu.context_set(callers);
    return status;
}

static int parameters(const km_function *function, uint32_t *bytes, int most) {
    if (!cu.parameter)
        return -1;
    int count = 0;
    for (size_t offset, size; cu.parameter(function->handle, (size_t)count, &offset, &size) == 0; count++)
        if (count < most)
            bytes[count] = (uint32_t)size;
    return count;
}

static kmint_status encode_tensor_map(const km_tensor_map *map, void *encoded) {
    enum { NO_INTERLEAVE = 0, FILL_WITH_ZEROS = 0 };
    static const uint32_t steps[] = {1, 1, 1, 1};
    /* Types 0 to 2 are the unsigned integers of 1, 2 and 4 bytes; swizzles 1 to 3 are 32, 64 and 128 bytes;
     * and promotions 1 to 3 are twice those.
     */
    const int type = __builtin_ctz(map->element_bytes);
    const int swizzle = map->swizzle_bytes ? __builtin_ctz(map->swizzle_bytes) - 4 : 0;
    const int promotion = __builtin_ctz(map->promotion_bytes) - 5;
    return check(cu.encode_tiled(encoded, type, map->rank, map->base, map->sizes, map->strides, map->box,
                                 steps, NO_INTERLEAVE, swizzle, promotion, FILL_WITH_ZEROS),
                 KMINT_ERROR_DRIVER, "encode a tensor map");
}

static kmint_status move_tensor_map(void *encoded, const void *base) {
    return check(cu.move_tiled(encoded, base), KMINT_ERROR_DRIVER, "move a tensor map");
}

static kmint_status launch(const km_function *function, const uint32_t grid[3], const km_block *block,
                           void **arguments, void *stream) {
    km_cu_attribute attributes[2];
    km_cu_launch config = {
        .grid = {grid[0], grid[1], grid[2]},
        .block = {block->threads[0], block->threads[1], block->threads[2]},
        .shared_bytes = block->shared_bytes,
        .stream = stream,
        .attributes = attributes,
    };
    const uint32_t cluster = block->cluster < grid[0] ? block->cluster : grid[0];
    if (cluster > 1)
        attributes[config.attribute_count++] = (km_cu_attribute){KM_CU_CLUSTER_SHAPE, {cluster, 1, 1}};
    const km_overlap overlap = km_cuda_overlap(stream);
    if (block->dependent_launch && overlap.dependent)
        attributes[config.attribute_count++] = (km_cu_attribute){KM_CU_DEPENDENT_LAUNCH, {1}};
    KM_TRY(
        check(cu.launch(&config, function->handle, arguments, NULL), KMINT_ERROR_DRIVER, "launch a kernel"));
    if (overlap.capturing)
        km_cuda_note_own_node(stream);
    return KMINT_OK;
}

const km_driver km_cuda = {
    .name = "CUDA",
    .open = open_cuda,
    .current = current,
    .describe = describe,
    .load = load,
    .unload = unload,
    .parameters = parameters,
    .encode_tensor_map = encode_tensor_map,
    .move_tensor_map = move_tensor_map,
    .capacity = km_cuda_capacity,
    .launch = launch,
};
