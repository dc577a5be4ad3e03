// Packs a 4-bit weight from a checkpoint's codes and scales. A block writes one octet.
#pragma once

KM_CONSTANT(B_FORMAT); // a kmint_weight_format
#define B_DTYPE BF16   // packing copies a scale's bits, so any will do

#include "gemm/formats/packed.cuh"

KM_KERNEL(KM_PACK_THREADS, 1) kmint_pack_weight_kernel(KM_PARAMS(km_pack_params) p) {
    const int expert = blockIdx.x / p.octets, octet = blockIdx.x % p.octets;
    u8 *out = address<u8>(p.out, expert, octet, 0);
    const int code_words = code_bytes(p.k) / 4;
    const auto scale_of = [&](int n, int k) {
        return *address<const Codes::GivenScale>(p.scales, expert, n, group_offset(k) / B_GROUP_BYTES);
    };

    for (int i = threadIdx.x; i < code_words; i += KM_PACK_THREADS) {
        const int quad = i % 4, row = i / 4 % 8, word = i / 32, n = octet * 8 + row;
        u32 bits = 0;
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            const int k = 32 * word + 8 * pair + 2 * quad;
            if (n < p.n && k < p.k)
                bits |= Codes::pack_pair(*address<const u8>(p.codes, expert, n, k / 2), pair, scale_of(n, k));
        }
        *reinterpret_cast<u32 *>(out + code_offset(row, quad, word)) = bits;
    }

    u8 *scales = out + code_bytes(p.k);
    for (int i = threadIdx.x; i < p.octet_bytes - code_bytes(p.k); i += KM_PACK_THREADS)
        scales[i] = 0;
    sync_block();
    const int groups = group_offset(p.k - 1) / B_GROUP_BYTES + 1;
    for (int i = threadIdx.x; i < groups * 8; i += KM_PACK_THREADS) {
        const int row = i % 8, group = i / 8, n = octet * 8 + row, which = group % Codes::INTERLEAVED;
        if (n < p.n)
            Codes::write_scale(scales + (group - which) * B_GROUP_BYTES, row, which,
                               scale_of(n, group * B_GROUP),
                               p.zeros.data ? *address<const u8>(p.zeros, expert, n, group) : 0);
    }
}
