// Finds the runs of queries for which a mask says no more than a km_request can: it only pads their sequence,
// causal or not, or parts it from the others that are packed with it.
#pragma once

#include "attention/keys/requests.cuh"
#include "attention/mask/reduce.cuh"

// The spans of one entry and head of the mask.
struct Plane {
    km_key_span *spans;
    int queries;

    // Calls visit(query) for this thread's share of the queries. Later threads have later ones.
    template <typename Visit> KM_METHOD void walk(Visit visit) const {
        const u32 share = (u32(queries) + THREADS - 1) / THREADS, begin = threadIdx.x * share;
        const u32 end = begin + share < u32(queries) ? begin + share : queries;
#pragma unroll 4
        for (u32 query = begin; query < end; query++)
            visit(int(query));
    }

    // Before the first query and after the last lie spans that join no run.
    KM_METHOD km_key_span span_of(int query) const {
        if (query < 0 || query >= queries)
            return {0, 0, 0.0f, KM_SPAN_HOLES};
        return spans[query];
    }

    // A run has queries that see nothing, then some that each see one key more, then some that see no more.
    KM_METHOD bool starts_run(int query) const {
        const km_key_span earlier = span_of(query - 2), last = span_of(query - 1), own = span_of(query);
        if (last.kind != KM_SPAN_PLAIN || own.kind != KM_SPAN_PLAIN)
            return true;
        if (last.end == 0)
            return own.end - own.first > 1;
        return own.first != last.first || own.end < last.end ||
               own.end > last.end + (earlier.end != last.end);
    }
};

// What is known of a run, up to some query of it.
struct Run {
    int first = 0;
    int first_seeing = 0; // its first query that sees a key, if this one does

    KM_METHOD void advance(const Plane &plane, int query) {
        first = plane.starts_run(query) ? query : first;
        first_seeing = first == query || plane.span_of(query - 1).end == 0 ? query : first_seeing;
    }

    KM_METHOD km_request request_up_to(const Plane &plane, int last) const {
        const km_key_span keys = plane.spans[last], fewest = plane.spans[first_seeing];
        return {first, last + 1 - first, keys.first, keys.end - keys.first,
                fewest.end - fewest.first - 1 - (first_seeing - first)};
    }
};

// Calls visit(request), in some thread, for each run of at least `least` queries.
template <typename Visit> KM_DEVICE void find_runs(const Plane &plane, int least, Visit visit) {
    Run run;
    plane.walk([&](int query) { run.advance(plane, query); });
    run = {max_of_earlier_threads(run.first), max_of_earlier_threads(run.first_seeing)};
    plane.walk([&](int query) {
        run.advance(plane, query);
        if (query + 1 - run.first >= least && plane.spans[query].kind == KM_SPAN_PLAIN &&
            plane.starts_run(query + 1))
            visit(run.request_up_to(plane, query));
    });
}
