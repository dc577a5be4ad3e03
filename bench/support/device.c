#include "device.h"

#include "base/dtype.h"
#include "base/util.h"

#include <stdio.h>
#include <stdlib.h>

enum { THREADS = 512, BLOCKS_PER_SM = 4, MOST_COPIES = 256 };

/* Every kernel takes the same arguments and strides over `count` items. */
static const char kernel_text[] =
    "typedef unsigned long long u64;\n"
    "#define KERNEL(name, type) extern \"C\" __global__ void name(type *data, u64 count, u64 seed, u64 "
    "*sum)\n"
    "#define EACH(i) \\\n"
    "    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)\n"
    "__device__ u64 mix(u64 x) {\n"
    "    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;\n"
    "    x = (x ^ x >> 27) * 0x94d049bb133111ebull;\n"
    "    return x ^ x >> 31;\n"
    "}\n"
    "__device__ float normal(u64 seed, u64 i) {\n"
    "    const u64 bits = mix(mix(seed) + i * 0x9e3779b97f4a7c15ull);\n"
    "    return sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f)) * cospif((bits & 0xffffff) * 0x1p-23f);\n"
    "}\n"
    "#define FILL(name, type, convert) KERNEL(name, type) { EACH(i) { \\\n"
    "    unsigned short code; asm(convert : \"=h\"(code) : \"f\"(normal(seed, i))); data[i] = code; } }\n"
    "KERNEL(fill_f32, float) { EACH(i) data[i] = normal(seed, i); }\n"
    "FILL(fill_f16, unsigned short, \"cvt.rn.f16.f32 %0, %1;\")\n"
    "FILL(fill_bf16, unsigned short, \"cvt.rn.bf16.f32 %0, %1;\")\n"
    "#if __CUDA_ARCH__ >= 890\n"
    "FILL(fill_e4m3, unsigned char, \"cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;\")\n"
    "FILL(fill_e5m2, unsigned char, \"cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;\")\n"
    "#endif\n"
    "KERNEL(digest, const unsigned short) {\n"
    "    u64 own = 0;\n"
    "    EACH(i) own += mix(i << 16 | data[i]);\n"
    "    for (int lanes = 16; lanes; lanes /= 2) own += __shfl_xor_sync(~0u, own, lanes);\n"
    "    if (threadIdx.x % 32 == 0) atomicAdd(sum, own);\n"
    "}\n"
    "KERNEL(read_only, const uint4) {\n"
    "    unsigned seen = 0;\n"
    "#pragma unroll 4\n"
    "    EACH(i) { const uint4 v = data[i]; seen ^= v.x ^ v.y ^ v.z ^ v.w; }\n"
    "    if (seen == 0x9e3779b9) *sum = seen;\n" /* keeps the loads */
    "}\n"
    "KERNEL(plain, void) { if (threadIdx.x == 0) ++*sum; }\n";

static struct {
    kmint_context *context;
    CUstream stream;
    int sms;
    int l2_bytes;
    void *sum;
    const kmint_kernel *digest, *read_only, *plain;
} gpu;

static _Noreturn void fail(const char *call, const char *reason) {
    (void)fprintf(stderr, "%s: %s\n", call, reason);
    exit(1);
}

void bench_check_cuda(CUresult result, const char *call) {
    if (result == CUDA_SUCCESS)
        return;
    const char *reason = NULL;
    fail(call, cuGetErrorString(result, &reason) == CUDA_SUCCESS ? reason : "unknown error");
}

void bench_check_kmint(kmint_status status, const char *call) {
    if (status != KMINT_OK)
        fail(call, kmint_last_error());
}

static const kmint_kernel *load(const char *name) {
    const kmint_kernel_source source = {.size = sizeof source, .name = name, .text = kernel_text};
    const kmint_kernel *kernel = NULL;
    BENCH_KMINT(kmint_kernel_load(gpu.context, &source, &kernel));
    return kernel;
}

static void launch(const kmint_kernel *kernel, const void *data, uint64_t count, uint64_t seed) {
    const int64_t blocks = km_min(km_ceil_div((int64_t)count, THREADS), (int64_t)BLOCKS_PER_SM * gpu.sms);
    void *arguments[] = {&data, &count, &seed, &gpu.sum};
    const kmint_launch_args args = {
        .size = sizeof args, .grid = {(uint32_t)blocks}, .block = {THREADS}, .arguments = arguments};
    BENCH_KMINT(kmint_kernel_launch(kernel, &args, gpu.stream));
}

kmint_context *bench_start(void) {
    CUdevice device = 0;
    CUcontext context = NULL;
    BENCH_CUDA(cuInit(0));
    BENCH_CUDA(cuDeviceGet(&device, 0));
    BENCH_CUDA(cuDevicePrimaryCtxRetain(&context, device));
    BENCH_CUDA(cuCtxSetCurrent(context));
    BENCH_CUDA(cuStreamCreate(&gpu.stream, CU_STREAM_DEFAULT));
    BENCH_CUDA(cuDeviceGetAttribute(&gpu.sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    BENCH_CUDA(cuDeviceGetAttribute(&gpu.l2_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, device));
    BENCH_KMINT(kmint_create(NULL, &gpu.context));
    gpu.sum = bench_alloc(sizeof(uint64_t));
    gpu.digest = load("digest");
    gpu.read_only = load("read_only");
    gpu.plain = load("plain");
    return gpu.context;
}

void *bench_stream(void) {
    return gpu.stream;
}

void bench_wait(void) {
    BENCH_CUDA(cuStreamSynchronize(gpu.stream));
}

void *bench_alloc(size_t bytes) {
    CUdeviceptr data = 0;
    BENCH_CUDA(cuMemAlloc(&data, bytes));
    return (void *)data; // NOLINT(performance-no-int-to-ptr): the driver's pointers are integers
}

void bench_free(void *data) {
    BENCH_CUDA(cuMemFree((CUdeviceptr)data));
}

void *bench_random(kmint_dtype dtype, size_t count, uint64_t seed) {
    char name[32];
    (void)snprintf(name, sizeof name, "fill_%s", km_dtype_name(dtype));
    void *data = bench_alloc(count * (size_t)km_dtype_bytes(dtype));
    launch(load(name), data, count, seed);
    return data;
}

uint64_t bench_digest(const void *data, size_t bytes) {
    uint64_t digest = 0;
    BENCH_CUDA(cuMemsetD8Async((CUdeviceptr)gpu.sum, 0, sizeof digest, gpu.stream));
    launch(gpu.digest, data, bytes / 2, 0);
    BENCH_CUDA(cuMemcpyDtoH(&digest, (CUdeviceptr)gpu.sum, sizeof digest));
    return digest;
}

int bench_copies(size_t bytes) {
    return (int)km_min(2 * (int64_t)gpu.l2_bytes / (int64_t)bytes + 1, MOST_COPIES);
}

void bench_plain_kernel(void) {
    launch(gpu.plain, NULL, 1, 0);
}

void bench_read(const void *data, size_t bytes) {
    launch(gpu.read_only, data, bytes / 16, 0);
}
