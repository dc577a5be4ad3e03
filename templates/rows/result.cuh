// Writes one of a row's chosen columns.
//
// Constants: SOFTMAX, which asks for probabilities in place of the values themselves.
#pragma once

#include "rows/softmax.cuh"

KM_DEVICE void write_result(const Row &row, u32 place, u64 key, const Softmax &softmax, Mass all) {
    const km_select_params &p = row.params;
    const float value = value_of(key_grade(key));
    *row.output<i64>(p.indices, place) = key_column(key);
    if (SOFTMAX) {
        *row.output<float>(p.values, place) =
            p.log_probabilities ? softmax.log_probability(value, all.peak, logarithm(all.sum))
                                : softmax.probability(value, all);
    } else if (p.values.data) {
        // A key holds neither a zero's sign nor a NaN's payload.
        const bool exact = value > 0.0f || value < 0.0f;
        *row.output<element<IN_DTYPE>>(p.values, place) =
            exact ? narrow<IN_DTYPE>(value) : row.data[key_column(key)];
    }
}
