// Writes a finished item's rows from a consumer's registers: outputs, or partial results if it is split.
#pragma once

#include "attention/hopper/sums.cuh"

// A value that is not finite reaches every row of the tile, seen or not, so one row is enough to look at.
KM_DEVICE void mark_if_suspect(const PlannedItem &item, const Sums &sums) {
    float zeros[4] = {};
#pragma unroll
    for (int i = 0; i < THREAD_SUMS; i++)
        zeros[i % 4] = fma_rn(sums.at[accumulator_of(0, i)], 0.0f, zeros[i % 4]);
    if (add_rn(add_rn(zeros[0], zeros[1]), add_rn(zeros[2], zeros[3])) != 0.0f)
        atomicOr(&suspect_rounds(), item.suspect_bit);
}

KM_DEVICE void store_partial_row(const km_attention_params &p, const Sums &sums, int r, u32 partial_row,
                                 int first_column) {
    const int column = first_column + threadIdx.x % 4 * LANE_DISTANCE;
    float2 *to =
        reinterpret_cast<float2 *>(p.partial_sums + partial_row * KM_PARTIAL_PITCH(VALUE_SIZE) + column);
#pragma unroll
    for (int i = 0; i < THREAD_SUMS; i += 2)
        to[i / 4 * 8 + i % 4 / 2 * PAIR_DISTANCE / 2] = {sums.at[accumulator_of(r, i)],
                                                         sums.at[accumulator_of(r, i + 1)]};
    if (column == 0)
        reinterpret_cast<float2 *>(p.partial_states)[partial_row] = {sums.folded_rows[r].reference,
                                                                     sums.folded_rows[r].total};
}

// A predicated store of 8 bytes, where the compiler would branch.
KM_DEVICE void store_global_pair(void *to, u32 low, u32 high, bool writes) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(to),
                 "r"(low), "r"(high), "r"(u32(writes)));
}

// A row's four lanes write a whole sector of 32 bytes at a time. For that, neighbours trade pairs that lie
// apart.
KM_DEVICE void store_output_row(const Sums &sums, int r, float factor, u16 *out, int first_column,
                                bool exists) {
    const bool is_odd = threadIdx.x % 2;
    const int column =
        first_column + (KEEPS_CODES ? threadIdx.x % 4 * 4 : is_odd * 8 + threadIdx.x % 4 / 2 * 4);
    const auto pair = [&](int i) {
        return narrow_pair<IN_DTYPE>(output_of(sums.at[accumulator_of(r, i)], factor),
                                     output_of(sums.at[accumulator_of(r, i + 1)], factor));
    };
    out += column;
    asm volatile("" : "+l"(out)); // keeps the compiler from recomputing it for every store
#pragma unroll
    for (int i = 0; i < THREAD_SUMS; i += 4) {
        u32 low = pair(i), high = pair(i + 2);
        if constexpr (!KEEPS_CODES) {
            const u32 traded = shuffle_xor(is_odd ? low : high, 1);
            low = is_odd ? traded : low;
            high = is_odd ? high : traded;
        }
        store_global_pair(out + i * 4, low, high,
                          exists && (VALUE_SIZE % 64 == 0 || column + i * 4 < VALUE_SIZE));
    }
}

// Call this once the item's last segment is closed.
KM_DEVICE void finish_item(const km_attention_params &p, const PlannedItem &item, int first_column,
                           const Sums &sums) {
    if (item.suspect_bit)
        mark_if_suspect(item, sums);
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r++) {
        const int row = item.first_row + tile_row(r);
        const QueryAndHead own = query_and_head(p, item.key_head, row);
        const bool exists = row < item.end_row;
        if (item.partial_row == NOT_SPLIT)
            store_output_row(
                sums, r, sums.folded_rows[r].output_factor(p, own.head),
                row_in<u16>(p.out, item.request_index, own.head, item.request.first_token + own.query),
                first_column, exists);
        else if (exists)
            store_partial_row(p, sums, r, item.partial_row + own.query * p.heads + own.head, first_column);
        if (p.log_sums.data && exists && item.partial_row == NOT_SPLIT && first_column + threadIdx.x % 4 == 0)
            *row_in<float>(p.log_sums, item.request_index, own.head, item.request.first_token + own.query) =
                sums.folded_rows[r].log_sum(p, own.head);
    }
    __syncwarp(); // or ptxas takes the whole main loop for divergent
}
