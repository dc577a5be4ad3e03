/* The few types and numbers of the CUDA Driver API that kmint uses, so that it builds without a toolkit. */
#pragma once

#include <stdint.h>

enum {
    KM_CU_NOT_INITIALIZED = 3,
    KM_CU_INVALID_CONTEXT = 201,
};

/* Stream handles up to this one name a default stream, which belongs to no particular context. */
enum { KM_CU_LAST_DEFAULT_STREAM = 2 };

/* Device attributes. */
enum {
    KM_CU_SM_COUNT = 16,
    KM_CU_CAPABILITY_MAJOR = 75,
    KM_CU_CAPABILITY_MINOR = 76,
    KM_CU_SHARED_BYTES_OPT_IN = 97,
    KM_CU_HAS_CLUSTERS = 120,
};

/* Function attributes. */
enum {
    KM_CU_STATIC_SHARED_BYTES = 1,
    KM_CU_MAX_DYNAMIC_SHARED_BYTES = 8,
    KM_CU_ALLOW_LARGE_CLUSTERS = 14,
};

/* Launch attributes. */
enum {
    KM_CU_CLUSTER_SHAPE = 4,
    KM_CU_DEPENDENT_LAUNCH = 6,
};

/* CUlaunchAttribute */
typedef struct km_cu_attribute {
    int id;
    _Alignas(8) uint32_t value[16];
} km_cu_attribute;

/* CUlaunchConfig */
typedef struct km_cu_launch {
    uint32_t grid[3];
    uint32_t block[3];
    uint32_t shared_bytes;
    void *stream;
    km_cu_attribute *attributes;
    uint32_t attribute_count;
} km_cu_launch;

/* A CUstreamCaptureStatus, and a CUgraphDependencyType. */
enum { KM_CU_CAPTURING = 1, KM_CU_PROGRAMMATIC_EDGE = 1 };

/* CUgraphEdgeData */
typedef struct km_cu_edge {
    unsigned char from_port, to_port, type, reserved[5];
} km_cu_edge;

enum { KM_CU_RESOURCE_SM = 1 };

/* CUdevResource */
typedef struct km_cu_resource {
    _Alignas(8) int type;
    unsigned char internal[92];
    unsigned sms;
    unsigned char rest[44];
} km_cu_resource;
