// A consumer's sums of weights times values: those of the current segment in registers, and the fold of the
// item's earlier segments. Only a short tile has registers for that too. Others keep it in memory, where each
// thread reads only what it wrote.
#pragma once

#include "attention/hopper/softmax.cuh"

constexpr int THREAD_SUMS = SUM_COLUMNS / 4; // of each row

struct Sums {
    float at[SUM_COLUMNS / 2] = {};
    FoldedSoftmax folded_rows[THREAD_ROWS];
    int closed_segments = 0; // of the current item
    bool segment_is_open = false;

    // Scales the sums down to the reference of the softmax's latest block.
    KM_METHOD void rescale(const Softmax &softmax) {
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++)
#pragma unroll
            for (int i = 0; i < THREAD_SUMS; i++)
                at[accumulator_of(r, i)] = mul_rn(at[accumulator_of(r, i)], softmax.sum_factors[r]);
    }

    // Once a segment's last product is complete, makes `at` the fold of the item's segments so far. `softmax`
    // is the state after that block.
    KM_METHOD void close_segment(const km_attention_params &p, const Softmax &softmax) {
        FoldFactors factors[THREAD_ROWS];
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++)
            factors[r] = folded_rows[r].add_segment(softmax.rows[r].reference, softmax.rows[r].row_total(1));
        segment_is_open = false;
        if (closed_segments++ > 0)
            fold(p, factors);
    }

    // Follows close_segment if the item goes on, and frees `at` for the next segment.
    KM_METHOD void put_away(const km_attention_params &p) {
#pragma unroll
        for (int packet = 0; packet < PACKETS; packet++)
            folded_packet(p, packet) = {
                {at[packet * 4], at[packet * 4 + 1], at[packet * 4 + 2], at[packet * 4 + 3]}};
    }

    KM_METHOD void forget_item() {
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++)
            folded_rows[r] = {};
        closed_segments = 0;
    }

  private:
    struct alignas(16) Four {
        float at[4];
    };
    static constexpr int PACKETS = SUM_COLUMNS / 8;
    // How many packets are read before the first is used: as many as there are registers for.
    static constexpr int PACKETS_IN_FLIGHT = SHORT_TILE || (FOLDS_IN_SHARED && CONSUMERS == 2) ? 16 : 8;

    Four in_registers[SHORT_TILE ? PACKETS : 1] = {};

    KM_METHOD Four &folded_packet(const km_attention_params &p, int packet) {
        if constexpr (SHORT_TILE)
            return in_registers[packet];
        float *all =
            FOLDS_IN_SHARED ? shared_at<float>(FOLDED_AT) : p.folded_sums + blockIdx.x * FOLDED_FLOATS;
        return (reinterpret_cast<Four *>(all) + threadIdx.x - LOADER_THREADS)[packet * SUMMING_THREADS];
    }

    KM_METHOD void fold(const km_attention_params &p, const FoldFactors (&factors)[THREAD_ROWS]) {
#pragma unroll
        for (int first = 0; first < PACKETS; first += PACKETS_IN_FLIGHT) {
            Four earlier[PACKETS_IN_FLIGHT];
#pragma unroll
            for (int n = 0; n < PACKETS_IN_FLIGHT && first + n < PACKETS; n++)
                earlier[n] = folded_packet(p, first + n);
#pragma unroll
            for (int n = 0; n < PACKETS_IN_FLIGHT && first + n < PACKETS; n++)
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float &sum = at[(first + n) * 4 + i];
                    sum = factors[i / 2].fold(earlier[n].at[i], sum);
                }
            if (first + PACKETS_IN_FLIGHT < PACKETS)
                __syncwarp(); // keeps the compiler from reading further ahead than there are registers for
        }
    }
};
