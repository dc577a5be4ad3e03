// The cluster reduction. Each warp or block stores 8-byte partial results into a slot of the receiving
// block's shared memory, and the receiver combines the slots in a fixed order. Across blocks these are
// asynchronous stores to distributed shared memory, counted by an mbarrier. Within one block, which is all
// that a row gets on a target without clusters, they are plain stores and a block barrier.
#pragma once

#include "rows/params.h"

#if KM_CLUSTERS
#include "primitives/cluster.cuh"
#endif

// The start of dynamic shared memory.
struct alignas(16) Header {
    u64 mbarrier;
    u64 total;               // the row's softmax denominator, from rows/common/softmax.cuh
    u64 slice_thresholds[4]; // from rows/common/candidates.cuh
    u32 candidate_count;
    u32 staged_count; // the lanes in top-k's staging buffer
};
static_assert(sizeof(Header) == KM_SELECT_HEADER_BYTES, "the host lays out what follows");

template <typename T> KM_DEVICE T *shared_at(u32 offset) {
    return reinterpret_cast<T *>(shared_memory() + offset);
}

KM_DEVICE Header &header() {
    return *shared_at<Header>(0);
}

// One slot for each part of the row.
KM_DEVICE u64 *part_slots() {
    return shared_at<u64>(KM_SELECT_HEADER_BYTES);
}

KM_DEVICE u32 row_blocks() {
    return KM_CLUSTERS ? gridDim.x : 1;
}

// Every thread of the cluster calls this first, with the number of results that a receiving block gets.
KM_DEVICE void reduction_begin([[maybe_unused]] u32 results) {
#if KM_CLUSTERS
    if (row_blocks() > 1)
        cluster_expect(&header().mbarrier, results * sizeof(u64));
#endif
}

KM_DEVICE void reduction_send([[maybe_unused]] u32 block, u64 *slot, u64 result) {
#if KM_CLUSTERS
    if (row_blocks() > 1)
        return cluster_send(&header().mbarrier, block, slot, result);
#endif
    *slot = result;
}

// Waits for all results. Every thread of a receiving block calls this, after its own sends.
KM_DEVICE void reduction_wait() {
#if KM_CLUSTERS
    if (row_blocks() > 1)
        return cluster_receive(&header().mbarrier);
#endif
    sync_block();
}
