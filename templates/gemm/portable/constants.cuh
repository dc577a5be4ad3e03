// The constants of the tiled GEMM, beside those of gemm/problem.cuh.
#pragma once

#include "gemm/epilogue/epilogue.cuh"

KM_CONSTANT(TILE_M);       // rows of a in a block's tile
KM_CONSTANT(TILE_N);       // rows of b
KM_CONSTANT(TILE_K);       // elements of K in a stage
KM_CONSTANT(STEP_K);       // elements of K that a warp holds in one set of registers
KM_CONSTANT(STAGES);       // in the ring in shared memory
KM_CONSTANT(WARPS_M);      // warps that multiply, down the tile
KM_CONSTANT(WARPS_N);      // and across it
KM_CONSTANT(LOADER_WARPS); // warps that only copy; 0 where all do both
KM_CONSTANT(ASYNC_COPY);   // operands are copied with cp.async, and not through registers
KM_CONSTANT(TRANSPOSING);  // K-major operands of FP32 pass through registers all the same, to be transposed
KM_CONSTANT(SUMS_PITCH);   // the row length of the sums in shared memory, on their way out

static_assert(TILE_N % (8 * BRANCHES) == 0);
static_assert(!TRANSPOSING || A_DTYPE == F32);
