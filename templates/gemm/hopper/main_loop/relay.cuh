// The 4-bit main loop for a narrow tile, whose time is that of its one chain of dependent wgmma.
//
// The consumers share the same rows of P, and take the ring's stages in turn. One expands a whole stage into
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

// Whether this consumer had the tile's last stage. Call after the main loop.
KM_DEVICE bool has_sums(Stage next, Place place) {
    return next.index % CONSUMERS == (place.consumer + 1) % CONSUMERS;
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
        stage.wait_until_full();
        u32 expanded[STEPS][4];
        // This loop runs once. Without it, ptxas sinks the expanding below the barrier, into the chain.
        int pass = 0;
#pragma unroll 1
        do {
#pragma unroll
            for (int block = 0; block < K_BLOCKS; block++) {
                const BlockOfCodes codes(shared_memory() + stage.offset(p) + pass * 16, place, block,
                                         size_k(p) - step * TILE_K);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    codes.expand(0, i, expanded[4 * block + i]);
            }
#pragma unroll
            for (int i = 0; i < STEPS * 4; i++)
                asm volatile("" : "+r"(expanded[i / 4][i % 4])::"memory");
        } while (++pass < -p.m);

        wait_for_turn(stage);
#pragma unroll
        for (int octet = 0; octet < TILE_Q / 8; octet++)
            reinterpret_cast<float4 *>(sums[0])[octet] = step ? handed_sums(octet) : float4{};
        pin(sums);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            multiply_step<TILE_Q>(sums[0], expanded[i], operands, i);
        wgmma_commit();
        wgmma_wait<0>();
        pin(sums);
#pragma unroll
        for (int octet = 0; octet < TILE_Q / 8; octet++)
            handed_sums(octet) = reinterpret_cast<const float4 *>(sums[0])[octet];
        release(stage, place);
    }
}
