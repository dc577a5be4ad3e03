// Divides the queries of one plane of the mask between the kernels, and orders those of the masked kernel.
// Neither choice changes a bit.
//
// Long runs of queries that need no mask (attention/mask/runs.cuh) become requests for the kernels that take
// none, which are faster and can split a long decode.
//
// The other queries can share matrix instructions if they have the same *phase*: their first visible key
// modulo KM_MASK_PHASES. A stable counting sort brings those together.
#include "attention/mask/runs.cuh"

// Writes the plain requests of the entries that have this plane, and marks their queries' spans.
KM_DEVICE void list_plain_requests(const km_attention_params &p, const Plane &plane) {
    struct List {
        u32 scratch[THREADS / KM_WARP], count; // the first is for reductions
        km_request requests[KM_MOST_PLAIN_REQUESTS];
    } &list = *reinterpret_cast<List *>(shared_memory());
    const u32 room = p.mask.requests_per_entry;
    if (threadIdx.x == 0)
        list.count = 0;
    if (threadIdx.x < room)
        list.requests[threadIdx.x] = {};
    // Runs this long cannot be too many.
    find_runs(plane, plane.queries / (room + 1) + 1,
              [&](const km_request &request) { list.requests[fetch_add(&list.count, 1)] = request; });
    sync_block();

    for (const km_request *request = list.requests; request < list.requests + list.count; request++)
        for (int query = threadIdx.x; query < request->queries; query += THREADS)
            plane.spans[request->first_token + query].kind = KM_SPAN_REQUESTED;
    for (u32 i = threadIdx.x; i < p.batch / p.mask.batch * room; i += THREADS) {
        km_request &request = p.mask.plain_requests[blockIdx.x * room + i];
        request = list.requests[i % room];
        request.queries *= p.bounds.queries / plane.queries; // one span may be that of every query
    }
    sync_block();
}

// Lists the queries that are in no plain request, by phase, and returns how many there are.
KM_DEVICE int sort_by_phase(const Plane &plane, int *order) {
    const auto for_each_query = [&](auto visit) {
        plane.walk([&](int query) {
            const km_key_span span = plane.spans[query];
            if (span.kind != KM_SPAN_REQUESTED)
                visit(query, u32(span.first) % KM_MASK_PHASES);
        });
    };
    // Of each phase: a count for each thread, and then their total.
    u32(*counts)[THREADS + 1] = reinterpret_cast<u32(*)[THREADS + 1]>(shared_memory());
    for (int phase = 0; phase < KM_MASK_PHASES; phase++)
        counts[phase][threadIdx.x] = 0;
    bool any = false;
    for_each_query([&](int, int phase) { counts[phase][threadIdx.x]++, any = true; });
    if (!count_block(any))
        return 0;

    // The counts become each thread's first place in each phase.
    if (threadIdx.x < KM_MASK_PHASES) {
        u32 total = 0;
#pragma unroll 16
        for (int thread = 0; thread < THREADS; thread++) {
            const u32 count = counts[threadIdx.x][thread];
            counts[threadIdx.x][thread] = total;
            total += count;
        }
        counts[threadIdx.x][THREADS] = total;
    }
    sync_block();
    u32 listed = 0;
    for (int phase = 0; phase < KM_MASK_PHASES; listed += counts[phase++][THREADS])
        counts[phase][threadIdx.x] += listed;
    for_each_query([&](int query, int phase) { order[counts[phase][threadIdx.x]++] = query; });
    return listed;
}

KM_KERNEL(THREADS, 1) attention_order(KM_PARAMS(km_attention_params) p) {
    const i64 first_span = i64(blockIdx.x) * p.mask.queries;
    const Plane plane = {p.mask.spans + first_span, p.mask.queries};
    wait_for_previous_kernel();
    release_next_kernel();

    if (p.mask.plain_requests)
        list_plain_requests(p, plane);
    int masked_queries = p.bounds.queries;
    if (p.mask.order)
        masked_queries = sort_by_phase(plane, p.mask.order + first_span);
    else if (plane.spans[0].kind == KM_SPAN_REQUESTED)
        masked_queries = 0;
    for (int i = threadIdx.x; p.mask.masked_requests && i < p.batch / p.mask.batch; i += THREADS)
        p.mask.masked_requests[blockIdx.x + i] = {0, masked_queries, 0, p.bounds.keys,
                                                  p.bounds.first_position};
}
