/* The GPU as benchmarks see it: one context, one stream and buffers of random data. A failure ends the
 * program with a message. */
#pragma once

#include <cuda.h>
#include <kmint.h>

#define BENCH_CUDA(call) bench_check_cuda(call, #call)
#define BENCH_KMINT(call) bench_check_kmint(call, #call)
void bench_check_cuda(CUresult result, const char *call);
void bench_check_kmint(kmint_status status, const char *call);

/* Makes the first GPU's primary context current, and returns a kmint context for the program to use too.
 * Call it before anything else here. */
kmint_context *bench_start(void);

/* All work is queued on this stream. */
void *bench_stream(void);
void bench_wait(void);

void *bench_alloc(size_t bytes);
void bench_free(void *data);

/* A new buffer of `count` normal values with mean 0 and deviation 1, rounded to any floating-point dtype. */
void *bench_random(kmint_dtype dtype, size_t count, uint64_t seed);

/* A 64-bit digest of device memory, to compare outputs without copying them. `bytes` is even. */
uint64_t bench_digest(const void *data, size_t bytes);

/* How many copies of an operand it takes to exceed twice the L2 cache, up to 256. */
int bench_copies(size_t bytes);

/* A tiny ordinary kernel. */
void bench_plain_kernel(void);

/* The read floor: an ordinary kernel that only reads `data`, which is 16-byte aligned, once. */
void bench_read(const void *data, size_t bytes);
