// Top-k in one pass, for a k of at most 256 and at most the block's threads. Each block keeps as candidates
// only the values that reach its running threshold, and then sends its k best to the row's first block.
#pragma once

#include "rows/tiles/select/candidates.cuh"

// A staging buffer in shared memory. A lane whose best value reaches the threshold copies its whole fragment
// here. Few lanes do so in any step, and the block would wait for them if they filtered their own values.
// Instead the buffer is filtered later, by all threads, a vector each.
struct Staging {
    Vector<IN_DTYPE> *vectors;
    u32 *columns; // the first column of each staged fragment
    u32 size;     // in fragments

    // Stages the fragments that may hold a candidate. `ordinal` is the highest among the lane's values. Its
    // column is not known here, so the lane's first and last columns give an upper and a lower bound on its
    // key.
    KM_METHOD void offer(Candidates &candidates, const Row &row, u32 step, const Fragment &fragment,
                         u32 ordinal) {
        const u32 first = row.lane_column(step);
        const u64 upper_bound = first < row.columns ? key_of(ordinal, first) : 0;
        u32 passing = count_block(upper_bound >= candidates.threshold);
        if (passing > candidates.limits.most_passing) {
            // Too many pass in the first step, or in an ascending row. Tighten the threshold first.
            u64 *lower_bounds = candidates.keys + candidates.size;
            lower_bounds[fresh(threadIdx.x)] = key_of(ordinal, first + column_offset(KM_LANE_VALUES - 1));
            sync_block();
            candidates.raise_threshold(lower_bounds, candidates.threads(), candidates.size);
            passing = count_block(upper_bound >= candidates.threshold);
        }
        size += passing;
        if (upper_bound >= candidates.threshold) {
            const u32 slot = fetch_add(&header().staged_count, 1);
            columns[slot] = first;
#pragma unroll
            for (int r = 0; r < VECTORS; r++)
                vectors[slot * VECTORS + r] = fragment.vector[r];
        }
    }

    KM_METHOD void filter_vector(const Candidates &candidates, const Row &row, u32 index) const {
        const Vector<IN_DTYPE> vector = vectors[index];
        const u32 first = columns[index / VECTORS] + column_offset(index % VECTORS * VECTOR_WIDTH);
        u64 keys[VECTOR_WIDTH];
        u32 count = 0;
#pragma unroll
        for (int i = 0; i < VECTOR_WIDTH; i++) {
            keys[i] = first + i < row.columns ? key_of(ordinal_of(vector_value(vector, i)), first + i) : 0;
            count += keys[i] >= candidates.threshold;
        }
        if (count == 0)
            return;
        u64 *to = candidates.reserve(count);
#pragma unroll
        for (const u64 key : keys)
            if (key >= candidates.threshold)
                *to++ = key;
    }

    KM_METHOD void flush(Candidates &candidates, const Row &row) {
        sync_block();
        if (fresh(threadIdx.x) == 0)
            header().staged_count = 0;
#pragma unroll 1
        for (u32 first = 0; first < size * VECTORS; first += candidates.threads()) {
            if (first > 0)
                sync_block(); // every thread has read the candidate count
            const u32 index = first + fresh(threadIdx.x);
            if (index < size * VECTORS)
                filter_vector(candidates, row, index);
            candidates.commit();
            candidates.shrink();
        }
        size = 0;
    }
};

// Sends exactly k keys to the first block: the best candidates, padded with distinct keys below all real
// ones.
KM_DEVICE void send_best(const Candidates &candidates, u64 *gathered) {
    const u32 k = candidates.limits.k;
    const auto send = [&](u32 place, u64 key) {
        if (place < k)
            reduction_send(0, gathered + place * row_blocks() + blockIdx.x, key);
    };
    candidates.rank(candidates.keys, candidates.size, send);
    for (u32 place = candidates.size + threadIdx.x; place < k; place += candidates.threads())
        send(place, key_of(0, place * row_blocks() + blockIdx.x));
}

// Reads the row after Row::start, and calls visit(step, values, the highest ordinal of the lane) for each
// tile. The first block receives k results from each block, and returns candidates that include the row's k
// best. The other blocks must ignore what they return.
template <typename Visit>
KM_DEVICE Candidates running_topk(Row &row, const km_topk_limits &limits, Visit visit) {
    const km_tiles_params &p = row.params;
    Candidates candidates = {p, limits, shared_at<u64>(p.offsets.candidates), 0, 1};
    Staging staging = {shared_at<Vector<IN_DTYPE>>(p.offsets.fragments),
                       shared_at<u32>(p.offsets.staged_columns), 0};
    if (fresh(threadIdx.x) == 0)
        header().candidate_count = header().staged_count = 0;

#pragma unroll 1
    for (u32 step = 0; step < p.steps; step++) {
        const Fragment fragment = row.take(step);
        const Values values(fragment);
        const u32 ordinal = values.max_ordinal();
        if (row.part(step) < row.parts())
            visit(step, values, ordinal);
        staging.offer(candidates, row, step, fragment, ordinal);
        // The buffer has room for its slack plus one fragment for each thread.
        if (staging.size > p.staging_slack || step + 1 == p.steps)
            staging.flush(candidates, row);
    }

    if (row_blocks() > 1) {
        send_best(candidates, shared_at<u64>(p.offsets.gathered));
        if (blockIdx.x == 0) {
            reduction_wait();
            candidates.keys = shared_at<u64>(p.offsets.gathered);
            candidates.size = row_blocks() * limits.k;
            candidates.shrink();
        }
    }
    return candidates;
}
