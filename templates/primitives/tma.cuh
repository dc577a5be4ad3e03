// TMA, the Tensor Memory Accelerator: one thread starts a copy of a whole box between global and shared
// memory.
#pragma once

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
