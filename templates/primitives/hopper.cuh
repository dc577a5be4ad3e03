// Hopper's instructions for kernels whose warpgroups have different jobs, and for the shared memory that they
// pass between them. Shared memory is named by its 32-bit address.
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

// A named barrier between two warpgroups: one signals and goes on, and the other waits for that.
KM_DEVICE void signal_warpgroup(int barrier) {
    asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory");
}

KM_DEVICE void wait_for_signal(int barrier) {
    asm volatile("bar.sync %0, 256;" ::"r"(barrier) : "memory");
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

// Orders the ordinary stores and cp.async copies to shared memory that this thread has made or waited for
// ahead of its later TMA and wgmma instructions, which read through the asynchronous proxy.
KM_DEVICE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts the cache line at this address of global memory on its way to L2.
KM_DEVICE void prefetch_line(const void *line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// A volatile store. The compiler would gather plain ones at the end of an unrolled loop, and hold all their
// values in registers until then.
KM_DEVICE void store_word(u32 to, u32 word) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

// stmatrix: stores COUNT (2 or 4) matrices of 8 by 8 16-bit values. Lane l gives the address of row l % 8 of
// matrix l / 8.
template <int COUNT, bool TRANSPOSE> KM_DEVICE void store_matrices(u32 to, const u32 *pairs) {
    static_assert(COUNT == 4 || (COUNT == 2 && TRANSPOSE));
    if constexpr (COUNT == 2)
        asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(to),
                     "r"(pairs[0]), "r"(pairs[1]));
    else if constexpr (TRANSPOSE)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                     "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                     "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
}

// Where TMA and wgmma put a byte of a buffer whose rows of ROW_BYTES (64 or 128) are swizzled.
template <int ROW_BYTES> KM_DEVICE u32 swizzled(u32 offset) {
    return offset ^ (offset >> 3 & (ROW_BYTES - 16));
}
