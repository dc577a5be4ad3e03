/* The driver table for AMD: HIP's module API, from ROCm 6.0 on. */
#include "backend/backend.h"
#include "backend/hip_api.h"
#include "backend/library.h"
#include "base/error.h"
#include "base/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static km_hip_api hip;

static const km_symbol symbols[] = {
    {"hipInit", &hip.init},
    {"hipRuntimeGetVersion", &hip.version},
    {"hipGetErrorName", &hip.error_name},
    {"hipGetDevice", &hip.device},
    {"hipGetDevicePropertiesR0600", &hip.properties},
    {"hipThreadExchangeStreamCaptureMode", &hip.exchange_capture_mode},
    {"hipModuleLoadData", &hip.module_load},
    {"hipModuleUnload", &hip.module_unload},
    {"hipModuleGetFunction", &hip.module_function},
    {"hipModuleLaunchKernel", &hip.launch},
};

static const km_library_search search = {
    .title = "AMD's HIP runtime",
    .names = (const char *const[]){"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so", NULL},
    .wheels = KM_ROCM_WHEELS,
    .folders = KM_ROCM_FOLDERS,
    .advice = "running kernels on an AMD GPU needs ROCm 6.0 or newer",
    .missing = KMINT_ERROR_NO_DEVICE,
};

static km_once opened = KM_ONCE;

static kmint_status check(int result, kmint_status status, const char *action) {
    return result == 0 ? KMINT_OK : km_fail(status, "HIP could not %s: %s", action, hip.error_name(result));
}

static kmint_status current(void *stream, uint64_t *context) {
    (void)stream;
    int device = 0;
    KM_TRY(check(hip.device(&device), KMINT_ERROR_NO_DEVICE, "find this thread's device"));
    /* HIP has one context per device, and every thread has a current device. */
    *context = (uint64_t)device + 1;
    return KMINT_OK;
}

static kmint_status start(void) {
    void *library;
    KM_TRY(km_library_open(&search, &library));
    KM_TRY(km_library_bind(&search, library, symbols, KM_COUNT(symbols)));
    return check(hip.init(0), KMINT_ERROR_NO_DEVICE, "start");
}

static kmint_status open_hip(void) {
    return km_once_run(&opened, start);
}

static kmint_status describe(km_device *device) {
    int ordinal = 0, version = 0;
    km_hip_properties properties;
    KM_TRY(check(hip.device(&ordinal), KMINT_ERROR_NO_DEVICE, "find this thread's device"));
    KM_TRY(check(hip.properties(&properties, ordinal), KMINT_ERROR_NO_DEVICE, "describe the GPU"));
    KM_TRY(check(hip.version(&version), KMINT_ERROR_NO_DEVICE, "report its version"));
    /* HIP counts 10^7 * major + 10^5 * minor + patch. */
    *device = (km_device){.sms = properties.compute_units,
                          .driver_version = version / 10000000 * 1000 + version / 100000 % 100 * 10};
    snprintf(device->name, sizeof device->name, "%.127s", properties.name);

    /* Drop features such as ":xnack-". Code that is compiled without them runs whether they are on or off. */
    properties.architecture[strcspn(properties.architecture, ":")] = '\0';
    if (km_arch_find(properties.architecture, &device->arch) != KMINT_OK)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s is %s, for which kmint has no kernels", device->name,
                       properties.architecture);
    return KMINT_OK;
}

static void unload(km_function *function) {
    if (function->module)
        hip.module_unload(function->module);
    free(function->code);
    *function = (km_function){0};
}

/* Loading allocates device memory, which a graph capture allows only in the relaxed mode. */
static kmint_status load_module(const char *entry, km_function *function) {
    int mode = KM_HIP_CAPTURE_RELAXED;
    KM_TRY(check(hip.exchange_capture_mode(&mode), KMINT_ERROR_DRIVER, "relax this thread's capture mode"));
    void *module;
    kmint_status status =
        check(hip.module_load(&module, function->code), KMINT_ERROR_DRIVER, "load a kernel");
    if (status == KMINT_OK) {
        function->module = module;
        status = check(hip.module_function(&function->handle, module, entry), KMINT_ERROR_DRIVER,
                       "find a kernel in its module");
    }
    hip.exchange_capture_mode(&mode);
    return status;
}

/* The runtime keeps pointers into the code object, so the function owns a copy until it is unloaded. */
static kmint_status load(const void *code, size_t size, const char *entry, km_function *function) {
    km_device device;
    KM_TRY(describe(&device));
    *function = (km_function){.code = malloc(size), .capacity = {device.sms, 1}};
    if (!function->code)
        return km_out_of_memory();
    memcpy(function->code, code, size);
    const kmint_status status = load_module(entry, function);
    if (status != KMINT_OK)
        unload(function);
    return status;
}

static km_capacity capacity(const km_function *function, void *stream) {
    (void)stream;
    return function->capacity;
}

static kmint_status launch(const km_function *function, const uint32_t grid[3], const km_block *block,
                           void **arguments, void *stream) {
    return check(hip.launch(function->handle, grid[0], grid[1], grid[2], block->threads[0], block->threads[1],
                            block->threads[2], block->shared_bytes, stream, arguments, NULL),
                 KMINT_ERROR_DRIVER, "launch a kernel");
}

const km_driver km_hip = {
    .name = "HIP",
    .open = open_hip,
    .current = current,
    .describe = describe,
    .load = load,
    .unload = unload,
    .capacity = capacity,
    .launch = launch,
};
