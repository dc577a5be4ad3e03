// Writes finished rows, or their partial results, straight from the registers.
#pragma once

#include "attention/portable/load.cuh"

KM_DEVICE bool all_finite(const RowSums &sums) {
    float zero = 0.0f; // turns to NaN at the first that is not
    for_each_item<VALUE_FRAGMENTS>(
        [&](int fragment, int i) { zero = fma_rn(sums[fragment][i], 0.0f, zero); });
    return zero == 0.0f;
}

// Calls visit(column, low, high) for each of a lane's pairs of adjacent columns whose first one exists.
template <typename Math, typename Visit> KM_DEVICE void for_each_pair(const RowSums &sums, Visit visit) {
    const int first_column = fresh(warp_first_column() + Math::column_of(0));
    for_each_item<VALUE_FRAGMENTS>([&](int fragment, int i) {
        const int column = first_column + (fragment * FRAGMENT + Math::column_of(i) - Math::column_of(0));
        if (i % 2 == 0 && (VALUE_SIZE == Values::FILLED_COLUMNS || column < VALUE_SIZE))
            visit(column, sums[fragment][i], sums[fragment][i | 1]);
    });
}

template <typename Math>
KM_DEVICE void store_partial_row(const km_attention_params &p, u32 partial_row, const FoldedSoftmax &softmax,
                                 const RowSums &sums) {
    const auto store_pair = [](float *to, float low, float high) {
        *reinterpret_cast<u64 *>(to) = float_bits(low) | u64(float_bits(high)) << 32;
    };
    float *row = p.partial_sums + u64(partial_row) * KM_PARTIAL_PITCH(VALUE_SIZE);
    for_each_pair<Math>(sums,
                        [&](int column, float low, float high) { store_pair(row + column, low, high); });
    if (sharer_index() == 0 && place_in_quad() == 0)
        store_pair(p.partial_states + 2 * partial_row, softmax.reference, softmax.total);
}

template <typename Math>
KM_DEVICE void store_row(const km_attention_params &p, const km_attention_row &row,
                         const FoldedSoftmax &softmax, const RowSums &sums) {
    if (!HAS_MASK && row.partial_row != NOT_SPLIT) {
        store_partial_row<Math>(p, row.partial_row, softmax, sums);
        return;
    }
    if (!HAS_MASK && p.log_sums.data && sharer_index() == 0 && place_in_quad() == 0)
        *row.log_sum = softmax.log_sum(p, row.head);
    const float factor = softmax.output_factor(p, row.head);
    Element *out = static_cast<Element *>(row.out);
    if (IN_DTYPE != F32 && has_aligned_runs<IN_DTYPE, 2>(p.out, VALUE_SIZE)) {
        for_each_pair<Math>(sums, [&](int column, float low, float high) {
            if constexpr (IN_DTYPE != F32)
                *reinterpret_cast<u32 *>(out + column) =
                    narrow_pair<IN_DTYPE>(output_of(low, factor), output_of(high, factor));
        });
        return;
    }
    for_each_pair<Math>(sums, [&](int column, float low, float high) {
        Element *at = out + column * p.out.column_stride;
        *at = narrow<IN_DTYPE>(output_of(low, factor));
        if (VALUE_SIZE % 2 == 0 || column + 1 < VALUE_SIZE)
            at[p.out.column_stride] = narrow<IN_DTYPE>(output_of(high, factor));
    });
}
