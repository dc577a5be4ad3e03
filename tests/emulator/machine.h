/* An emulated multiprocessor, as kernels that were compiled for the host see it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct km_index {
    uint32_t x, y, z;
} km_index;

/* The running thread's place, and its block's memory. */
extern km_index km_thread_index, km_block_index, km_grid_size;
extern unsigned char (*km_block_memory)[] __attribute__((aligned(16)));

/* ---- fibers.c ---- */

typedef struct km_emulated_block {
    void (*kernel)(const void *params);
    const void *params;
    int threads, warp;
    bool reversed; /* the order in which warps, and the lanes of each, get to run */
} km_emulated_block;

/* Runs each warp as far as it can go before the next, which is when a missing barrier does most harm. False
 * if the block deadlocks. */
bool km_run_block(const km_emulated_block *block);

/* A barrier for the threads that have not returned. It gives the number that voted yes. */
uint32_t km_block_barrier(bool vote);

/* Waits for every lane of the warp, and has one of them call `combine` with each lane's `operands`. */
void km_warp_step(void *operands, void (*combine)(void *const *lanes, int count));

/* cp.async at its worst: the 16 bytes at `to` turn to NaN at once, and take their value only in the wait. */
void km_copy_start(void *to, const void *bytes);
void km_copy_group(void);
void km_copy_wait(int pending_groups);

/* ---- instructions.c: modelled from the PTX and CDNA manuals ---- */

uint32_t km_shuffle(uint32_t value, int lane);

/* `row` is the 16 bytes at the address that this lane gives. */
void km_ldmatrix(uint32_t *words, const void *row, int count, bool transpose);

void km_mma_sync(float *sums, const uint32_t *x, int x_dtype, const uint32_t *y, int y_dtype);
void km_mfma(float *sums, uint64_t x, int x_dtype, uint64_t y, int y_dtype, bool flush_subnormals);

#ifdef __cplusplus
}
#endif
