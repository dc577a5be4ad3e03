// Sums each token's expert outputs, weighted, in the order of its choices. A thread takes one run of columns.
#pragma once

#include "experts/params.h"

KM_CONSTANT(OUT_DTYPE); // of the experts' outputs and of the result: BF16 or F16

// A thread has this many rows' loads in flight. It covers DeepSeek's 8 experts and shared one in one round.
constexpr int AT_ONCE = 10;
constexpr int RUN = KM_COMBINE_RUN;

// AT_ONCE of a token's choices, one in each of a warp's first lanes.
struct Choices {
    int row = -1; // for one that adds nothing
    float weight = 0.0f;

    // Volatile, so that the values come from L2 even where this runs ahead of wait_for_previous_kernel.
    KM_METHOD Choices(const km_combine_params &p, u32 token, int first) {
        const volatile int *rows = p.row_of_choice;
        const volatile float *weights = p.weights + token * p.weights_token_stride;
        const int lane = threadIdx.x % KM_WARP, slot = first + lane;
        if (lane < AT_ONCE && slot < p.k) {
            row = !p.choices.experts                   ? rows[token * p.k + slot]
                  : chosen_expert(p.choices, slot) < 0 ? -1
                                                       : slot;
            weight = weights[slot * p.weights_choice_stride];
        }
    }
};

// For a whole warp to call.
KM_DEVICE void add_choices(const km_combine_params &p, const Choices &choices, u32 column,
                           float (&sums)[RUN]) {
    // A thread past the last column repeats the first, and stores nothing.
    const u16 *start = static_cast<const u16 *>(p.rows) + (column < p.columns ? column : 0);
    Packet runs[AT_ONCE] = {};
    bool present[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
        const int row = int(shuffle(u32(choices.row), i));
        present[i] = row >= 0;
        if (present[i])
            runs[i] = *reinterpret_cast<const Packet *>(start + row * p.row_stride);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
        const float weight = bits_float(shuffle(float_bits(choices.weight), i));
        if (present[i]) {
#pragma unroll
            for (int j = 0; j < RUN; j++)
                sums[j] = fma_rn(weight, widen<OUT_DTYPE>(u16(runs[i].word[j / 2] >> j % 2 * 16)), sums[j]);
        }
    }
}

KM_KERNEL(KM_COMBINE_THREADS, 1) kmint_moe_combine(KM_PARAMS(km_combine_params) p) {
    const u32 token = blockIdx.x / p.blocks_per_token;
    const u32 column = (blockIdx.x % p.blocks_per_token * KM_COMBINE_THREADS + threadIdx.x) * RUN;
    // The sort and the weights are complete by now: the product before this kernel released it only after its
    // own wait.
    Choices choices = {p, token, 0};
    wait_for_previous_kernel();
    release_next_kernel();

    float sums[RUN] = {};
#pragma unroll 1
    for (int next = AT_ONCE;; next += AT_ONCE) {
        add_choices(p, choices, column, sums);
        if (next >= p.k)
            break;
        choices = {p, token, next};
    }
    if (column >= p.columns)
        return;
#pragma unroll
    for (int j = 0; j < RUN; j++)
        sums[j] = mul_rn(sums[j], p.scale);

    u16 *to = static_cast<u16 *>(p.out) + token * p.out_token_stride + column * p.out_column_stride;
    if (p.out_aligned) {
        Packet run;
#pragma unroll
        for (int j = 0; j < RUN; j += 2)
            run.word[j / 2] = narrow_pair<OUT_DTYPE>(sums[j], sums[j + 1]);
        *reinterpret_cast<Packet *>(to) = run;
        return;
    }
#pragma unroll
    for (int j = 0; j < RUN; j++)
        if (column + j < p.columns)
            to[j * p.out_column_stride] = narrow<OUT_DTYPE>(sums[j]);
}
