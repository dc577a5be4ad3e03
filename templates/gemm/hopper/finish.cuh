// Scaling a tile's sums and adding the bias.
#pragma once

#include "gemm/hopper/multiply.cuh"

// A tile's outer scales and bias. They are requested before the walk along K, which hides their latency. A
// thread holds those of its own rows of P, and fetches a share of those along Q for its warpgroup.
struct Finisher {
    static constexpr int SHARE = (TILE_Q + 127) / 128;
    float p_scale[MMAS][2], q_scale[SHARE], p_bias[MMAS][2];
    u32 p_bias_bits[MMAS][2], q_bias_bits[SHARE];
    Place place;

    static KM_METHOD float scale_at(const km_gemm_params &p, const Corner &corner, bool of_b, int offset) {
        if constexpr (!OUTER)
            return 1.0f;
        return of_b ? column_scale(p, corner.batch, corner.n + offset)
                    : row_scale(p, corner.batch, corner.m + offset);
    }

    KM_METHOD Finisher(const km_gemm_params &p, const Corner &corner, Place where) : place(where) {
#pragma unroll
        for (int i = 0; i < MMAS * 2; i++) {
            const int row = place.row(i / 2, i % 2);
            p_scale[i / 2][i % 2] = scale_at(p, corner, SWAP, row);
            p_bias_bits[i / 2][i % 2] = SWAP ? load_bias_bits(p, corner.n + row) : 0;
        }
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            const int row = i * 128 + threadIdx.x % 128;
            q_scale[i] = scale_at(p, corner, !SWAP, row);
            q_bias_bits[i] = SWAP ? 0 : load_bias_bits(p, corner.n + row);
        }
    }

    KM_METHOD Terms &terms() const {
        return reinterpret_cast<Terms *>(shared_memory() + TERMS_AT)[place.group];
    }

    // Call after the walk along K.
    KM_METHOD void prepare(const km_gemm_params &p) {
        if constexpr (SWAP) {
#pragma unroll
            for (int i = 0; i < MMAS * 2; i++)
                p_bias[i / 2][i % 2] = bias_of_bits(p, p_bias_bits[i / 2][i % 2]);
            pin(p_bias);
        }
        if (!OUTER && (SWAP || !p.bias))
            return;
        sync_warpgroup(place.group); // nobody still reads the last tile's
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            const int row = i * 128 + threadIdx.x % 128;
            if (row < TILE_Q) {
                if constexpr (OUTER)
                    terms().scale[row] = q_scale[i];
                terms().bias[row] = bias_of_bits(p, q_bias_bits[i]);
            }
        }
        sync_warpgroup(place.group);
    }

    // Items 4 * octet to 4 * octet + 3 of one instruction's sums, ready for rounding.
    KM_METHOD void values(const km_gemm_params &p, const Sums &sums, int mma, int octet,
                          float (&out)[4]) const {
        const int column = octet * 8 + place.column();
        float2 scale = {1.0f, 1.0f}, bias = {0.0f, 0.0f};
        if constexpr (OUTER)
            scale = reinterpret_cast<const float2 &>(terms().scale[column]);
        if (!SWAP && p.bias)
            bias = reinterpret_cast<const float2 &>(terms().bias[column]);
#pragma unroll
        for (int i = 0; i < 4; i++)
            out[i] = finish(sums[mma][octet * 4 + i],
                            combine_scales(p_scale[mma][i / 2], i % 2 ? scale.y : scale.x),
                            SWAP    ? p_bias[mma][i / 2]
                            : i % 2 ? bias.y
                                    : bias.x);
    }
};
