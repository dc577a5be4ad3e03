#include "state.h"

#include "backend/hip_api.h"

#include <elf.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_IMAGE = 200, NOT_FOUND = 500, NOT_IN_CAPTURE = 900 };

/* The newest that ROCm 6.0 loads, as the ELF header numbers it. */
enum { CODE_OBJECT_V5 = 3 };

km_fake_hip km_fake_hip_state = {.architecture = "gfx942:sramecc+:xnack-"};
static km_fake_hip *const state = &km_fake_hip_state;

typedef struct loaded_module {
    int device;
    size_t size;
    const char *code; /* the caller's, as in the real runtime */
    char copy[];
} loaded_module;

int hipInit(unsigned flags) {
    return flags == 0 ? 0 : INVALID_VALUE;
}

int hipRuntimeGetVersion(int *version) {
    *version = 70253211;
    return 0;
}

const char *hipGetErrorName(int result) {
    return result == INVALID_VALUE ? "hipErrorInvalidValue" : "hipErrorUnknown";
}

int hipGetDevice(int *device) {
    *device = state->device;
    return 0;
}

int hipGetDevicePropertiesR0600(km_hip_properties *properties, int device) {
    *properties = (km_hip_properties){.name = "Fake Instinct", .compute_units = 304};
    snprintf(properties->architecture, sizeof properties->architecture, "%s", state->architecture);
    return device == 0 || device == 1 ? 0 : INVALID_DEVICE;
}

int hipThreadExchangeStreamCaptureMode(int *mode) {
    const int before = state->capture_mode;
    state->capture_mode = *mode;
    *mode = before;
    return 0;
}

/* It behaves as though a capture were always under way. */
int hipModuleLoadData(void **module, const void *code) {
    Elf64_Ehdr header;
    memcpy(&header, code, sizeof header);
    if (state->capture_mode != KM_HIP_CAPTURE_RELAXED)
        return NOT_IN_CAPTURE;
    if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_AMDGPU ||
        header.e_type != ET_DYN || header.e_ident[EI_ABIVERSION] != CODE_OBJECT_V5)
        return INVALID_IMAGE;
    loaded_module *made = malloc(sizeof *made + header.e_shoff);
    if (!made)
        abort();
    *made = (loaded_module){state->device, header.e_shoff, code};
    memcpy(made->copy, code, made->size);
    *module = made;
    state->loaded++;
    return 0;
}

static bool is_intact(const loaded_module *module) {
    return memcmp(module->code, module->copy, module->size) == 0;
}

int hipModuleUnload(void *module) {
    if (!is_intact(module))
        return INVALID_IMAGE;
    free(module);
    state->loaded--;
    return 0;
}

/* A kernel's descriptor is the symbol NAME.kd. */
int hipModuleGetFunction(void **function, void *module, const char *name) {
    const loaded_module *loaded = module;
    char symbol[300];
    const int length = snprintf(symbol, sizeof symbol, "%s.kd", name);
    *function = module;
    return memmem(loaded->code, loaded->size, symbol, (size_t)length) ? 0 : NOT_FOUND;
}

int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream,
                          void **arguments, void **extra) {
    const unsigned grid[] = {grid_x, grid_y, grid_z}, block[] = {block_x, block_y, block_z};
    bool valid = arguments && !extra && block_x * block_y * block_z <= 1024 && shared_bytes <= 64 << 10;
    for (int i = 0; i < 3; i++)
        valid &= grid[i] && block[i] && (uint64_t)grid[i] * block[i] <= UINT32_MAX;
    if (!valid)
        return INVALID_VALUE;
    if (!is_intact(function))
        return INVALID_IMAGE;
    if (((const loaded_module *)function)->device != state->device)
        return INVALID_DEVICE;
    memcpy(state->grid, grid, sizeof grid);
    memcpy(state->block, block, sizeof block);
    state->shared_bytes = shared_bytes;
    state->stream = stream;
    state->launches++;
    return 0;
}
