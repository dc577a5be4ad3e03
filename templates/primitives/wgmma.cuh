// wgmma, Hopper's asynchronous matrix instruction: a warpgroup multiplies 64 rows of one operand, P, by 8 to
// 256 rows of another, Q. Both are in shared memory, and the accumulators are in registers.
//
// Each accumulator is an operand of its own in the assembly, so the recipe generates the parts that depend on
// the instruction's width and types:
//   WGMMA_WIDTH       the most rows of Q
//   WGMMA_WIDTH_STEP  0, or the distance between the widths that wgmma_k_block chooses from at run time
//   WGMMA_WIDTHS(X)   X(rows of Q, their accumulators' operands) for each width, from the widest down
//   WGMMA_OUTPUTS(X)  X(d[0]), X(d[1]), ... for all the accumulators
//   WGMMA_INPUT_n     the n-th operand after the accumulators
//   WGMMA_TYPES       the instruction's suffix
//   WGMMA_TRANSPOSES  its last operands: inputs 0 and 1, or none for FP8, whose operands must be K-major
#pragma once

// The descriptor of an operand in shared memory with 128-byte swizzled rows, eight to a group. `chunk_bytes`
// separates the 64-element chunks of one that is not K-major.
KM_DEVICE u64 wgmma_descriptor(u32 address, u32 chunk_bytes) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = u64(1024 / 16) << 32;
    return SWIZZLE_128 | GROUP_STRIDE | ((address & 0x3ffff) / 16 | chunk_bytes / 16 << 16);
}

// The same descriptor, `units` of 16 bytes further on. The address never carries into the upper word.
KM_DEVICE u64 moved(u64 descriptor, u32 units) {
    return descriptor >> 32 << 32 | (u32(descriptor) + units);
}

KM_DEVICE void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

KM_DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> KM_DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving any read or write of these registers across this point. It does not know
// that a wgmma goes on writing its accumulators until wgmma_wait.
template <int COUNT> KM_DEVICE void pin(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(values[i])::"memory");
}

template <int SETS, int COUNT> KM_DEVICE void pin(float (&sets)[SETS][COUNT]) {
#pragma unroll
    for (int i = 0; i < SETS; i++)
        pin(sets[i]);
}

#define INSTRUCTION(rows, sums, p, q, accumulate)                                                            \
    "wgmma.mma_async.sync.aligned.m64n" rows WGMMA_TYPES " {" sums "}, " p ", " q ", " accumulate            \
    ", 1, 1" WGMMA_TRANSPOSES ";"

#if WGMMA_WIDTH_STEP == 0

#define SINGLE(rows, sums)                                                                                   \
    "{ .reg .pred accumulate; setp.ne.b32 accumulate, " WGMMA_INPUT_4                                        \
    ", 0;" INSTRUCTION(rows, sums, WGMMA_INPUT_2, WGMMA_INPUT_3, "accumulate") "}"

// Multiplies 32 bytes of K. Unless `accumulate`, the result replaces d. A transposed operand is not K-major.
template <int P_TRANSPOSED = 0, int Q_TRANSPOSED = 0>
KM_DEVICE void wgmma(float (&d)[WGMMA_WIDTH / 2], u64 p, u64 q, bool accumulate) {
    asm volatile(WGMMA_WIDTHS(SINGLE)
                 : WGMMA_OUTPUTS("+f")
                 : "n"(P_TRANSPOSED), "n"(Q_TRANSPOSED), "l"(p), "l"(q), "r"(int(accumulate)));
}

// As wgmma without `accumulate`, but the compiler sees the result as new variables.
KM_DEVICE void wgmma_into_new(float (&d)[WGMMA_WIDTH / 2], u64 p, u64 q) {
    asm volatile(WGMMA_WIDTHS(SINGLE) : WGMMA_OUTPUTS("=f") : "n"(0), "n"(0), "l"(p), "l"(q), "r"(0));
}

#else

// clang-format off
#define LABEL(rows, sums) "rows" rows ", "
#define K_BLOCK(rows, sums)                                                                                  \
    "rows" rows ": wgmma.fence.sync.aligned;"                                                                \
    INSTRUCTION(rows, sums, WGMMA_INPUT_2, WGMMA_INPUT_6, "1")                                               \
    INSTRUCTION(rows, sums, WGMMA_INPUT_3, WGMMA_INPUT_7, "1")                                               \
    INSTRUCTION(rows, sums, WGMMA_INPUT_4, WGMMA_INPUT_8, "1")                                               \
    INSTRUCTION(rows, sums, WGMMA_INPUT_5, WGMMA_INPUT_9, "1")                                               \
    "wgmma.commit_group.sync.aligned; bra.uni done;"

// Commits a group of four instructions, of the narrowest width that covers the first `rows` of Q. Branches in
// C++ would give the same code as this jump table, but take several times as long to compile.
template <int P_TRANSPOSED, int Q_TRANSPOSED>
KM_DEVICE void wgmma_k_block(float (&d)[WGMMA_WIDTH / 2], const u64 (&p)[4], const u64 (&q)[4], u32 rows) {
    asm volatile("{ widths: .branchtargets " WGMMA_WIDTHS(LABEL) "done; brx.idx.uni " WGMMA_INPUT_10 ", widths;"
                 WGMMA_WIDTHS(K_BLOCK) "done: }"
                 : WGMMA_OUTPUTS("+f")
                 : "n"(P_TRANSPOSED), "n"(Q_TRANSPOSED),
                   "l"(p[0]), "l"(p[1]), "l"(p[2]), "l"(p[3]), "l"(q[0]), "l"(q[1]), "l"(q[2]), "l"(q[3]),
                   "r"((WGMMA_WIDTH - rows) / WGMMA_WIDTH_STEP)
                 : "memory");
}
// clang-format on

#endif
