// Shared memory's header, and how the warps that share a row pass on their 8-byte results. A row has several
// blocks only where there are clusters.
#pragma once

#include "rows/params.h"

#if KM_CLUSTERS
#include "primitives/cluster.cuh"
#endif

struct alignas(16) Header {
    u64 mail_counter;
    u64 total;     // see rows/softmax.cuh
    u64 bounds[4]; // see rows/pool.cuh
    u32 pool_size;
    u32 shelf_size; // see rows/topk.cuh
};
static_assert(sizeof(Header) == KM_SELECT_HEADER_BYTES, "the host lays out what follows");

template <typename T> KM_DEVICE T *shared_at(u32 offset) {
    return reinterpret_cast<T *>(shared_memory() + offset);
}

KM_DEVICE Header &header() {
    return *shared_at<Header>(0);
}

KM_DEVICE u64 *part_slots() {
    return shared_at<u64>(KM_SELECT_HEADER_BYTES);
}

KM_DEVICE u32 row_blocks() {
    return KM_CLUSTERS ? gridDim.x : 1;
}

// Every thread calls this first, with the number of messages that a block which receives will be sent.
KM_DEVICE void expect_mail([[maybe_unused]] u32 messages) {
#if KM_CLUSTERS
    if (row_blocks() > 1)
        cluster_expect(&header().mail_counter, messages * sizeof(u64));
#endif
}

KM_DEVICE void send_mail([[maybe_unused]] u32 block, u64 *slot, u64 message) {
#if KM_CLUSTERS
    if (row_blocks() > 1)
        return cluster_send(&header().mail_counter, block, slot, message);
#endif
    *slot = message;
}

// Every thread of a block that receives calls this, after its own sends.
KM_DEVICE void receive_mail() {
#if KM_CLUSTERS
    if (row_blocks() > 1)
        return cluster_receive(&header().mail_counter);
#endif
    sync_block();
}
