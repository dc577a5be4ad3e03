// Divides the queries of one plane of the mask between the kernels, and orders those of the masked kernel.
// Neither choice changes a bit.
//
// A mask that only pads a sequence, causal or not, says no more than a km_request can. The queries for which
// that is so go to the kernels that take no mask, which are faster and can split a long decode.
//
// The other queries can share matrix instructions if they have the same *phase*: their first visible key
// modulo KM_MASK_PHASES. A stable counting sort brings those together.
#include "attention/keys/requests.cuh"
#include "attention/mask/reduce.cuh"

constexpr int INT_LIMIT = 0x7fffffff;

struct Plane {
    const km_key_span *spans;
    int queries;

    // Calls visit(query, span) for this thread's share of the queries, which is a run of them.
    template <typename Visit> KM_METHOD void walk(Visit visit) const {
        const u32 share = (u32(queries) + THREADS - 1) / THREADS, begin = threadIdx.x * share;
        const u32 end = begin + share < u32(queries) ? begin + share : queries;
#pragma unroll 4
        for (u32 query = begin; query < end; query++)
            visit(int(query), km_key_span(spans[query]));
    }
};

// Whether the request gives the query just the keys that its span does.
KM_DEVICE bool serves(const km_attention_params &p, const km_request &request, int query, km_key_span span) {
    const int own = query - request.first_token;
    if (span.kind != KM_SPAN_PLAIN || own < 0 || own >= request.queries)
        return false;
    const int keys = visible_keys(p, request, own, own).end;
    return keys == span.end - span.first && (keys == 0 || span.first == request.first_key);
}

// A request with the keys of the last query that sees some without a hole or a bias. It takes the least run
// of queries that has all those which it serves, or none if it would get most of that run wrong.
KM_DEVICE km_request plain_request(const km_attention_params &p, const Plane &plane) {
    const auto is_plain = [](km_key_span span) { return span.kind == KM_SPAN_PLAIN && span.end > 0; };
    int last = -1;
    plane.walk([&](int query, km_key_span span) { last = is_plain(span) ? query : last; });
    last = block_max(last);
    const km_key_span keys = last < 0 ? km_key_span{} : plane.spans[last];

    int first_position = -plane.queries;
    plane.walk([&](int query, km_key_span span) {
        if (is_plain(span) && span.first == keys.first)
            first_position = greater(first_position, span.end - span.first - 1 - query);
    });
    const km_request all = {0, plane.queries, keys.first, keys.end - keys.first, block_max(first_position)};

    int first = INT_LIMIT, end = 0, served = 0;
    plane.walk([&](int query, km_key_span span) {
        if (serves(p, all, query, span))
            first = lesser(first, query), end = query + 1, served++;
    });
    first = block_min(first), end = block_max(end), served = block_sum(served);
    if (served == 0 || served < (end - first) / 2)
        return {};
    return {first, end - first, all.first_key, all.keys, all.first_position + first};
}

// Lists the queries that `plain` does not serve, by phase, and returns how many there are.
KM_DEVICE int sort_by_phase(const km_attention_params &p, const Plane &plane, const km_request &plain,
                            int *order) {
    const auto for_each_query = [&](auto visit) {
        plane.walk([&](int query, km_key_span span) {
            if (!serves(p, plain, query, span))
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

    km_request plain = p.mask.plain_requests ? plain_request(p, plane) : km_request{};
    km_request masked = p.bounds;
    if (p.mask.order) {
        masked.queries = sort_by_phase(p, plane, plain, p.mask.order + first_span);
    } else { // the one span is that of every query
        plain.queries *= p.bounds.queries;
        masked.queries -= plain.queries;
    }
    if (!p.mask.plain_requests)
        return;
    const u32 entries = p.batch / p.mask.batch; // that share this plane
    for (u32 entry = blockIdx.x + threadIdx.x; entry < blockIdx.x + entries; entry += THREADS) {
        p.mask.plain_requests[entry] = plain;
        p.mask.masked_requests[entry] = masked;
    }
}
