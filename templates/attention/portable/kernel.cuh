// Attention for any target, layout and mask. A thread block takes items from attention/schedule.cuh, each a
// tile of rows, and walks their keys, which pass with their values through a ring in shared memory.
//
// No key of a block can be weighted until all of them have been scored, so the values follow BLOCK_KEYS
// behind the keys, and the scores wait in a queue of registers meanwhile.
//
// attention/portable/layout.cuh lists the constants. The two products come from a family of instructions in
// attention/portable/math/, which is a struct of:
//   key_of(i), column_of(i)   where a lane's i-th item lies in a fragment of scores, and of sums
//   add_scores                adds the products of the warp's queries and WARP_GROUPS groups of keys
//   add_values                adds one group's weights, times its values, to the sums
#pragma once

#include "attention/portable/load.cuh"
#include "attention/portable/softmax.cuh"
#include "attention/portable/store.cuh"

template <typename Math>
KM_DEVICE void walk_keys(const km_attention_params &p, const Pass &pass, Softmax<Math> &softmax) {
    constexpr int AHEAD = (STAGES - 1) * STAGE_KEYS; // loads lead the scores by this many keys
    const QueueScale scale(fresh_params(p));
    ScoreQueue queue;
    int slot = 0;
    for (int key = pass.first_key() - AHEAD; key < pass.keys.end + BLOCK_KEYS; key += STAGE_KEYS) {
        if (key >= pass.first_key())
            wait_for_loads<(STAGES > 1 ? STAGES - 2 : 0)>();
        sync_block();
        load_stage(p, pass, key + AHEAD, shared().ring[slot]);
        commit_loads();
        if (STAGES == 1) {
            wait_for_loads<0>();
            sync_block();
        }
        slot = slot + 1 == STAGES ? 0 : slot + 1;

        const Stage &stage = shared().ring[slot];
        queue.collect_stage(key - STAGE_KEYS);
        if (key - BLOCK_KEYS >= pass.first_key())
            softmax.add_stage(pass, scale, key - BLOCK_KEYS, queue,
                              stage.values + Values::offset_of(0, warp_first_column()));
        queue.score_stage<Math>(fresh_params(p), pass, scale, key, stage);
    }
}

template <typename Math> KM_DEVICE void attend_rows(const km_attention_params &p) {
    for (Pass pass; pass.plan(); sync_block()) {
        sync_block();
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            if (pass.has_lane_row(r) && sharer_index() == 0 && place_in_quad() == 0)
                lane_row(r).state = DONE;

        Softmax<Math> softmax;
        walk_keys(p, pass, softmax);
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            softmax.finish(r);
            if (!pass.has_lane_row(r))
                continue;
            store_row<Math>(fresh_params(p), lane_row(r), softmax.folded[r], softmax.sums[r]);
            // A weight of zero times a value that is NaN or infinite gives NaN. If the total is not NaN
            // too, such a value may have been a hidden one, so the row is done again alone.
            if (!all_finite(softmax.sums[r]) && softmax.folded[r].total >= 0.0f && !pass.alone)
                lane_row(r).state = ALONE;
        }
    }
}

template <typename Math> KM_DEVICE void attend(const km_attention_params &p) {
    wait_for_previous_kernel();
    release_next_kernel();
    Item item;
    for (Cursor cursor; cursor.schedule.find(fresh_params(p), item_in_round(cursor.round++), item);
         cursor = shared().cursor) {
        list_rows(fresh_params(p), item);
        sync_block();
        if (fresh(threadIdx.x) == 0) {
            shared().cursor = cursor;
            shared().origin = origin_of(fresh_params(p), item);
        }
        load_queries(fresh_params(p), item);
        commit_loads();
        attend_rows<Math>(p);
        sync_block();
    }
}
