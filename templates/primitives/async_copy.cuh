// NVIDIA's copies from global to shared memory that bypass the registers.
#pragma once

// Starts a copy of 16 aligned bytes, of which the first `bytes` are read and the rest are zeros.
//
// It must not take an L2 cache hint: for some kernels, ptxas 13.0 then makes an illegal instruction.
KM_DEVICE void copy_async(u32 shared, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(from), "r"(bytes)
                 : "memory");
}

KM_DEVICE void copy_async(u8 *to, const u8 *from, int bytes) {
    copy_async(u32(__cvta_generic_to_shared(to)), from, bytes);
}

// Copies all 16 bytes if `reads`, and otherwise writes zeros without touching `from`.
KM_DEVICE void copy_or_zero_async(u32 shared, const void *from, bool reads) {
    asm volatile("{ .reg .pred ignore; setp.eq.u32 ignore, %2, 0;"
                 "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignore; }" ::"r"(shared),
                 "l"(from), "r"(u32(reads))
                 : "memory");
}

// Makes one group of the copies that this thread has started since the last group.
KM_DEVICE void group_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the newest PENDING.
template <int PENDING> KM_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A barrier that the warps which copy may reach at another place in the code than the others.
template <int THREADS> KM_DEVICE void sync_threads_anywhere() {
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}
