/* Each vendor is two function tables, a compiler and a driver, over libraries opened at run time. */
#pragma once

#include "backend/arch.h"
#include "base/buffer.h"

#include <stdatomic.h>

enum { KM_MAX_OPTIONS = 12 };

/* A second, private instance of a compiler's library. */
typedef struct km_compiler_copy km_compiler_copy;

/* All that the compiler sees. jit/unit.h builds and frees it. */
typedef struct km_unit {
    const km_arch *arch;
    char *entry; /* the kernel function's name */
    km_buffer source;
    km_buffer constants;   /* a user's, as the members of a JSON object, for messages */
    kmint_header *headers; /* sorted by name */
    size_t header_count;
    bool built_in;                           /* its headers are kmint's embedded templates, and not copies */
    const char *options[KM_MAX_OPTIONS + 1]; /* those that affect the code, architecture aside; NULL ends */
    /* Optional. Once it is true, and stays so, the compile fails early if the compiler can be cancelled. */
    const atomic_bool *cancel;
    km_compiler_copy *compiler_copy; /* optional, if it is built in: the copy that compiles it */
} km_unit;

/* An installed compiler. */
typedef struct km_compiler_info {
    char build[96]; /* names the exact build, and is equal for every copy of it */
    char path[4096];
    int version; /* 1000 * major + 10 * minor */
} km_compiler_info;

typedef struct km_compiler {
    const char *name;
    const char *const *options; /* what every unit starts from; NULL ends */
    bool compiles_in_parallel;  /* false if it lets in only one thread at a time */
    /* Finds the library, once per process, without initialising the driver. */
    kmint_status (*open)(const km_compiler_info **info);
    /* Thread-safe. `log` gets the compiler's messages and its report of registers and spills. */
    kmint_status (*compile)(const km_unit *unit, km_buffer *code, km_buffer *log);
    /* Optional, for a library whose threads queue at a lock. Call it only after a compile has finished. NULL
     * if no copy can be loaded. Every thread that has opened or used a copy must end before it is closed. */
    km_compiler_copy *(*open_copy)(void);
    void (*close_copy)(km_compiler_copy *copy);
} km_compiler;

typedef struct km_device {
    const km_arch *arch;
    int sms;
    int driver_version; /* as km_compiler_info's */
    char name[128];
} km_device;

/* What a kernel is launched with, apart from its grid and arguments. */
typedef struct km_block {
    uint32_t threads[3];
    uint32_t shared_bytes;
    uint32_t cluster;      /* blocks per cluster, along x, or the grid's x if less; 0 or 1 for none */
    bool dependent_launch; /* the kernel waits for its predecessor by itself, and so may start early */
} km_block;

/* What a launch may use of its device. A stream of a green context has less than the whole card. */
typedef struct km_capacity {
    int sms;
    int largest_cluster; /* in blocks; 1 where there are no clusters */
} km_capacity;

/* A loaded kernel. Only its driver reads the fields. */
typedef struct km_function {
    void *module;
    void *handle;
    void *code;            /* a copy, where the driver goes on reading it */
    int most_shared_bytes; /* of dynamic shared memory */
    km_capacity capacity;  /* of the context that it was loaded in */
} km_function;

/* A view for TMA. Dimension 0 is contiguous; reads past the ends give zeros. */
typedef struct km_tensor_map {
    const void *base;
    uint32_t element_bytes;
    uint32_t rank;
    uint64_t sizes[4];
    uint64_t strides[3]; /* in bytes, of dimensions 1 and up */
    uint32_t box[4];
    uint32_t swizzle_bytes;   /* 0, 32, 64 or 128 */
    uint32_t promotion_bytes; /* how much L2 fetches on a miss: 128 or 256 */
} km_tensor_map;

enum { KM_TENSOR_MAP_BYTES = 128 };

typedef struct km_driver {
    const char *name;
    /* Opens the library and initialises it, once per process. */
    kmint_status (*open)(void);
    /* Identifies the thread's current device context by a number that is never reused. A thread that has none
     * is first given that of `stream`, or else the default one. A green context counts as its primary one. On
     * the launch path. */
    kmint_status (*current)(void *stream, uint64_t *context);
    /* The current context's device or, with no context current, the first one. */
    kmint_status (*describe)(km_device *device);
    /* Loads into the current context. The function may then use all of the device's shared memory and its
     * largest cluster. */
    kmint_status (*load)(const void *code, size_t size, const char *entry, km_function *function);
    /* Safe whichever context is current, and after the function's own is gone. */
    void (*unload)(km_function *function);
    /* Optional: as km_kernel_parameters. */
    int (*parameters)(const km_function *function, uint32_t *bytes, int most);
    /* Writes KM_TENSOR_MAP_BYTES to `encoded`, which is 64-byte aligned. NULL where there is no TMA. */
    kmint_status (*encode_tensor_map)(const km_tensor_map *map, void *encoded);
    /* Points an encoded map at another base. It takes a fraction of the time of encoding. */
    kmint_status (*move_tensor_map)(void *encoded, const void *base);
    /* What a launch of the function on `stream` can use. On the launch path. */
    km_capacity (*capacity)(const km_function *function, void *stream);
    kmint_status (*launch)(const km_function *function, const uint32_t grid[3], const km_block *block,
                           void **arguments, void *stream);
} km_driver;

extern const km_compiler km_nvrtc;
extern const km_compiler km_hiprtc;
extern const km_driver km_cuda;
extern const km_driver km_hip;

const km_compiler *km_compiler_for(km_vendor vendor);

/* The opened driver of this machine's GPUs. */
kmint_status km_driver_find(const km_driver **driver);

/* The NVIDIA driver's version, as km_compiler_info's, or 0 if there is none. It does not initialise it. */
int km_cuda_version(void);
