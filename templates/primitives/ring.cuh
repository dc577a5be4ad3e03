// A ring of stages in shared memory, which producer warps fill and consumer warps drain.
//
// Each stage has two mbarriers. A producer waits on `empty` and completes `full`; a consumer does the
// reverse. The ring knows only these barriers, which take 16 bytes a stage from OFFSET on. What a stage
// holds is up to its user.
#pragma once

#include "primitives/hopper.cuh"
#include "primitives/mbarrier.cuh"

// One thread's position in the ring. Every thread that takes part walks all the stages in the same order.
template <int OFFSET> struct RingPosition {
    u32 index = 0;
    u32 parity = 0; // flips with each lap

    // Run by one thread, ahead of a barrier of the block or the cluster.
    template <int COUNT> static KM_METHOD void set_up(u32 full_arrivals, u32 empty_arrivals) {
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) {
            barrier_init(RingPosition{i}.full(), full_arrivals);
            barrier_init(RingPosition{i}.empty(), empty_arrivals);
        }
        publish_barriers();
    }

    KM_METHOD u32 full() const {
        return shared_address(shared_memory()) + OFFSET + index * 16;
    }
    KM_METHOD u32 empty() const {
        return full() + 8;
    }
    KM_METHOD void wait_until_full() const {
        barrier_wait(full(), parity);
    }
    // Returns at once on the first lap.
    KM_METHOD void wait_until_empty() const {
        barrier_wait(empty(), parity ^ 1);
    }
    KM_METHOD bool is_empty() const {
        return barrier_is_over(empty(), parity ^ 1);
    }
    KM_METHOD void advance(u32 stages) {
        if (++index == stages) {
            index = 0;
            parity ^= 1;
        }
    }
};
