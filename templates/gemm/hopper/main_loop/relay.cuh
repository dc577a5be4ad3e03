// The 4-bit main loop for a narrow tile, whose time is that of its one chain of dependent wgmma.
//
// The consumers share the same rows of P, and take the ring's stages in turn. Each expands a whole stage into
// registers while another multiplies, and they hand the sums on through shared memory, so K stays in order.
#pragma once

static_assert(MMAS == 1 && STAGES % CONSUMERS == 0 && !SUBTILE_Q);

// A stage's turn comes once the stage before it has been released. The very first has its turn at once.
KM_DEVICE void wait_for_turn(Stage stage) {
    const Stage before = {stage.index ? stage.index - 1 : STAGES - 1, stage.parity ^ (stage.index > 0)};
    before.wait_until_empty();
}

KM_DEVICE float4 &handed_sums(int octet) {
    return reinterpret_cast<float4 *>(shared_memory() + RELAY_AT)[octet * 128 + threadIdx.x % 128];
}

// For the sums of each thread's first row.
KM_DEVICE void swap_half_warps(Sums &sums) {
#pragma unroll
    for (int i = 0; i < SUMS; i++)
        if (i % 4 < 2)
            sums[0][i] = bits_float(shuffle_xor(float_bits(sums[0][i]), 16));
}

// Whether this consumer had the tile's last stage. Call after the main loop.
KM_DEVICE bool has_sums(Stage next, Place place) {
    return next.index % CONSUMERS == (place.consumer + 1) % CONSUMERS;
}

// With QUARTER_ROWS, the same registers hold both halves of a stage, and wgmma passes over them twice. Each
// time only 16 lanes of a warp get true sums, which then move to the other 16.
constexpr int PASSES = QUARTER_ROWS ? 2 : 1, PASS_BLOCKS = K_BLOCKS / PASSES, PASS_STEPS = STEPS / PASSES;
using ExpandedStage = u32[PASS_STEPS][4];

KM_DEVICE void expand_stage(const km_gemm_params &p, Place place, Stage stage, int k_left,
                            ExpandedStage &expanded) {
    const int first_block = QUARTER_ROWS ? u32(place.lane) / 16 * PASS_BLOCKS : 0;
    // This loop runs once. Without it, ptxas sinks the expanding below the wait for the turn, into the chain.
    int round = 0;
#pragma unroll 1
    do {
#pragma unroll
        for (int block = 0; block < PASS_BLOCKS; block++) {
            const BlockOfCodes codes(shared_memory() + stage.offset(p) + round * 16, place,
                                     first_block + block, k_left);
#pragma unroll
            for (int i = 0; i < 4; i++)
                codes.expand(0, i, expanded[4 * block + i]);
        }
#pragma unroll
        for (int i = 0; i < PASS_STEPS * 4; i++)
            asm volatile("" : "+r"(expanded[i / 4][i % 4])::"memory");
    } while (++round < -p.m);
}

KM_DEVICE void multiply_stage(const ExpandedStage &expanded, Descriptors operands, Sums &sums) {
#pragma unroll 1
    for (u32 pass = 0; pass < PASSES; pass++) {
        pin(sums);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < PASS_STEPS; i++)
            multiply_step<TILE_Q>(sums[0], expanded[i], operands, i);
        wgmma_commit();
        operands.first_q = operands.q(PASS_STEPS);
        wgmma_wait<0>();
        pin(sums);
        if constexpr (QUARTER_ROWS)
            swap_half_warps(sums);
    }
}

// The turn also passes from a tile's last stage to the next tile's first, so no consumer gets two turns
// ahead.
template <typename OnStep>
KM_DEVICE void multiply(const km_gemm_params &p, const Tile &, Place place, Stage &stage, Sums &sums,
                        OnStep) {
#pragma unroll 1
    for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
        if (stage.index % CONSUMERS != place.consumer)
            continue;
        const Descriptors operands(p, stage, place);
        ExpandedStage expanded;
        stage.wait_until_full();
        expand_stage(p, place, stage, size_k(p) - step * TILE_K, expanded);

        wait_for_turn(stage);
#pragma unroll
        for (int octet = 0; octet < TILE_Q / 8; octet++)
            reinterpret_cast<float4 *>(sums[0])[octet] = step ? handed_sums(octet) : float4{};
        multiply_stage(expanded, operands, sums);
#pragma unroll
        for (int octet = 0; octet < TILE_Q / 8; octet++)
            handed_sums(octet) = reinterpret_cast<const float4 *>(sums[0])[octet];
        release(stage, place);
    }
}
