// A packed 4-bit b: where its codes lie, and which format says what they mean.
//
// A word holds eight codes of one row, as four pairs of neighbours in K. They are those that one lane of
// mma.sync or wgmma takes for two instructions, so a lane expands its own operand in registers. A format
// offers:
//
//   INTERLEAVED                       how many of an octet's groups share their bytes
//   Scale                             what expand needs of a scale
//   read_scale(groups, row, which)    a row's, for the which-th of such groups
//   expand(word, pair, scale)         the pair as two values of B_DTYPE. This is the format's definition
//
// and, to pack a weight:
//
//   GivenScale                        a scale as checkpoints hold it
//   pack_pair(byte, pair, scale)      the bits of the word for a byte of a checkpoint's codes
//   write_scale(groups, row, which, scale, zero)
#pragma once

#include "gemm/formats/packed.h"
#include "primitives/pairs.cuh"

KM_CONSTANT(B_GROUP);       // the elements of K that share a scale; 0 for all
KM_CONSTANT(B_GROUP_BYTES); // what the scales of one group take in an octet

#if B_FORMAT == KM_FORMAT_MXFP4
#include "gemm/formats/mxfp4.cuh"
#elif B_FORMAT == KM_FORMAT_NVFP4
#include "gemm/formats/nvfp4.cuh"
#else
#include "gemm/formats/int4.cuh"
#endif

// The offset, in an octet's codes, of the word with k = 32 * word + 8 * pair + 2 * quad + {0, 1}. The last
// four rows swap places in twos, so that four adjacent rows and four alternate ones both cover all banks.
KM_DEVICE constexpr u32 code_offset(u32 row, u32 quad, u32 word) {
    return word / 2 * KM_CODE_BLOCK_BYTES + (row ^ row >> 2) * 32 + quad * 8 + word % 2 * 4;
}

// The bytes of an octet's codes for the first k of K, which is where its scales begin if that is all of K.
KM_DEVICE constexpr int code_bytes(int k) {
    return (u32(k) + KM_CODE_BLOCK_K - 1) / KM_CODE_BLOCK_K * KM_CODE_BLOCK_BYTES;
}

// The offset, in an octet's scales, of the group that holds k.
KM_DEVICE constexpr int group_offset(u32 k) {
    return B_GROUP ? k / (B_GROUP ? B_GROUP : 1) * B_GROUP_BYTES : 0;
}
