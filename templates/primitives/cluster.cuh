// Messages between the blocks of a cluster. A sender stores straight into the receiver's shared memory, and a
// counter there tells the receiver when every byte has arrived: no fence, and no barrier after the first.
#pragma once

KM_DEVICE u32 local_address(const void *shared) {
    return u32(__cvta_generic_to_shared(shared));
}

// The same place in the shared memory of the cluster's given block.
KM_DEVICE u32 remote_address(const void *shared, u32 block) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(local_address(shared)), "r"(block));
    return address;
}

// Every thread of the cluster calls this before any sends.
KM_DEVICE void cluster_open(u64 *counter) {
    if (threadIdx.x == 0)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                     "fence.mbarrier_init.release.cluster;" ::"r"(local_address(counter))
                     : "memory");
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;\n"
                 "barrier.cluster.wait.aligned;" ::
                     : "memory");
}

// One thread of a block that receives calls this, after cluster_open. Bytes may arrive before it does.
KM_DEVICE void cluster_expect(u64 *counter, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(local_address(counter)),
                 "r"(bytes)
                 : "memory");
}

KM_DEVICE void cluster_send(u64 *counter, u32 block, u64 *slot, u64 message) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                     remote_address(slot, block)),
                 "l"(message), "r"(remote_address(counter, block))
                 : "memory");
}

// Waits for the expected bytes. A block that is sent anything must not end before it has done so.
KM_DEVICE void cluster_receive(u64 *counter) {
    u32 arrived;
    do
        asm volatile("{ .reg .pred done;\n"
                     "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], 0;\n"
                     "selp.u32 %0, 1, 0, done; }"
                     : "=r"(arrived)
                     : "r"(local_address(counter))
                     : "memory");
    while (!arrived);
}
