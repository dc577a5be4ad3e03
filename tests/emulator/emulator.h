/* Runs the library's kernels on the CPU: the op describes the call, chooses a recipe and packs the launch as
 * it would for a GPU, and the recipe's unit is compiled for the host. Tensors are in host memory. */
#pragma once

#include "ops/op.h"
#include "support/test.h"

/* A fault to plant in a template, to show that the emulator finds it. */
typedef struct km_mutation {
    const char *file, *from, *to;
} km_mutation;

typedef struct km_emulation {
    const char *target;
    bool reversed; /* the order of blocks, warps and lanes */
    /* Optional: changes the problem's buckets before the recipe is chosen, which no result may depend on. */
    void (*rebucket)(km_problem *problem, int how);
    int how;
    const km_mutation *mutation; /* optional */
} km_emulation;

/* `args` is the op's public struct. Any error, or a deadlock, fails the test. */
void km_emulate(km_op_id op, const void *args, km_emulation emulation);

/* Exactly `bytes` bytes of 0xff, 16-byte aligned, so that the sanitizer sees any access beyond them. */
void *km_emulated_memory(size_t bytes);
