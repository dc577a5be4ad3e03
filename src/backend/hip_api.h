/* The part of HIP's interface that kmint uses, so that it builds without ROCm. It holds for ROCm 6 and 7. */
#pragma once

#include <stddef.h>

#define KM_ROCM_FOLDERS                                                                                      \
    ((const char *const[]){"$LD_LIBRARY_PATH", "$ROCM_PATH/lib", "$ROCM_HOME/lib", "/opt/rocm/lib", NULL})

/* ROCm's builds of PyTorch bring their own copies of its libraries. */
#define KM_ROCM_WHEELS ((const char *const[]){"torch/lib", "_rocm_sdk_core/lib", NULL})

enum { KM_HIP_CAPTURE_RELAXED = 2 };

/* hipDeviceProp_tR0600 */
typedef struct km_hip_properties {
    _Alignas(8) char name[256];
    char after_name[132];
    int compute_units;
    char after_compute_units[768];
    char architecture[256]; /* with its features: "gfx942:sramecc+:xnack-" */
    char after_architecture[56];
} km_hip_properties;

typedef struct km_hip_api {
    int (*init)(unsigned flags);
    int (*version)(int *version);
    const char *(*error_name)(int result);
    int (*device)(int *device);
    int (*properties)(km_hip_properties *properties, int device);
    int (*exchange_capture_mode)(int *mode);
    int (*module_load)(void **module, const void *code);
    int (*module_unload)(void *module);
    int (*module_function)(void **function, void *module, const char *name);
    int (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                  unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,
                  void **extra);
} km_hip_api;

/* The code object manager, which holds hipRTC's compiler. */
typedef struct km_comgr_api {
    int (*isa_count)(size_t *count);
    int (*isa_name)(size_t index, const char **name);
} km_comgr_api;
