#include "backend/backend.h"

#include "base/error.h"
#include "base/util.h"

#include <stdio.h>

const km_compiler *km_compiler_for(km_vendor vendor) {
    static const km_compiler *const compilers[] = {[KM_NVIDIA] = &km_nvrtc, [KM_AMD] = &km_hiprtc};
    return compilers[vendor];
}

kmint_status km_driver_find(const km_driver **driver) {
    static const km_driver *const drivers[] = {&km_cuda, &km_hip};
    char reasons[2048] = "";
    for (size_t i = 0, used = 0; i < KM_COUNT(drivers); i++) {
        if (drivers[i]->open() == KMINT_OK) {
            *driver = drivers[i];
            return KMINT_OK;
        }
        used += (size_t)snprintf(reasons + used, sizeof reasons - used, "%s%.900s", i > 0 ? ". " : "",
                                 kmint_last_error());
    }
    return km_fail(KMINT_ERROR_NO_DEVICE, "no usable GPU: %s", reasons);
}
