// Stands in for the template of the same name. Memory is touched here, where the sanitizers can see it.
#pragma once

KM_DEVICE void copy_async(u8 *to, const u8 *from, int bytes) {
    Packet packet = {};
    if (bytes < 0 || bytes > 16 || (bytes > 0 && u64(from) % 16))
        __builtin_trap();
    if (bytes > 0)
        __builtin_memcpy(&packet, from, bytes);
    *reinterpret_cast<Packet *>(to) = packet;
    km_copy_start(to, &packet);
}

KM_DEVICE void group_copies() {
    km_copy_group();
}

template <int PENDING> KM_DEVICE void wait_for_copies() {
    km_copy_wait(PENDING);
}

template <int THREADS> KM_DEVICE void sync_threads_anywhere() {
    sync_block();
}
