// An operand's format says how its bytes and scales become the values that are multiplied. It offers:
//
//   DTYPE       the kmint_dtype of those values
//   Element     the bits of one of them
//   BITS        what one of them takes in memory, and bytes(k), what k of them take in a row
//   SCALING     KM_SCALING_*: where its FP32 scales are applied, if it has any
#pragma once

#include "gemm/params.h"

KM_CONSTANT(A_DTYPE);
KM_CONSTANT(A_BITS);
KM_CONSTANT(A_SCALING);
KM_CONSTANT(B_DTYPE); // differs from a's only among the FP8 types
KM_CONSTANT(B_BITS);
KM_CONSTANT(B_SCALING);
KM_CONSTANT(B_FORMAT); // with 4 bits, a kmint_weight_format, which formats/packed.cuh expands to B_DTYPE

template <int VALUE_DTYPE, int STORED_BITS, int SCALE_KIND> struct Format {
    using Element = element<VALUE_DTYPE>;
    static constexpr int DTYPE = VALUE_DTYPE, BITS = STORED_BITS, SCALING = SCALE_KIND;
    static constexpr bool PACKED = BITS == 4;

    static KM_METHOD constexpr int bytes(int k) {
        return PACKED ? k / 2 : k * (BITS / 8);
    }
};

using AFormat = Format<A_DTYPE, A_BITS, A_SCALING>;
using BFormat = Format<B_DTYPE, B_BITS, B_SCALING>;

constexpr bool FP8 = A_BITS == 8;
constexpr bool BLOCK_SCALED = B_SCALING == KM_SCALING_BLOCK; // and then a is too
constexpr bool OUTER_SCALED = A_SCALING == KM_SCALING_OUTER || B_SCALING == KM_SCALING_OUTER;
