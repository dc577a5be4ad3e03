/* The driver, and the device that the calling thread uses. */
#include "runtime/context.h"

kmint_status km_context_enter(kmint_context *context, void *stream, uint64_t *device_context) {
    const km_driver *driver = context->driver;
    if (!driver) {
        KM_TRY(km_driver_find(&driver));
        context->driver = driver;
    }
    return driver->current(stream, device_context);
}

kmint_status km_context_device(kmint_context *context, km_device *device) {
    uint64_t device_context;
    KM_TRY(km_context_enter(context, NULL, &device_context));
    return context->driver->describe(device);
}
