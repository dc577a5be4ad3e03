// Sorts a layer's choices by expert, for the grouped products.
//
// A block owns a few experts. It reads all the choices, so it learns by itself how many rows lie ahead of its
// own, and blocks never wait for one another. The order of an expert's rows varies from run to run, which no
// result can show: a row of a product does not depend on its position.
#pragma once

#include "experts/params.h"

constexpr u32 OWN = KM_SORT_EXPERTS_PER_BLOCK, NO_EXPERT = ~0u;
constexpr u32 SPAN = 8; // the adjacent choices that a thread loads together
static_assert(OWN <= 16 && SPAN <= 8, "a word holds four bits for each choice of a span");

struct Counters {
    u32 ahead;         // rows of the experts below this block's
    u32 rows[OWN];     // of each of its own
    u32 next_row[OWN]; // that each of those will fill
};
static_assert(sizeof(Counters) <= KM_SORT_SHARED_BYTES);

// A choice is token * k + slot. Its expert may be any number, and is NO_EXPERT past the last choice.
struct Span {
    u32 experts[SPAN];
};

// Whether the choices are one aligned array of int32, as `route` writes them.
KM_DEVICE bool are_packed(const km_sort_params &p) {
    return !p.experts_are_i64 && p.choice_stride == 1 && p.token_stride == p.k &&
           u64(p.experts) % sizeof(Packet) == 0;
}

KM_DEVICE Span span_at(const km_sort_params &p, bool packed, u32 first) {
    const u32 k = p.k, choices = p.tokens * k;
    Span span;
    if (packed && first + SPAN <= choices) {
        const Packet *packets = reinterpret_cast<const Packet *>(static_cast<const u32 *>(p.experts) + first);
        const Packet low = packets[0], high = packets[1];
#pragma unroll
        for (u32 i = 0; i < SPAN; i++)
            span.experts[i] = i < 4 ? low.word[i % 4] : high.word[i % 4];
        return span;
    }
#pragma unroll
    for (u32 i = 0; i < SPAN; i++)
        span.experts[i] = NO_EXPERT;
    if (first >= choices)
        return span;
    u32 token = first / k, slot = first % k;
#pragma unroll
    for (u32 i = 0; i < SPAN; i++) {
        const i64 at = token * p.token_stride + slot * p.choice_stride;
        if (first + i < choices && p.experts_are_i64) {
            const u64 expert = static_cast<const u64 *>(p.experts)[at];
            span.experts[i] = expert < NO_EXPERT ? u32(expert) : NO_EXPERT;
        } else if (first + i < choices) {
            span.experts[i] = static_cast<const u32 *>(p.experts)[at];
        }
        slot = slot + 1 < k ? slot + 1 : 0;
        token += slot == 0;
    }
    return span;
}

// Calls visit(first choice, span) for this thread's spans, of which `span` is the first. The next one's loads
// are in flight during a visit.
template <typename Visit>
KM_DEVICE void for_each_span(const km_sort_params &p, bool packed, Span span, Visit visit) {
    const u32 choices = p.tokens * p.k, step = p.threads * SPAN;
#pragma unroll 1
    for (u32 first = threadIdx.x * SPAN; first < choices; first += step) {
        const Span next = span_at(p, packed, first + step);
        visit(first, span);
        span = next;
    }
}

// Gives a row to each choice of a span that names one of the `own` experts from `first_expert` on. Few do, so
// a loop over only those makes the warp wait for far fewer atomics than a test of each choice would.
KM_DEVICE void place_span(const km_sort_params &p, Counters &counters, u32 first_expert, u32 own, u32 first,
                          const Span &span) {
    u32 pending = 0, indices = 0; // a bit for each such choice, and four for which expert it names
#pragma unroll
    for (u32 i = 0; i < SPAN; i++) {
        const u32 index = span.experts[i] - first_expert;
        pending |= u32(index < own) << i;
        indices |= index % 16 << 4 * i;
    }
    for (; pending; pending &= pending - 1) {
        const u32 i = count_bits(~pending & (pending - 1)), choice = first + i;
        const u32 row = fetch_add(&counters.next_row[indices >> 4 * i & 15], 1);
        p.token_of_row[row] = choice / p.k;
        p.row_of_choice[choice] = row;
    }
}

// The work of the sort's block-th block.
KM_DEVICE void sort_choices(const km_sort_params &p, u32 block) {
    Counters &counters = *reinterpret_cast<Counters *>(shared_memory());
    const u32 first_expert = block * OWN, from_here = p.expert_count - first_expert;
    const u32 own = from_here < OWN ? from_here : OWN, choices = p.tokens * p.k;
    const bool packed = are_packed(p);
    if (threadIdx.x < sizeof counters / sizeof(u32))
        reinterpret_cast<u32 *>(&counters)[threadIdx.x] = 0;
    sync_block();
    wait_for_previous_kernel();
    release_next_kernel();

    // With few tokens this is a thread's only span, and stays in registers for both passes.
    const Span first_span = span_at(p, packed, threadIdx.x * SPAN);
    u32 ahead = 0;
    for_each_span(p, packed, first_span, [&](u32, const Span &span) {
#pragma unroll
        for (const u32 expert : span.experts) {
            ahead += expert < first_expert;
            if (expert - first_expert < own)
                fetch_add(&counters.rows[expert - first_expert], 1);
        }
    });
#pragma unroll
    for (int distance = 1; distance < KM_WARP; distance *= 2)
        ahead += shuffle_xor(ahead, distance);
    if (threadIdx.x % KM_WARP == 0)
        fetch_add(&counters.ahead, ahead);
    sync_block();

    if (threadIdx.x < own) {
        u32 row = counters.ahead;
#pragma unroll
        for (u32 i = 0; i < OWN; i++)
            row += i < threadIdx.x ? counters.rows[i] : 0;
        counters.next_row[threadIdx.x] = row;
        p.offsets[first_expert + threadIdx.x] = row + counters.rows[threadIdx.x];
    }
    sync_block();

    for_each_span(p, packed, first_span, [&](u32 first, const Span &span) {
        place_span(p, counters, first_expert, own, first, span);
        if (block == 0) {
#pragma unroll
            for (u32 i = 0; i < SPAN; i++)
                if (span.experts[i] >= u32(p.expert_count) && first + i < choices)
                    p.row_of_choice[first + i] = -1;
        }
    });
}
