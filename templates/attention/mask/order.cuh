// Orders the queries of a mask so that those which can share matrix instructions come together.
//
// Two queries can if their groups of keys line up: if they have the same phase, which is the first visible
// key modulo KM_KEY_GROUP. Under a sliding window that is every sixteenth query. A block sorts the queries of
// one plane of the mask by phase, with a stable counting sort. The order changes speed, and no bit.
#include "attention/portable/params.h"

KM_CONSTANT(THREADS); // in a block

KM_KERNEL(THREADS, 1) attention_order(KM_PARAMS(km_attention_params) p) {
    const km_key_span *spans = p.spans + i64(blockIdx.x) * p.span_queries;
    int *order = p.order + i64(blockIdx.x) * p.span_queries;
    const u32 queries = p.span_queries, share = (queries + THREADS - 1) / THREADS;
    const u32 begin = threadIdx.x * share, end = begin + share < queries ? begin + share : queries;
    // Of each phase: a count for each thread, and then their total.
    u32(*counts)[THREADS + 1] = reinterpret_cast<u32(*)[THREADS + 1]>(shared_memory());
    for (int phase = 0; phase < KM_KEY_GROUP; phase++)
        counts[phase][threadIdx.x] = 0;
    wait_for_previous_kernel();
    release_next_kernel();

    for (u32 query = begin; query < end; query++)
        counts[spans[query].first % KM_KEY_GROUP][threadIdx.x]++;
    sync_block();

    // The counts become each thread's first place in each phase.
    if (threadIdx.x < KM_KEY_GROUP) {
        u32 total = 0;
        for (int thread = 0; thread < THREADS; thread++) {
            const u32 count = counts[threadIdx.x][thread];
            counts[threadIdx.x][thread] = total;
            total += count;
        }
        counts[threadIdx.x][THREADS] = total;
    }
    sync_block();
    for (u32 phase = 0, earlier = 0; phase < KM_KEY_GROUP; earlier += counts[phase++][THREADS])
        counts[phase][threadIdx.x] += earlier;

    for (u32 query = begin; query < end; query++)
        order[counts[spans[query].first % KM_KEY_GROUP][threadIdx.x]++] = query;
}
