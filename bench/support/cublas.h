/* cuBLASLt as a peer: its own first choice of kernel, with the 32 MiB workspace that Hopper asks for. */
#pragma once

#include <kmint.h>
#include <stdbool.h>

typedef struct bench_cublas bench_cublas;

/* Plans the product, or returns NULL where cuBLASLt has no kernel for it. The bias is left out, and the first
 * element of each FP8 scale serves as a per-tensor one. FP32 is true FP32. */
bench_cublas *bench_cublas_plan(const kmint_gemm_args *args, bool fast_accumulation);

/* Queues the planned product on bench_stream(). Only the addresses of a, b and out may differ from the
 * plan's, and by multiples of 256 bytes. */
void bench_cublas_run(const bench_cublas *plan, const kmint_gemm_args *args);

void bench_cublas_free(bench_cublas *plan);
