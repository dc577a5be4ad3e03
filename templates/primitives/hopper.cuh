// Hopper's asynchronous instructions. Shared memory is named by its 32-bit address.
#pragma once

KM_DEVICE u32 shared_address(const void *pointer) {
    return u32(__cvta_generic_to_shared(pointer));
}

// True in one lane of a converged warp, and always the same one.
KM_DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// Joins the 128 threads of a warpgroup. Barrier 0 is the block's.
KM_DEVICE void sync_warpgroup(int group) {
    asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}

KM_DEVICE void sync_whole_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Every warp of a warpgroup calls these together.
template <int REGISTERS> KM_DEVICE void lower_register_limit() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> KM_DEVICE void raise_register_limit() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Makes this thread's stores to shared memory visible to TMA and the tensor cores.
KM_DEVICE void publish_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- mbarriers ----

KM_DEVICE void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

KM_DEVICE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

KM_DEVICE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the same barrier of another block in the cluster.
KM_DEVICE void barrier_arrive_at(u32 barrier, u32 rank) {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
                 "r"(rank)
                 : "memory");
}

// Arrives, and holds the phase open until copies have delivered `bytes`.
KM_DEVICE void barrier_expect(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// Returns once the phase of this parity is over. On a new barrier, that of parity 1 is.
KM_DEVICE void barrier_wait(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred over;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

// ---- Copies ----

// Copies a word in the background or, unless `valid`, writes a zero.
KM_DEVICE void copy_word(u32 to, const void *from, bool valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(valid ? 4 : 0)
                 : "memory");
}

// Arrives once this thread's copy_word calls so far have landed.
KM_DEVICE void barrier_arrive_after_words(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

KM_DEVICE void wait_for_words() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// A box of a four-dimensional tensor map, by its first element.
struct Box {
    const void *map;
    int x, y, z, w;
};

KM_DEVICE void prefetch_map(const void *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// For data that is read once, and should not push anything else out of L2.
KM_DEVICE u64 evict_first() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

// Other data takes no hint at all: an explicit evict_normal is much slower than none.
#define KM_COPY_WITH_HINT(read_once, instruction, operands, ...)                                             \
    if (read_once)                                                                                           \
        asm volatile(instruction ".L2::cache_hint " operands ", %0;" ::"l"(evict_first()), __VA_ARGS__       \
                     : "memory");                                                                            \
    else                                                                                                     \
        asm volatile(instruction " " operands ";" ::"n"(0), __VA_ARGS__ : "memory")

KM_DEVICE void prefetch_box(Box box, bool read_once) {
    KM_COPY_WITH_HINT(read_once, "cp.async.bulk.prefetch.tensor.4d.L2.global", "[%1, {%2, %3, %4, %5}]",
                      "l"(box.map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(box.w));
}

KM_DEVICE void load_box(u32 to, Box box, u32 barrier, bool read_once) {
    KM_COPY_WITH_HINT(read_once,
                      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes",
                      "[%6], [%1, {%2, %3, %4, %5}], [%7]", "l"(box.map), "r"(box.x), "r"(box.y), "r"(box.z),
                      "r"(box.w), "r"(to), "r"(barrier));
}

// Delivers the box to the same address, and the same barrier, of each block in the mask.
KM_DEVICE void multicast_box(u32 to, Box box, u32 barrier, bool read_once, u16 blocks) {
    KM_COPY_WITH_HINT(
        read_once,
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
        "[%6], [%1, {%2, %3, %4, %5}], [%7], %8", "l"(box.map), "r"(box.x), "r"(box.y), "r"(box.z),
        "r"(box.w), "r"(to), "r"(barrier), "h"(blocks));
}

KM_DEVICE void store_box(Box box, u32 from) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(box.map),
        "r"(box.x), "r"(box.y), "r"(box.z), "r"(box.w), "r"(from)
        : "memory");
}

KM_DEVICE void commit_stores() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but the latest PENDING groups of stores have been read out of shared memory.
template <int PENDING> KM_DEVICE void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Unlike a plain store, this keeps its place, and so the making of its value does.
KM_DEVICE void store_word(u32 to, u32 word) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

// Stores four 8 by 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSE> KM_DEVICE void store_matrices(u32 to, const u32 *pairs) {
    if constexpr (TRANSPOSE)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                     "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                     "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
}

// Where TMA and wgmma put a byte of a buffer with swizzled rows of 128 bytes.
KM_DEVICE u32 swizzled(u32 offset) {
    return offset ^ (offset >> 3 & 0x70);
}

// ---- wgmma. The instruction itself depends on the tile, and is in gemm/hopper/wgmma.cuh. ----

// An operand with 128-byte swizzled rows, eight to a group. `chunk_bytes` separates the 64-element chunks of
// one that is not K-major. Adding 1 to the result moves it by 16 bytes.
KM_DEVICE u64 wgmma_operand(u32 address, u32 chunk_bytes) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = u64(1024 / 16) << 32;
    return SWIZZLE_128 | GROUP_STRIDE | ((address & 0x3ffff) / 16 | chunk_bytes / 16 << 16);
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

// Keeps the compiler from moving the making or the use of these values across this point.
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
