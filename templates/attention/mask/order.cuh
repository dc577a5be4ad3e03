// Divides the queries of one plane of the mask between the kernels, and orders those of the masked kernel.
// Neither choice changes a bit.
//
// Long runs of queries that need no mask (attention/mask/runs.cuh) become requests for the kernels that take
// none, which are faster and can split a long decode.
//
// The other queries can share matrix instructions if they have the same *phase*: their first visible key
// modulo KM_MASK_PHASES. A stable counting sort brings those together.
#include "attention/mask/runs.cuh"

KM_CONSTANT(SORTERS); // the threads that sort

// Writes the plain requests of the entries that have this plane, and returns how many queries they leave. If
// they leave any, it marks the spans of the others.
KM_DEVICE int list_plain_requests(const km_attention_params &p, const Plane &plane) {
    struct List {
        u32 scratch[THREADS / KM_WARP]; // for reductions
        u32 count, queries;
        km_request requests[KM_MOST_PLAIN_REQUESTS];
    } &list = *reinterpret_cast<List *>(shared_memory());
    const u32 room = p.mask.requests_per_entry;
    if (threadIdx.x == 0)
        list.count = list.queries = 0;
    if (threadIdx.x < room)
        list.requests[threadIdx.x] = {};
    // Runs this long cannot be too many.
    find_runs(plane, plane.queries / (room + 1) + 1, [&](const km_request &request) {
        list.requests[fetch_add(&list.count, 1)] = request;
        fetch_add(&list.queries, request.queries);
    });
    sync_block();

    for (u32 i = threadIdx.x; i < p.batch / p.mask.batch * room; i += THREADS)
        p.mask.plain_requests[blockIdx.x * room + i] = list.requests[i % room];
    const int left = plane.queries - list.queries;
    for (const km_request *request = list.requests; left && request < list.requests + list.count; request++)
        for (int query = threadIdx.x; query < request->queries; query += THREADS)
            plane.spans[request->first_token + query].kind = KM_SPAN_REQUESTED;
    sync_block();
    return left;
}

// Lists the queries that are in no plain request, by phase.
KM_DEVICE void sort_by_phase(const Plane &plane, int *order) {
    const u32 queries = plane.queries, share = (queries + SORTERS - 1) / SORTERS, begin = threadIdx.x * share;
    const bool sorts = threadIdx.x < SORTERS;
    const auto for_each_own_query = [&](auto visit) {
#pragma unroll 4
        for (u32 query = begin; sorts && query < begin + share && query < queries; query++) {
            const km_key_span span = plane.spans[query];
            if (span.kind != KM_SPAN_REQUESTED)
                visit(query, u32(span.first) % KM_MASK_PHASES);
        }
    };
    // Of each phase: a count for each sorter, and then their total.
    u32(*counts)[SORTERS + 1] = reinterpret_cast<u32(*)[SORTERS + 1]>(shared_memory());
    for (int phase = 0; sorts && phase < KM_MASK_PHASES; phase++)
        counts[phase][threadIdx.x] = 0;
    for_each_own_query([&](int, int phase) { counts[phase][threadIdx.x]++; });
    sync_block();

    // The counts become each sorter's first place in each phase.
    if (threadIdx.x < KM_MASK_PHASES) {
        u32 total = 0;
#pragma unroll 16
        for (int sorter = 0; sorter < SORTERS; sorter++) {
            const u32 count = counts[threadIdx.x][sorter];
            counts[threadIdx.x][sorter] = total;
            total += count;
        }
        counts[threadIdx.x][SORTERS] = total;
    }
    sync_block();
    for (u32 phase = 0, earlier = 0; sorts && phase < KM_MASK_PHASES; earlier += counts[phase++][SORTERS])
        counts[phase][threadIdx.x] += earlier;
    for_each_own_query([&](int query, int phase) { order[counts[phase][threadIdx.x]++] = query; });
}

KM_KERNEL(THREADS, 1) attention_order(KM_PARAMS(km_attention_params) p) {
    const i64 first_span = i64(blockIdx.x) * p.mask.queries;
    const Plane plane = {p.mask.spans + first_span, p.mask.queries};
    wait_for_previous_kernel();
    release_next_kernel();

    const int masked_queries = p.mask.plain_requests ? list_plain_requests(p, plane) : plane.queries;
    if (masked_queries > 0)
        sort_by_phase(plane, p.mask.order + first_span);
    for (int i = threadIdx.x; p.mask.masked_requests && i < p.batch / p.mask.batch; i += THREADS)
        p.mask.masked_requests[blockIdx.x + i] = {0, masked_queries, 0, 0, 0};
}
