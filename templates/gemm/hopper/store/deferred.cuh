// A thread's share of a subtile that waits in registers until the next tile's main loop is under way.
#pragma once

#include "gemm/hopper/store/subtile.cuh"

#ifdef TWO_STEPS

// It waits after the epilogue's first step, so that the second runs while the tensor cores are busy.
struct DeferredSubtile {
    u32 words[(SUBTILE_Q + 15) / 16][2][OUT_ITEMS];

    KM_METHOD void take(const km_gemm_params &p, const Tile &tile, const Outputs &outputs, const Sums &sums,
                        int mma, int first_q, int q) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int octet = (first_q + q + i * RoundedSubtile::second_octet(q)) / 8;
            outputs.compute<begin_output>(p, tile, sums, mma, octet, words[q / 16][i]);
        }
    }

    KM_METHOD void put(Place place, int q, u8 *buffer) {
        float values[2][OUT_ITEMS];
#pragma unroll
        for (int i = 0; i < 2 * OUT_ITEMS; i++) {
            u32 &word = words[q / 16][i / OUT_ITEMS][i % OUT_ITEMS];
            asm volatile("" : "+r"(word)); // or the compiler would hoist this work out of the main loop
            values[i / OUT_ITEMS][i % OUT_ITEMS] = end_output(word);
        }
        RoundedSubtile rounded;
        rounded.round(q, values);
        rounded.put(place, q, buffer);
    }
};

#else

using DeferredSubtile = RoundedSubtile;

#endif
