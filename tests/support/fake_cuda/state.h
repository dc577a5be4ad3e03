/* The settings and records of the fake NVIDIA driver, which checks and notes each request but runs nothing.
 *
 * A test's own process gets it from km_fake_cuda_install. Another program gets it, with the default settings,
 * from LD_LIBRARY_PATH=KM_FAKE_CUDA_DIR; KM_FAKE_CUDA_VERSION=12040 gives it another version. */
#pragma once

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { KM_FAKE_MOST_DEVICES = 4, KM_FAKE_MOST_GREEN = 2 };

/* What an encoded tensor map holds. */
typedef struct km_fake_tensor_map {
    const void *base;
    uint64_t sizes[5];
    uint64_t strides[10];
} km_fake_tensor_map;

typedef struct km_fake_launch {
    char entry[256];
    int device;
    uint32_t grid[3];
    uint32_t block[3];
    uint32_t shared_bytes;
    uint32_t cluster;
    bool dependent_launch;
    void *stream;
    unsigned char argument[1024]; /* the first argument's first `argument_bytes` */
} km_fake_launch;

typedef struct km_fake_cuda {
    /* Settings, which start as one H100 under CUDA 13.0. */
    int version;
    int device_count;
    int capability[KM_FAKE_MOST_DEVICES]; /* 90 for 9.0 */
    int sms, largest_cluster;
    int load_result; /* a CUresult with which loads fail */
    size_t argument_bytes;

    /* Records. */
    atomic_int inits, loads, unloads, launches, tensor_maps;
    atomic_int slow_queries;                  /* of occupancy and of a context's SMs */
    atomic_bool active[KM_FAKE_MOST_DEVICES]; /* the device's primary context has been retained */

    /* The calling thread's latest launch. */
    const km_fake_launch *(*last_launch)(void);
    /* Makes a device's primary context current on this thread; -1 leaves it with none. */
    void (*set_device)(int device);
    /* Replaces a device's primary context with a new one, as cudaDeviceReset does. */
    void (*reset_device)(int device);
    /* A stream of the device's primary context. */
    void *(*stream_of)(int device);
    /* A stream of a new green context on device 0. It replaces the one in `slot`, and has that one's handles.
     */
    void *(*green_stream)(int slot, int sms, int largest_cluster);
    /* Makes a stream's context current on this thread, and returns a stream of the one that was. */
    void *(*swap_context)(void *stream);
    /* Starts a capture of this thread's launches. Its nodes have the addresses of the last capture's. */
    void (*begin_capture)(void);
    /* Captures a kernel that kmint did not launch. */
    void (*capture_foreign)(bool dependent_launch);
} km_fake_cuda;

/* Call it before kmint first looks for a driver: kmint prefers a copy that is already loaded. */
static inline km_fake_cuda *km_fake_cuda_install(void) {
    return dlsym(dlopen(KM_FAKE_CUDA_DIR "/libcuda.so.1", RTLD_NOW), "km_fake_cuda_state");
}
