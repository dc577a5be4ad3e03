// A consumer's sums of weights times values: those of the current segment in registers, and the fold of the
// item's earlier segments in memory, where each thread reads only what it wrote.
#pragma once

#include "attention/hopper/scores.cuh"

constexpr int THREAD_SUMS = SUM_COLUMNS / 4; // of each row

struct Sums {
    float at[SUM_COLUMNS / 2] = {};
    FoldedSoftmax folded_rows[THREAD_ROWS];
    FoldFactors fold_factors[THREAD_ROWS]; // for the segment that was closed last
    int closed_segments = 0;               // of the current item
    bool segment_is_open = false;

    // Scales the sums down to the reference of the softmax's latest block.
    KM_METHOD void rescale(const Softmax &softmax) {
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++)
#pragma unroll
            for (int i = 0; i < THREAD_SUMS; i++)
                at[accumulator_of(r, i)] = mul_rn(at[accumulator_of(r, i)], softmax.sum_factors[r]);
    }

    // Frees the registers of a segment that has been closed, and was not its item's last.
    KM_METHOD void put_away(const km_attention_params &p) {
        if (closed_segments > 1) {
            fold(p,
                 [&](int packet, const Four &folded) { folded_sums(p)[packet * CONSUMERS * 128] = folded; });
            return;
        }
#pragma unroll
        for (int packet = 0; packet < PACKETS; packet++)
            folded_sums(p)[packet * CONSUMERS * 128] = {
                {sum_in(packet, 0), sum_in(packet, 1), sum_in(packet, 2), sum_in(packet, 3)}};
    }

    // Starts the product with the values at `address`, as one group of wgmma.
    KM_METHOD void start_product(Weights &weights, u32 address) {
        const u64 values = wgmma_descriptor(address, STAGE_CHUNK_BYTES);
        pin(at);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < KEY_STEPS; k++)
            Wgmma<SUM_COLUMNS, IN_DTYPE, IN_DTYPE>::multiply<1>(
                at, weights[k], moved(values, k * 16 * 128 / 16), k > 0 || segment_is_open);
        wgmma_commit();
        segment_is_open = true;
    }

    // `softmax` is the state after the segment's last block.
    KM_METHOD void close_segment(const Softmax &softmax) {
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++) {
            fold_factors[r] =
                folded_rows[r].add_segment(softmax.rows[r].reference, softmax.rows[r].row_total(1));
        }
        closed_segments++;
        segment_is_open = false;
    }

    // Once the item's last product is complete, makes `at` the fold of all its segments.
    KM_METHOD void fold_into_registers(const km_attention_params &p) {
        if (closed_segments > 1)
            fold(p, [&](int packet, const Four &folded) {
#pragma unroll
                for (int i = 0; i < 4; i++)
                    sum_in(packet, i) = folded.at[i];
            });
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
    static constexpr int PACKETS = THREAD_SUMS * THREAD_ROWS / 4;
    // How many packets are read before the first is used: as many as there are registers for.
    static constexpr int PACKETS_IN_FLIGHT = FOLDS_IN_SHARED && CONSUMERS == 2 ? 16 : 8;

    KM_DEVICE constexpr int row_in_packet(int i) {
        return i / 2 % THREAD_ROWS;
    }

    KM_METHOD float &sum_in(int packet, int i) {
        return at[THREAD_ROWS == 2 ? packet * 4 + i : accumulator_of(0, packet * 4 + i)];
    }

    KM_DEVICE Four *folded_sums(const km_attention_params &p) {
        float *all =
            FOLDS_IN_SHARED ? shared_at<float>(FOLDED_AT) : p.folded_sums + blockIdx.x * FOLDED_FLOATS;
        return reinterpret_cast<Four *>(all) + threadIdx.x - LOADER_THREADS;
    }

    // Calls `keep(packet, folded)` with the fold of the earlier segments and the one that was closed last.
    template <typename Keep> KM_METHOD void fold(const km_attention_params &p, Keep keep) {
#pragma unroll
        for (int first = 0; first < PACKETS; first += PACKETS_IN_FLIGHT) {
            Four earlier[PACKETS_IN_FLIGHT];
#pragma unroll
            for (int n = 0; n < PACKETS_IN_FLIGHT && first + n < PACKETS; n++)
                earlier[n] = folded_sums(p)[(first + n) * CONSUMERS * 128];
#pragma unroll
            for (int n = 0; n < PACKETS_IN_FLIGHT && first + n < PACKETS; n++) {
#pragma unroll
                for (int i = 0; i < 4; i++)
                    earlier[n].at[i] =
                        fold_factors[row_in_packet(i)].fold(earlier[n].at[i], sum_in(first + n, i));
                keep(first + n, earlier[n]);
            }
            if (first + PACKETS_IN_FLIGHT < PACKETS)
                __syncwarp(); // keeps the compiler from reading further ahead than there are registers for
        }
    }
};
