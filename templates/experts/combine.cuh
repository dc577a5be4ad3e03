// Sums each token's expert outputs, weighted, in the order of its choices. A thread takes one run of columns.
#pragma once

#include "experts/params.h"

KM_CONSTANT(OUT_DTYPE); // of the experts' outputs and of the result: BF16 or F16

constexpr int RUN = KM_COMBINE_RUN, AT_ONCE = 8;

// AT_ONCE of a token's choices.
struct Choices {
    int rows[AT_ONCE]; // -1 for one that adds nothing
    float weights[AT_ONCE];

    // Volatile, so that the values come from L2 even where this runs ahead of wait_for_previous_kernel.
    KM_METHOD Choices(const km_combine_params &p, u32 token, int first) {
        const volatile int *all_rows = p.row_of_choice + token * p.k;
        const volatile float *all_weights = p.weights + token * p.weights_token_stride;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            rows[i] = first + i < p.k ? all_rows[first + i] : -1;
            weights[i] = first + i < p.k ? all_weights[(first + i) * p.weights_choice_stride] : 0.0f;
        }
    }
};

KM_DEVICE void add_choices(const km_combine_params &p, const Choices &choices, u32 column,
                           float (&sums)[RUN]) {
    Packet runs[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
        if (choices.rows[i] >= 0)
            runs[i] = *reinterpret_cast<const Packet *>(static_cast<const u16 *>(p.rows) +
                                                        choices.rows[i] * p.row_stride + column);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
        if (choices.rows[i] >= 0) {
#pragma unroll
            for (int j = 0; j < RUN; j++)
                sums[j] = fma_rn(choices.weights[i], widen<OUT_DTYPE>(u16(runs[i].word[j / 2] >> j % 2 * 16)),
                                 sums[j]);
        }
}

KM_KERNEL(KM_COMBINE_THREADS, 1) kmint_moe_combine(KM_PARAMS(km_combine_params) p) {
    const u32 token = blockIdx.x / p.blocks_per_token;
    const u32 column = (blockIdx.x % p.blocks_per_token * KM_COMBINE_THREADS + threadIdx.x) * RUN;
    // The sort and the weights are complete by now: the product before this kernel released it only after its
    // own wait.
    const Choices first = {p, token, 0};
    wait_for_previous_kernel();
    release_next_kernel();
    if (column >= p.columns)
        return;

    float sums[RUN] = {};
    add_choices(p, first, column, sums);
    for (int slot = AT_ONCE; slot < p.k; slot += AT_ONCE)
        add_choices(p, Choices(p, token, slot), column, sums);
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
