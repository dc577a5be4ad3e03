// An epilogue subtile: how it lies in a staging buffer, and how a thread's values get there.
#pragma once

#include "gemm/hopper/outputs.cuh"

constexpr int SUBTILE_P = (TILE_P < 64 ? TILE_P : 64) / P::PER_OUTPUT;
constexpr int SUBTILE_M = from_pq(SUBTILE_P, SUBTILE_Q).m, SUBTILE_N = from_pq(SUBTILE_P, SUBTILE_Q).n;
static_assert(TILE_P % (TILE_P < 64 ? 16 : 64) == 0 && SUBTILE_Q % 8 == 0 && OUT_Q % SUBTILE_Q == 0);

// A buffer holds swizzled TMA boxes side by side, or else one plain box.
constexpr int BOX_N = SUBTILE_SWIZZLE ? SUBTILE_SWIZZLE / sizeof(Output) : SUBTILE_N;

KM_DEVICE u32 buffer_offset(u32 m, u32 n) {
    if constexpr (!SUBTILE_SWIZZLE)
        return (m * SUBTILE_N + n) * sizeof(Output);
    else
        return n / BOX_N * SUBTILE_M * SUBTILE_SWIZZLE +
               swizzled<SUBTILE_SWIZZLE>((m * BOX_N + n % BOX_N) * sizeof(Output));
}

// At row first_q + q of Q. first_q is a constant multiple of 8. It stays out of the swizzle as far as it can,
// so that one register serves all its values.
KM_DEVICE u32 buffer_offset_pq(u32 p, u32 first_q, u32 q) {
    if constexpr (P::IS_B)
        return buffer_offset(q, p) + buffer_offset(first_q, 0);
    else
        return buffer_offset(p, first_q % BOX_N + q) + buffer_offset(0, first_q / BOX_N * BOX_N);
}

// A thread's share of a subtile, rounded to the output's type. It is handled in strips of two octets of Q.
struct RoundedSubtile {
    static constexpr int WORDS = 2 * OUT_ITEMS * sizeof(Output) / 4;
    u32 words[(SUBTILE_Q + 15) / 16][WORDS];

    // How far the strip's second octet is from its first. A last lone octet is written twice.
    static KM_METHOD int second_octet(int q) {
        return q + 8 < SUBTILE_Q ? 8 : 0;
    }

    KM_METHOD void take(const km_gemm_params &p, const Tile &tile, const Outputs &outputs, const Sums &sums,
                        int mma, int first_q, int q) {
        float values[2][OUT_ITEMS];
        outputs.compute(p, tile, sums, mma, (first_q + q) / 8, values[0]);
        outputs.compute(p, tile, sums, mma, (first_q + q + second_octet(q)) / 8, values[1]);
        round(q, values);
    }

    KM_METHOD void round(int q, const float (&values)[2][OUT_ITEMS]) {
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            if constexpr (OUT_DTYPE == F32) {
                words[q / 16][i] = float_bits(values[i / OUT_ITEMS][i % OUT_ITEMS]);
            } else {
                const float *pair = &values[i / OUT_HALVES][i % OUT_HALVES * 2];
                words[q / 16][i] = narrow_pair<OUT_DTYPE>(pair[0], pair[1]);
            }
        }
    }

    KM_METHOD void put(Place place, int q, u8 *buffer) const {
        if constexpr (OUT_DTYPE == F32) {
#pragma unroll
            for (int i = 0; i < WORDS; i++) {
                const u32 offset =
                    buffer_offset_pq(out_p_row(place, i % OUT_ITEMS), q + i / OUT_ITEMS * second_octet(q),
                                     place.q_row() + i % 2);
                store_word(shared_address(buffer) + offset, words[q / 16][i]);
            }
        } else {
            // Each lane gives the address of one row of one 8 by 8 matrix, and that row runs along N.
            const u32 matrix = u32(place.lane) / 8 % WORDS, row = u32(place.lane) % 8;
            const u32 p = (place.warp * OUT_HALVES + matrix % OUT_HALVES) * 8 + (P::IS_B ? 0 : row);
            const u32 offset =
                buffer_offset_pq(p, q, matrix / OUT_HALVES * second_octet(q) + (P::IS_B ? row : 0));
            store_matrices<WORDS, P::IS_B>(shared_address(buffer) + offset, words[q / 16]);
        }
    }
};
