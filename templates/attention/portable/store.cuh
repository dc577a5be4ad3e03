// Writes finished rows, straight from the registers.
#pragma once

#include "attention/portable/layout.cuh"

KM_DEVICE bool all_finite(const Outputs &outputs) {
    float zero = 0.0f; // turns to NaN at the first that is not
#pragma unroll
    for (int fragment = 0; fragment < VALUE_FRAGMENTS; fragment++)
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            zero = fma_rn(outputs[fragment][i], 0.0f, zero);
    return zero == 0.0f;
}

template <typename Math>
KM_DEVICE void store_row(const km_attention_params &p, const km_attention_row &row, const Outputs &outputs) {
    // Items 0 and 1 of a fragment are adjacent columns, and so are 2 and 3. A word holds such a pair of F16
    // or BF16, or one F32.
    constexpr int PER_WORD = sizeof(u32) / sizeof(Element);
    u32 words[VALUE_FRAGMENTS][ITEMS / PER_WORD];
    const auto for_each = [](int step, auto visit) {
#pragma unroll
        for (int fragment = 0; fragment < VALUE_FRAGMENTS; fragment++)
#pragma unroll
            for (int i = 0; i < ITEMS; i += step)
                visit(fragment, i);
    };
    for_each(PER_WORD, [&](int fragment, int i) {
        const float *items = outputs[fragment] + i;
        if constexpr (IN_DTYPE == F32)
            words[fragment][i] = float_bits(items[0]);
        else
            words[fragment][i / 2] = narrow_pair<IN_DTYPE>(items[0], items[1]);
    });

    Element *out = static_cast<Element *>(row.out);
    const int first_column = fresh(warp_first_column() + Math::column_of(0));
    const auto column_of = [&](int fragment, int i) {
        return first_column + (fragment * FRAGMENT + Math::column_of(i) - Math::column_of(0));
    };
    const auto exists = [](int column) {
        return VALUE_SIZE == Values::FILLED_COLUMNS || column < VALUE_SIZE;
    };
    if (p.out_aligned) {
        for_each(PER_WORD, [&](int fragment, int i) {
            if (exists(column_of(fragment, i)))
                *reinterpret_cast<u32 *>(out + column_of(fragment, i)) = words[fragment][i / PER_WORD];
        });
    } else {
        for_each(1, [&](int fragment, int i) {
            if (exists(column_of(fragment, i)))
                out[column_of(fragment, i) * p.out.column_stride] =
                    Element(words[fragment][i / PER_WORD] >> i % PER_WORD * 16);
        });
    }
}
