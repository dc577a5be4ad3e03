// Finds the runs of queries for which a mask says no more than a km_request can: it only pads their sequence,
// causal or not, or parts it from the others that are packed with it.
#pragma once

#include "attention/mask/reduce.cuh"

// The spans of one entry and head of the mask.
struct Plane {
    km_key_span *spans;
    int queries;

    // Before the first query and after the last lie spans that join no run.
    KM_METHOD km_key_span span_of(int query) const {
        const km_key_span &span = spans[clamped(query, 0, queries - 1)];
        const bool exists = query >= 0 && query < queries;
        return {span.first, exists ? span.end : 0, 0.0f, exists ? span.kind : KM_SPAN_HOLES};
    }
};

// A run has queries that see nothing, then some that each see one key more, then some that see no more. The
// spans are those of three successive queries.
KM_DEVICE bool starts_run(km_key_span earlier, km_key_span last, km_key_span own) {
    if (last.kind != KM_SPAN_PLAIN || own.kind != KM_SPAN_PLAIN)
        return true;
    if (last.end == 0)
        return own.end - own.first > 1;
    return own.first != last.first || own.end < last.end || own.end > last.end + (earlier.end != last.end);
}

// Calls visit(request), in some thread, for each run of at least `least` queries.
template <typename Visit> KM_DEVICE void find_runs(const Plane &plane, int least, Visit visit) {
    RunningMax run_starts, sight_starts;
    for (int base = 0; base < plane.queries; base += THREADS) {
        const int query = base + threadIdx.x;
        const km_key_span earlier = plane.span_of(query - 2), last = plane.span_of(query - 1);
        const km_key_span own = plane.span_of(query), next = plane.span_of(query + 1);
        const bool starts = starts_run(earlier, last, own);
        // The run's first query, and its first that sees a key if this one does.
        const int first = run_starts.add(starts ? query : 0);
        const int first_seeing = sight_starts.add(starts || last.end == 0 ? query : 0);
        if (own.kind != KM_SPAN_PLAIN || query + 1 - first < least || !starts_run(last, own, next))
            continue;
        const km_key_span fewest = plane.span_of(first_seeing);
        visit(km_request{first, query + 1 - first, own.first, own.end - own.first,
                         fewest.end - fewest.first - 1 - (first_seeing - first)});
    }
}
