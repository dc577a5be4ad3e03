// FP32 attention on both vendors, in true FP32. Both products add 16 terms at a time in a chain of FMAs, and
// then add that partial sum to the whole, which is more accurate than one long chain.
#include "attention/portable/kernel.cuh"

struct Fma {
    // The lanes of a quad read successive keys, which start in different banks.
    KM_DEVICE int key_of(int i) {
        return place_in_quad() + i * QUAD;
    }

    KM_DEVICE int column_of(int i) {
        return place_in_quad() * ITEMS + i;
    }

    KM_DEVICE Packet read(const u8 *at) {
        return *reinterpret_cast<const Packet *>(at);
    }

    // Adds the products of one packet of columns.
    KM_DEVICE void add_packet(Fragments<WARP_GROUPS> &partial, const u8 *queries, const u8 *keys) {
        Packet query[LANE_ROWS];
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            query[r] = read(queries + Queries::offset_of(row_in_warp(r), 0));
#pragma unroll
        for (int item = 0; item < WARP_GROUPS * ITEMS; item++) {
            const int group = item / ITEMS, i = item % ITEMS;
            const Packet key = read(keys + Keys::offset_of(group * FRAGMENT + key_of(i), 0));
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++)
#pragma unroll
                for (int word = 0; word < PER_PACKET; word++)
                    partial[r][group][i] = fma_rn(bits_float(query[r].word[word]), bits_float(key.word[word]),
                                                  partial[r][group][i]);
        }
    }

    KM_DEVICE void add_scores(Fragments<WARP_GROUPS> &scores, const u8 *queries, const u8 *keys) {
#pragma unroll 1
        for (int fragment = 0; fragment < HEAD_FRAGMENTS; fragment++) {
            Fragments<WARP_GROUPS> partial = {};
#pragma unroll 1
            for (int column = 0; column < FRAGMENT; column += PER_PACKET) {
                const int offset = Keys::offset_of(0, fragment * FRAGMENT + column);
                add_packet(partial, queries + offset, keys + offset);
            }
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++)
#pragma unroll
                for (int item = 0; item < WARP_GROUPS * ITEMS; item++) {
                    float &score = scores[r][item / ITEMS][item % ITEMS];
                    score = add_rn(score, partial[r][item / ITEMS][item % ITEMS]);
                }
        }
    }

    KM_DEVICE void add_values(Sums &sums, const Weights &weights, const u8 *values) {
        const int first_lane = lane_index() - place_in_quad() * QUAD_STRIDE;
        float all_weights[LANE_ROWS][FRAGMENT];
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
#pragma unroll
            for (int key = 0; key < FRAGMENT; key++)
                all_weights[r][key] = bits_float(
                    shuffle(float_bits(weights[r][key / QUAD]), first_lane + key % QUAD * QUAD_STRIDE));
#pragma unroll
        for (int fragment = 0; fragment < VALUE_FRAGMENTS; fragment++) {
            float partial[LANE_ROWS][ITEMS] = {};
#pragma unroll
            for (int key = 0; key < FRAGMENT; key++) {
                const Packet value =
                    read(values + Values::offset_of(key, fragment * FRAGMENT + column_of(0)));
#pragma unroll
                for (int r = 0; r < LANE_ROWS; r++)
#pragma unroll
                    for (int i = 0; i < ITEMS; i++)
                        partial[r][i] = fma_rn(all_weights[r][key], bits_float(value.word[i]), partial[r][i]);
            }
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++)
#pragma unroll
                for (int i = 0; i < ITEMS; i++)
                    sums[r][fragment][i] = add_rn(sums[r][fragment][i], partial[r][i]);
        }
    }
};

KM_KERNEL(THREADS, 1) attention_fma(KM_PARAMS(km_attention_params) p) {
    attend<Fma>(p);
}
