// The wgmma that this kernel uses.
//
// Each accumulator is an operand of its own, so the recipe writes the lists that depend on the tile:
//   WGMMA_OUTPUTS(X)  X(d[0]), X(d[1]), ... for all the accumulators
//   WGMMA_WIDTHS(X)   X(rows of Q, their accumulators' operands) from TILE_Q down to LEAST_Q, by WIDTH_STEP
//   INPUT_n           the n-th operand after the accumulators
#pragma once

#include "gemm/hopper/layout.cuh"

#define INSTRUCTION(rows, sums, p, q, accumulate)                                                            \
    "wgmma.mma_async.sync.aligned.m64n" rows WGMMA_TYPES " {" sums "}, " p ", " q ", " accumulate            \
    ", 1, 1" WGMMA_TRANSPOSES ";"

#if LEAST_Q == TILE_Q

#define SINGLE(rows, sums)                                                                                   \
    "{ .reg .pred accumulate; setp.ne.b32 accumulate, " INPUT_2                                              \
    ", 0;" INSTRUCTION(rows, sums, INPUT_0, INPUT_1, "accumulate") "}"

KM_DEVICE void wgmma(float (&d)[TILE_Q / 2], u64 p, u64 q, bool accumulate) {
    asm volatile(WGMMA_WIDTHS(SINGLE) : WGMMA_OUTPUTS("+f") : "l"(p), "l"(q), "r"(int(accumulate)));
}

KM_DEVICE void wgmma_into_new(float (&d)[TILE_Q / 2], u64 p, u64 q) {
    asm volatile(WGMMA_WIDTHS(SINGLE) : WGMMA_OUTPUTS("=f") : "l"(p), "l"(q), "r"(0));
}

#else

// clang-format off
#define LABEL(rows, sums) "rows" rows ", "
#define PIECE(rows, sums)                                                                                    \
    "rows" rows ": wgmma.fence.sync.aligned;"                                                                \
    INSTRUCTION(rows, sums, INPUT_0, INPUT_4, "1")                                                           \
    INSTRUCTION(rows, sums, INPUT_1, INPUT_5, "1")                                                           \
    INSTRUCTION(rows, sums, INPUT_2, INPUT_6, "1")                                                           \
    INSTRUCTION(rows, sums, INPUT_3, INPUT_7, "1")                                                           \
    "wgmma.commit_group.sync.aligned; bra.uni done;"

// Commits a group of a piece's four instructions, over at least the first `rows` of Q. Branches in C++ would
// give the same code, but take several times as long to compile.
static_assert(SLABS_AT + (WIDTH_STEP - 8) * 128 <= SHARED_BYTES);
KM_DEVICE void wgmma_piece(float (&d)[TILE_Q / 2], const u64 (&p)[4], const u64 (&q)[4], u32 rows) {
    asm volatile("{ widths: .branchtargets " WGMMA_WIDTHS(LABEL) "done; brx.idx.uni " INPUT_8 ", widths;"
                 WGMMA_WIDTHS(PIECE) "done: }"
                 : WGMMA_OUTPUTS("+f")
                 : "l"(p[0]), "l"(p[1]), "l"(p[2]), "l"(p[3]), "l"(q[0]), "l"(q[1]), "l"(q[2]), "l"(q[3]),
                   "r"((TILE_Q - rows) / WIDTH_STEP)
                 : "memory");
}
// clang-format on

#endif
