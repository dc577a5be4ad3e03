/* A libcuda.so.1 for machines without a GPU. It refuses what the real driver documents as invalid. */
#include "backend/cuda_api.h"
#include "support/fake_cuda/state.h"

#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    INVALID_VALUE = 1,
    NO_DEVICE = 100,
    INVALID_IMAGE = 200,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_SUPPORTED = 801
};

typedef struct context {
    int device;
    unsigned long long resets;
    int green_sms, green_cluster; /* zero in a primary context */
} context;

/* A library, its module and its one function. */
typedef struct kernel {
    char entry[256];
    unsigned long long context_id;
    int most_shared_bytes;
    bool large_clusters;
    size_t names_size;
    char names[];
} kernel;

static context contexts[KM_FAKE_MOST_DEVICES] = {{.device = 0}, {.device = 1}, {.device = 2}, {.device = 3}};
static context green_contexts[KM_FAKE_MOST_GREEN];
static _Thread_local context *current;
static _Thread_local km_fake_launch latest;
static _Atomic pid_t initialised_by;

static const km_fake_launch *last_launch(void);
static void set_device(int device);
static void reset_device(int device);
static void *stream_of(int device);
static void *green_stream(int slot, int sms, int largest_cluster);
static void *swap_context(void *stream);
static void begin_capture(void);
static void capture_node(bool dependent_launch);

km_fake_cuda km_fake_cuda_state = {
    .version = 13000,
    .device_count = 1,
    .capability = {90, 90, 90, 90},
    .sms = 132,
    .largest_cluster = 16,
    .last_launch = last_launch,
    .set_device = set_device,
    .reset_device = reset_device,
    .stream_of = stream_of,
    .green_stream = green_stream,
    .swap_context = swap_context,
    .begin_capture = begin_capture,
    .capture_foreign = capture_node,
};
static km_fake_cuda *const state = &km_fake_cuda_state;

static const km_fake_launch *last_launch(void) {
    return &latest;
}

static void set_device(int device) {
    current = device < 0 ? NULL : stream_of(device);
}

static void reset_device(int device) {
    contexts[device].resets++;
}

static void *stream_of(int device) {
    state->active[device] = true;
    return &contexts[device];
}

static void *green_stream(int slot, int sms, int largest_cluster) {
    static unsigned long long made = 1000;
    green_contexts[slot] = (context){.resets = made++, .green_sms = sms, .green_cluster = largest_cluster};
    return &green_contexts[slot];
}

static void *swap_context(void *stream) {
    context *before = current;
    current = stream;
    return before;
}

/* A chain of nodes. Each is the edge that leads to it. */
static _Thread_local struct {
    uint64_t id; /* 0 until a capture begins */
    km_cu_edge nodes[16];
    size_t count;
    void *last;
} capture;

static void begin_capture(void) {
    capture.id++;
    capture.count = 0;
}

static void capture_node(bool dependent_launch) {
    capture.nodes[capture.count].type = dependent_launch ? KM_CU_PROGRAMMATIC_EDGE : 0;
    capture.last = &capture.nodes[capture.count++];
}

int cuStreamGetCaptureInfo_v3(void *stream, int *status, uint64_t *id, void **graph, void *const **nodes,
                              const km_cu_edge **edges, size_t *count) {
    (void)stream, (void)graph, (void)edges;
    *status = capture.id ? KM_CU_CAPTURING : 0;
    *id = capture.id;
    *nodes = &capture.last;
    *count = capture.count > 0;
    return 0;
}

int cuGraphNodeGetDependencies_v2(km_cu_edge *node, void **nodes, km_cu_edge *edges, size_t *count) {
    *count = node != capture.nodes;
    if (*count) {
        nodes[0] = node - 1;
        edges[0] = *node;
    }
    return 0;
}

static int largest_cluster_of(const context *stream) {
    stream = stream ? stream : current;
    return stream->green_sms ? stream->green_cluster : state->largest_cluster;
}

static unsigned long long id_of(const context *of) {
    return of->resets * KM_FAKE_MOST_DEVICES + (unsigned)of->device + 1;
}

static int need_context(void) {
    if (initialised_by != getpid())
        return KM_CU_NOT_INITIALIZED;
    return current ? 0 : KM_CU_INVALID_CONTEXT;
}

int cuInit(unsigned flags) {
    (void)flags;
    state->inits++;
    initialised_by = getpid();
    return state->device_count > 0 ? 0 : NO_DEVICE;
}

int cuDriverGetVersion(int *version) {
    const char *chosen = getenv("KM_FAKE_CUDA_VERSION");
    *version = chosen ? (int)strtol(chosen, NULL, 10) : state->version;
    return 0;
}

int cuGetErrorName(int result, const char **name) {
    static _Thread_local char text[32];
    snprintf(text, sizeof text, "FAKE_ERROR_%d", result);
    *name = text;
    return 0;
}

int cuGetErrorString(int result, const char **text) {
    *text = result == NO_DEVICE ? "no device" : "refused";
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = state->device_count;
    return 0;
}

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, (size_t)size, "Fake GPU %d", device);
    return 0;
}

static int shared_bytes_of(int device) {
    const int capability = state->capability[device];
    return (capability == 90 || capability == 100 ? 227 : capability == 80 ? 163 : 99) * 1024;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case KM_CU_SM_COUNT: *value = state->sms; return 0;
    case KM_CU_CAPABILITY_MAJOR: *value = state->capability[device] / 10; return 0;
    case KM_CU_CAPABILITY_MINOR: *value = state->capability[device] % 10; return 0;
    case KM_CU_SHARED_BYTES_OPT_IN: *value = shared_bytes_of(device); return 0;
    case KM_CU_HAS_CLUSTERS: *value = state->capability[device] >= 90; return 0;
    default: return INVALID_VALUE;
    }
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = state->active[device];
    return 0;
}

int cuDevicePrimaryCtxRetain(void **primary, int device) {
    *primary = stream_of(device);
    return 0;
}

int cuCtxGetCurrent(void **found) {
    *found = current;
    return initialised_by == getpid() ? 0 : KM_CU_NOT_INITIALIZED;
}

int cuCtxSetCurrent(void *wanted) {
    current = wanted;
    return 0;
}

int cuCtxGetId(const context *of, unsigned long long *id) {
    *id = id_of(of);
    return 0;
}

int cuCtxGetDevice(int *device) {
    *device = current ? current->device : -1;
    return need_context();
}

int cuStreamGetCtx(context *stream, void **owner) {
    *owner = stream;
    return stream->green_sms ? NOT_SUPPORTED : 0;
}

int cuStreamGetGreenCtx(context *stream, void **green) {
    stream = stream ? stream : current;
    const bool is_ours = (uintptr_t)stream - (uintptr_t)green_contexts < sizeof green_contexts;
    *green = is_ours ? stream : NULL;
    return 0;
}

int cuCtxFromGreenCtx(void **converted, void *green) {
    *converted = green;
    return 0;
}

int cuCtxGetDevResource(const context *of, km_cu_resource *resource, int type) {
    *resource = (km_cu_resource){.type = type, .sms = (unsigned)(of->green_sms ? of->green_sms : state->sms)};
    state->slow_queries++;
    return type == KM_CU_RESOURCE_SM ? 0 : INVALID_VALUE;
}

int cuOccupancyMaxPotentialClusterSize(int *blocks, const kernel *function, const km_cu_launch *config) {
    const int largest = largest_cluster_of(config->stream);
    *blocks = function->large_clusters || largest < 8 ? largest : 8;
    state->slow_queries++;
    return config->shared_bytes <= (uint32_t)function->most_shared_bytes ? 0 : INVALID_VALUE;
}

int cuLibraryLoadData(kernel **library, const char *code) {
    if (state->load_result != 0)
        return state->load_result;
    if (strncmp(code, ELFMAG, SELFMAG) != 0)
        return INVALID_IMAGE;
    /* Each kernel has a section, .text.NAME. */
    Elf64_Ehdr file;
    Elf64_Shdr names;
    memcpy(&file, code, sizeof file);
    memcpy(&names, code + file.e_shoff + file.e_shstrndx * sizeof names, sizeof names);
    kernel *made = malloc(sizeof *made + names.sh_size);
    *made = (kernel){.most_shared_bytes = 48 * 1024, .names_size = names.sh_size};
    memcpy(made->names, code + names.sh_offset, names.sh_size);
    *library = made;
    state->loads++;
    return 0;
}

int cuLibraryUnload(kernel *library) {
    free(library);
    state->unloads++;
    return 0;
}

int cuLibraryGetModule(kernel **module, kernel *library) {
    *module = library;
    return current ? cuCtxGetId(current, &library->context_id) : KM_CU_INVALID_CONTEXT;
}

int cuModuleGetFunction(kernel **function, kernel *module, const char *name) {
    char section[300];
    const int length = snprintf(section, sizeof section, ".text.%s", name);
    snprintf(module->entry, sizeof module->entry, "%s", name);
    *function = module;
    return memmem(module->names, module->names_size, section, (size_t)length + 1) ? 0 : NOT_FOUND;
}

int cuFuncGetAttribute(int *value, int attribute) {
    *value = 0;
    return attribute == KM_CU_STATIC_SHARED_BYTES ? 0 : INVALID_VALUE;
}

int cuFuncSetAttribute(kernel *function, int attribute, int value) {
    if (attribute == KM_CU_MAX_DYNAMIC_SHARED_BYTES && value <= shared_bytes_of(current->device))
        function->most_shared_bytes = value;
    else if (attribute == KM_CU_ALLOW_LARGE_CLUSTERS && state->capability[current->device] >= 90)
        function->large_clusters = value;
    else
        return INVALID_VALUE;
    return 0;
}

int cuTensorMapEncodeTiled(void *map, int type, uint32_t rank, const void *base, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps,
                           int interleave, int swizzle) {
    const uint32_t inner_bytes = box[0] << type;
    bool valid = (uintptr_t)map % 64 == 0 && (uintptr_t)base % 16 == 0 && rank >= 1 && rank <= 5 &&
                 interleave == 0 && inner_bytes % 16 == 0 && (swizzle == 0 || inner_bytes <= 16u << swizzle);
    for (uint32_t i = 0; valid && i < rank; i++)
        valid = sizes[i] >= 1 && sizes[i] <= 1ULL << 32 && box[i] >= 1 && box[i] <= 256 && steps[i] == 1 &&
                (i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ULL << 40));
    km_fake_tensor_map encoded = {.base = base};
    memcpy(encoded.sizes, sizes, valid ? rank * sizeof *sizes : 0);
    memcpy(encoded.strides, strides, valid ? (rank - 1) * sizeof *strides : 0);
    memcpy(map, &encoded, sizeof encoded);
    state->tensor_maps++;
    return valid ? 0 : INVALID_VALUE;
}

int cuTensorMapReplaceAddress(void *map, const void *base) {
    memcpy(map, &base, sizeof base);
    return (uintptr_t)map % 64 == 0 && (uintptr_t)base % 16 == 0 ? 0 : INVALID_VALUE;
}

static bool is_valid(const km_fake_launch *launch, const kernel *function) {
    const uint32_t *grid = launch->grid;
    const uint64_t threads = (uint64_t)launch->block[0] * launch->block[1] * launch->block[2];
    const bool hopper_features = launch->cluster > 1 || launch->dependent_launch;
    return grid[0] >= 1 && grid[0] <= INT32_MAX && grid[1] >= 1 && grid[1] <= 65535 && grid[2] >= 1 &&
           grid[2] <= 65535 && threads >= 1 && threads <= 1024 &&
           launch->shared_bytes <= (uint32_t)function->most_shared_bytes && grid[0] % launch->cluster == 0 &&
           (int)launch->cluster <= largest_cluster_of(launch->stream) &&
           launch->cluster <= (function->large_clusters ? 16 : 8) &&
           (!hopper_features || state->capability[launch->device] >= 90);
}

int cuLaunchKernelEx(const km_cu_launch *config, const kernel *function, void **arguments) {
    const int result = need_context();
    if (result != 0)
        return result;
    const context *stream = config->stream;
    if (function->context_id != id_of(&contexts[current->device]) ||
        (stream && stream->device != current->device))
        return INVALID_HANDLE;

    km_fake_launch launch = {.device = current->device,
                             .shared_bytes = config->shared_bytes,
                             .cluster = 1,
                             .stream = config->stream};
    memcpy(launch.entry, function->entry, sizeof launch.entry);
    memcpy(launch.grid, config->grid, sizeof launch.grid);
    memcpy(launch.block, config->block, sizeof launch.block);
    for (uint32_t i = 0; i < config->attribute_count; i++) {
        if (config->attributes[i].id == KM_CU_CLUSTER_SHAPE)
            launch.cluster = config->attributes[i].value[0];
        if (config->attributes[i].id == KM_CU_DEPENDENT_LAUNCH)
            launch.dependent_launch = config->attributes[i].value[0];
    }
    if (!is_valid(&launch, function))
        return INVALID_VALUE;
    if (state->argument_bytes > 0)
        memcpy(launch.argument, arguments[0], state->argument_bytes);
    if (capture.id)
        capture_node(launch.dependent_launch);
    latest = launch;
    state->launches++;
    return 0;
}
