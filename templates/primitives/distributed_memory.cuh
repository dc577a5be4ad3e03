// Distributed shared memory: ordinary loads, stores and atomics on the shared memory of a cluster's other
// blocks.
#pragma once

// A generic pointer to the same variable in the cluster's given block.
template <typename T> KM_DEVICE T *map_to_block(T *shared, u32 block) {
    T *mapped;
    asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(shared), "r"(block));
    return mapped;
}

// A barrier for every thread of the cluster, which also orders their memory accesses.
KM_DEVICE void sync_cluster_memory() {
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// The same barrier, but it publishes only each block's writes to its own shared memory. That needs no fence
// on global memory, which takes most of the other's time. PTX has had these fences since CUDA 12.8.
KM_DEVICE void sync_cluster_for_reading() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;\n"
                 "barrier.cluster.arrive.relaxed;\n"
                 "barrier.cluster.wait;\n"
                 "fence.acquire.sync_restrict::shared::cluster.cluster;" ::
                     : "memory");
#else
    sync_cluster_memory();
#endif
}
