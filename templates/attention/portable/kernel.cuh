// Fused attention. A block takes a tile of rows, each one query of one head, and walks their keys, which pass
// with their values through a ring in shared memory. Scores never leave the block.
//
// attention/portable/layout.cuh lists the constants, and attention/softmax.cuh gives the arithmetic. The two
// products come from a family of instructions in attention/portable/math/, which is a struct of:
//   key_of(i), column_of(i)   where a lane's i-th item lies in a fragment of scores, and of sums
//   add_scores                adds the products of the warp's queries and WARP_GROUPS groups of keys
//   add_values                adds one group's weights, times its values, to the sums and to the total
#pragma once

#include "attention/portable/load.cuh"
#include "attention/portable/softmax.cuh"
#include "attention/portable/store.cuh"

// The logits of this warp's part of the stage whose keys start at `first_key`.
template <typename Math>
KM_DEVICE void score_stage(const km_attention_params &p, const Pass &pass, int first_key, const Stage &stage,
                           Fragments<WARP_GROUPS> &logits) {
    const int own_key = sharer_index() * WARP_GROUPS * FRAGMENT;
    Math::add_scores(logits, shared().queries + Queries::offset_of(warp_first_row(), 0),
                     stage.keys + Keys::offset_of(own_key, 0));
    make_logits<Math>(p, pass, first_key + own_key, logits);
}

#if SHARED_ROWS

// Pairs each of a lane's fragments of logits with its packet in the double buffer. The stage starts at
// `first_key`, and the fragments at its `first_group`.
template <int COUNT, typename Visit>
KM_DEVICE void for_each_packet(int first_key, int first_group, Fragments<COUNT> &logits, Visit visit) {
    auto &buffer = shared().logits[u32(first_key) / TILE_KEYS % 2];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; r++)
#pragma unroll
        for (int group = 0; group < COUNT; group++)
            visit(buffer[first_group + group][r][lane_index()], logits[r][group]);
}

template <typename Math>
KM_DEVICE void attend_stage(const km_attention_params &p, const Pass &pass, int first_key, const Stage &stage,
                            Softmax<Math> &softmax) {
    if (has_role(SCORES) && first_key < pass.keys.end) {
        Fragments<WARP_GROUPS> logits = {};
        score_stage<Math>(p, pass, first_key, stage, logits);
        for_each_packet<WARP_GROUPS>(first_key, sharer_index() * WARP_GROUPS, logits,
                                     [](Packet &packet, float *items) {
                                         packet = {{float_bits(items[0]), float_bits(items[1]),
                                                    float_bits(items[2]), float_bits(items[3])}};
                                     });
    } else if (has_role(SUMS) && first_key > pass.keys.first) {
        Fragments<GROUPS> logits;
        for_each_packet<GROUPS>(first_key - SUMS_LAG, 0, logits, [](Packet packet, float *items) {
#pragma unroll
            for (int i = 0; i < ITEMS; i++)
                items[i] = bits_float(packet.word[i]);
        });
        softmax.add_stage(logits, stage.values + Values::offset_of(0, warp_first_column()));
    }
}

#else

template <typename Math>
KM_DEVICE void attend_stage(const km_attention_params &p, const Pass &pass, int first_key, const Stage &stage,
                            Softmax<Math> &softmax) {
    if (first_key >= pass.any.end || first_key + TILE_KEYS <= pass.any.first)
        return;
    Fragments<GROUPS> logits = {};
    score_stage<Math>(p, pass, first_key, stage, logits);
    softmax.add_stage(logits, stage.values);
}

#endif

template <typename Math>
KM_DEVICE void walk_keys(const km_attention_params &p, const KeyLoader &loader, const Pass &pass,
                         Softmax<Math> &softmax) {
    constexpr int AHEAD = (STAGES - 1) * TILE_KEYS; // loads lead the scores by this many keys
    int slot = 0;
    for (int key = pass.keys.first - AHEAD; key < pass.keys.end + SUMS_LAG; key += TILE_KEYS) {
        const bool started = key >= pass.keys.first;
        if (started) {
            wait_for_loads<(STAGES > 1 ? STAGES - 2 : 0)>();
            sync_block();
        }
        if (has_role(LOADS))
            loader.load(p, pass, key + AHEAD, shared().ring[slot]);
        commit_loads();
        if (STAGES == 1) {
            wait_for_loads<0>();
            sync_block();
        }
        slot = slot + 1 == STAGES ? 0 : slot + 1;
        if (started)
            attend_stage(p, pass, key, shared().ring[slot], softmax);
    }
}

template <typename Math> KM_DEVICE void attend(const km_attention_params &p) {
    const Tile tile = tile_of_block(p);
    wait_for_previous_kernel();
    release_next_kernel();
    list_rows(p, tile);
    sync_block();
    if (has_role(LOADS))
        load_queries(p);
    commit_loads();

    const KeyLoader loader(p, tile);
    for (Pass pass; pass.plan(); sync_block()) {
        sync_block();
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            if (pass.has_lane_row(r))
                lane_row(r).state = DONE;

        Softmax<Math> softmax;
        walk_keys(p, loader, pass, softmax);
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            if (!has_role(SUMS) || !pass.has_lane_row(r))
                continue;
            Outputs outputs;
            softmax.finish(r, outputs);
            store_row<Math>(p, lane_row(r), outputs);
            // A weight of zero times a value that is NaN or infinite gives NaN. If the total is not NaN
            // too, such a value may have been a hidden one, so the row is done again alone.
            if (!all_finite(outputs) && softmax.total(r) >= 0.0f && !pass.alone)
                lane_row(r).state = ALONE;
        }
    }
    wait_for_loads<0>(); // the queries, if no row saw a key
}
