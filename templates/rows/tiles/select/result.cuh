// Writes one of a row's chosen columns.
#pragma once

#include "rows/tiles/denominator.cuh"

KM_CONSTANT(SOFTMAX); // whether to write probabilities in place of the values themselves

KM_DEVICE void write_result(const Row &row, u32 rank, u64 key, const Softmax &softmax, ExpSum all) {
    const km_tiles_params &p = row.params;
    const float value = value_of(key_ordinal(key));
    row.write_index(rank, key_column(key));
    if (SOFTMAX && is_greedy(row_temperature(p)) && has_softmax(all)) {
        const float impossible = p.log_probabilities ? value_of(MINUS_INFINITY_ORDINAL) : 0.0f;
        *row.output<float>(p.values, rank) = rank > 0 ? impossible : p.log_probabilities ? 0.0f : 1.0f;
    } else if (SOFTMAX) {
        *row.output<float>(p.values, rank) = p.log_probabilities
                                                 ? softmax.log_probability(value, all.max, logarithm(all.sum))
                                                 : softmax.probability(value, all);
    } else if (p.values.data) {
        // A key holds neither a zero's sign nor a NaN's payload, so those are read again.
        const bool exact = value > 0.0f || value < 0.0f;
        *row.output<element<IN_DTYPE>>(p.values, rank) =
            exact ? narrow<IN_DTYPE>(value) : row.data[key_column(key)];
    }
}
