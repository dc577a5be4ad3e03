// The cluster reduction. Each warp or block stores 8-byte partial results into a slot of the receiving
// block's shared memory, and the receiver combines the slots in a fixed order. Across blocks these are
// asynchronous stores to distributed shared memory, counted by an mbarrier. Within one block, which is all
// that a row gets on a target without clusters, they are plain stores and a block barrier.
#pragma once

#include "rows/tiles/params.h"

#if KM_CLUSTERS
#include "primitives/cluster.cuh"
#include "primitives/distributed_memory.cuh"
#endif

// Whether the large steps that a kernel takes in several places are real calls. A kernel that can spare the
// registers may define this as true, and then compiles faster.
#ifndef CALLS_REPEATED_STEPS
#define CALLS_REPEATED_STEPS false
#endif

// The start of dynamic shared memory.
struct alignas(16) Header {
    u64 mbarrier;
    u64 total;               // the row's softmax denominator, from rows/tiles/denominator.cuh
    u64 slice_thresholds[4]; // from rows/tiles/select/candidates.cuh
    u32 candidate_count;
    u32 staged_count; // the lanes in top-k's staging buffer
};
static_assert(sizeof(Header) == KM_TILES_HEADER_BYTES, "the host lays out what follows");

template <typename T> KM_DEVICE T *shared_at(u32 offset) {
    return reinterpret_cast<T *>(shared_memory() + offset);
}

KM_DEVICE u32 shared_offset(const void *variable) {
    return u32(static_cast<const u8 *>(variable) - shared_memory());
}

KM_DEVICE Header &header() {
    return *shared_at<Header>(0);
}

// One slot for each part of the row.
KM_DEVICE u64 *part_slots() {
    return shared_at<u64>(KM_TILES_HEADER_BYTES);
}

KM_DEVICE u32 row_blocks() {
    return KM_CLUSTERS ? gridDim.x : 1;
}

// Every thread of the cluster calls this first.
KM_DEVICE void reduction_open() {
#if KM_CLUSTERS
    if (row_blocks() > 1)
        cluster_open(&header().mbarrier);
#endif
}

// And then this, with the number of results that a receiving block gets.
KM_DEVICE void reduction_expect([[maybe_unused]] u32 results) {
#if KM_CLUSTERS
    if (row_blocks() > 1 && threadIdx.x == 0)
        cluster_expect(&header().mbarrier, results * sizeof(u64));
#endif
}

// Both, for a kernel that knows the number from its start.
KM_DEVICE void reduction_begin(u32 results) {
    reduction_open();
    reduction_expect(results);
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

// A barrier for all blocks of the row, after which they see each other's writes to shared memory. A block
// must pass one more after the last access that another makes to its memory, and before it ends.
KM_DEVICE void sync_row() {
#if KM_CLUSTERS
    if (row_blocks() > 1)
        return sync_cluster_memory();
#endif
    sync_block();
}

// The same, but much quicker, where blocks write only their own shared memory and read that of others.
KM_DEVICE void sync_row_for_reading() {
#if KM_CLUSTERS
    if (row_blocks() > 1)
        return sync_cluster_for_reading();
#endif
    sync_block();
}

// The same variable in the shared memory of another of the row's blocks.
template <typename T> KM_DEVICE T *in_block([[maybe_unused]] u32 block, T *variable) {
#if KM_CLUSTERS
    return map_to_block(variable, block); // a launch without clusters counts as clusters of one block
#else
    return variable;
#endif
}
