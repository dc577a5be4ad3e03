// Sorts a layer's choices by expert, for the grouped products.
//
// A block owns a few experts. It reads all the choices, so it learns by itself how many rows lie ahead of its
// own, and blocks never wait for one another. The order of an expert's rows varies from run to run, which no
// result can show: a row of a product does not depend on its position.
#pragma once

#include "experts/params.h"

constexpr u32 OWN = KM_SORT_EXPERTS_PER_BLOCK, NO_EXPERT = ~0u;

struct Counters {
    u32 ahead;       // rows of the experts below this block's
    u32 rows[OWN];   // of each of its own
    u32 placed[OWN]; // of those, so far
};
static_assert(sizeof(Counters) <= KM_SORT_SHARED_BYTES);

KM_DEVICE u32 expert_of(const km_sort_params &p, u32 token, u32 slot) {
    const i64 at = token * p.token_stride + slot * p.choice_stride;
    const i64 expert =
        p.experts_are_i64 ? static_cast<const i64 *>(p.experts)[at] : static_cast<const int *>(p.experts)[at];
    return u64(expert) < u64(p.expert_count) ? u32(expert) : NO_EXPERT;
}

// Calls visit(choice, token, expert) for this thread's choices, with several loads in flight. A choice is
// token * k + slot, and both are stepped along with it, which saves a division for each.
template <typename Visit> KM_DEVICE void for_each_choice(const km_sort_params &p, Visit visit) {
    constexpr int AT_ONCE = 8;
    const u32 k = p.k, choices = p.tokens * k, token_step = p.threads / k, slot_step = p.threads % k;
    u32 token = threadIdx.x / k, slot = threadIdx.x % k;
    for (u32 first = threadIdx.x; first < choices; first += AT_ONCE * p.threads) {
        u32 tokens[AT_ONCE], experts[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            tokens[i] = token;
            experts[i] = first + i * p.threads < choices ? expert_of(p, token, slot) : NO_EXPERT;
            slot += slot_step;
            token += token_step + (slot >= k);
            slot -= slot >= k ? k : 0;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * p.threads < choices)
                visit(first + i * p.threads, tokens[i], experts[i]);
    }
}

// The work of the sort's block-th block.
KM_DEVICE void sort_choices(const km_sort_params &p, u32 block) {
    Counters &counters = *reinterpret_cast<Counters *>(shared_memory());
    const u32 first_expert = block * OWN;
    if (threadIdx.x < sizeof counters / sizeof(u32))
        reinterpret_cast<u32 *>(&counters)[threadIdx.x] = 0;
    sync_block();
    wait_for_previous_kernel();
    release_next_kernel();

    u32 ahead = 0;
    for_each_choice(p, [&](u32, u32, u32 expert) {
        ahead += expert < first_expert;
        if (expert - first_expert < OWN)
            fetch_add(&counters.rows[expert - first_expert], 1);
    });
#pragma unroll
    for (int distance = 1; distance < KM_WARP; distance *= 2)
        ahead += shuffle_xor(ahead, distance);
    if (threadIdx.x % KM_WARP == 0)
        fetch_add(&counters.ahead, ahead);
    sync_block();

    const auto first_row = [&](u32 own) {
        u32 row = counters.ahead;
#pragma unroll
        for (u32 i = 0; i < OWN; i++)
            row += i < own ? counters.rows[i] : 0;
        return row;
    };
    if (threadIdx.x < OWN && first_expert + threadIdx.x < p.expert_count)
        p.offsets[first_expert + threadIdx.x] = first_row(threadIdx.x + 1);
    for_each_choice(p, [&](u32 choice, u32 token, u32 expert) {
        if (expert - first_expert < OWN) {
            const u32 row =
                first_row(expert - first_expert) + fetch_add(&counters.placed[expert - first_expert], 1);
            p.token_of_row[row] = token;
            p.row_of_choice[choice] = row;
        } else if (expert == NO_EXPERT && block == 0) {
            p.row_of_choice[choice] = -1;
        }
    });
}
