// The GEMM of every instruction family but wgmma. A block computes one tile of the output. Slices of TILE_K
// pass through a ring of STAGES buffers in shared memory, and from there, a step ahead of their use, into two
// sets of registers. WAVES_M by WAVES_N waves multiply. They also copy, unless the block has LOADER_WAVES for
// that: a narrow tile is one long chain of dependent instructions, which copying would hold up.
//
// A family is a struct that describes its instruction:
//   N, M, K            the fragment of the product that it computes for a wave
//   SUMS               how many of these sums a lane holds; sum_n(lane, i) and sum_m(lane, i) say which
//   B_WORDS, A_WORDS   the registers that a lane holds of each operand
//   read_b, read_a     fill these, for COUNT fragments from row `first` on, at `k` in a stage
//   multiply           adds the product, divided by the power of two GAIN, to the sums
#pragma once

#include "gemm/schedule.cuh"
#include "gemm/tiled_operand.cuh"
#include "gemm/tiled_store.cuh"

constexpr int MATH_THREADS = WAVES_M * WAVES_N * KM_WAVE;
constexpr int THREADS = MATH_THREADS + LOADER_WAVES * KM_WAVE;
constexpr int LOADER_THREADS = LOADER_WAVES ? LOADER_WAVES * KM_WAVE : MATH_THREADS;
constexpr int WAVE_M = TILE_M / WAVES_M;
constexpr int WAVE_N = TILE_N / WAVES_N;
constexpr int STEPS = TILE_K / STEP_K;
constexpr bool IS_FP8 = ELEMENT_BYTES == 1;
static_assert(STEPS % 2 == 0, "a stage must end on the set of registers that it did not start on");
static_assert(!IS_FP8 || (TILE_K % KM_FP8_BLOCK == 0 && KM_FP8_BLOCK % STEP_K == 0), "blocks end with steps");

KM_DEVICE u8 *b_stage(int slot) {
    return shared_memory() + slot * (BTile::BYTES + ATile::BYTES);
}

KM_DEVICE u8 *a_stage(int slot) {
    return b_stage(slot) + BTile::BYTES;
}

// A thread's share of both operands' copies.
struct Copier {
    Loader<BTile, LOADER_THREADS, B_READ_ONCE> b;
    Loader<ATile, LOADER_THREADS, false> a;

    KM_METHOD Copier(const km_gemm_params &p, Corner corner, u32 thread)
        : b(p.b, corner.batch, corner.n, size_n(p), size_k(p), thread),
          a(p.a, corner.batch, corner.m, p.m, size_k(p), thread) {}

    KM_METHOD void start(int slot, int part = 0, int parts = 1) {
        b.start(b_stage(slot), part, parts);
        a.start(a_stage(slot), part, parts);
    }

    KM_METHOD void finish(int slot) {
        b.finish(b_stage(slot));
        a.finish(a_stage(slot));
#if ASYNC_COPY
        group_copies();
#endif
    }

    // Waits for this thread's part of every stage but the newest PENDING.
    template <int PENDING> KM_METHOD void wait() {
#if ASYNC_COPY
        wait_for_copies<PENDING>();
#endif
    }
};

// One wave's WAVE_M by WAVE_N of the tile.
template <typename Family> struct WaveProduct {
    static constexpr int DOWN = WAVE_N / Family::N;
    static constexpr int ACROSS = WAVE_M / Family::M;
    static constexpr int DEEP = STEP_K / Family::K;

    int first_m, first_n, lane;
    u32 b[2][DEEP][DOWN * Family::B_WORDS];
    u32 a[2][DEEP][ACROSS * Family::A_WORDS];
    float sums[DOWN][ACROSS][Family::SUMS] = {};
    float partials[DOWN][ACROSS][Family::SUMS] = {}; // of the current block of FP8
    float b_scales[DOWN] = {};
    float a_scales[ACROSS][Family::SUMS] = {};

    KM_METHOD explicit WaveProduct(u32 thread)
        : first_m(thread / KM_WAVE / WAVES_N * WAVE_M), first_n(thread / KM_WAVE % WAVES_N * WAVE_N),
          lane(thread % KM_WAVE) {}

    KM_METHOD void read(int slot, int step) {
#pragma unroll
        for (int d = 0; d < DEEP; d++) {
            const int k = step * STEP_K + d * Family::K;
            Family::template read_b<DOWN>(b[step % 2][d], b_stage(slot), first_n, k, lane);
            Family::template read_a<ACROSS>(a[step % 2][d], a_stage(slot), first_m, k, lane);
        }
    }

    // No fragment straddles two blocks of b's scales.
    KM_METHOD void load_block_scales(const km_gemm_params &p, Corner corner, int block) {
        const bool inside = block < (size_k(p) + KM_FP8_BLOCK - 1) / KM_FP8_BLOCK;
#pragma unroll
        for (int i = 0; i < DOWN; i++) {
            const int n = corner.n + first_n + i * Family::N;
            b_scales[i] = inside && n < size_n(p)
                              ? *address<const float>(p.b_scale, corner.batch, n / KM_FP8_BLOCK, block)
                              : 0.0f;
        }
#pragma unroll
        for (int j = 0; j < ACROSS; j++) {
#pragma unroll
            for (int s = 0; s < Family::SUMS; s++) {
                const int m = corner.m + first_m + j * Family::M + Family::sum_m(lane, s);
                a_scales[j][s] =
                    inside && m < p.m ? *address<const float>(p.a_scale, corner.batch, m, block) : 0.0f;
            }
        }
    }

    template <typename Visit> KM_METHOD void for_each_sum(Visit visit) {
#pragma unroll
        for (int i = 0; i < DOWN; i++)
#pragma unroll
            for (int j = 0; j < ACROSS; j++)
#pragma unroll
                for (int s = 0; s < Family::SUMS; s++)
                    visit(i, j, s);
    }

    KM_METHOD void multiply(const km_gemm_params &p, Corner corner, int stage, int step) {
        if (SCALING == KM_SCALING_BLOCK && step * STEP_K % KM_FP8_BLOCK == 0)
            load_block_scales(p, corner, stage * (TILE_K / KM_FP8_BLOCK) + step * STEP_K / KM_FP8_BLOCK);
#pragma unroll
        for (int d = 0; d < DEEP; d++)
#pragma unroll
            for (int i = 0; i < DOWN; i++)
#pragma unroll
                for (int j = 0; j < ACROSS; j++)
                    Family::multiply(IS_FP8 ? partials[i][j] : sums[i][j],
                                     &b[step % 2][d][i * Family::B_WORDS],
                                     &a[step % 2][d][j * Family::A_WORDS]);
        if (IS_FP8 && (step + 1) * STEP_K % KM_FP8_BLOCK == 0)
            for_each_sum([&](int i, int j, int s) {
                const float partial =
                    Family::GAIN == 1 ? partials[i][j][s] : mul_rn(partials[i][j][s], Family::GAIN);
                sums[i][j][s] =
                    add_partial(sums[i][j][s], partial, combine_scales(a_scales[j][s], b_scales[i]));
                partials[i][j][s] = 0.0f;
            });
    }

    KM_METHOD void stage_sums() {
        for_each_sum([&](int i, int j, int s) {
            *staged_sum(first_m + j * Family::M + Family::sum_m(lane, s),
                        first_n + i * Family::N + Family::sum_n(lane, s)) = sums[i][j][s];
        });
    }
};

// While the kernel ahead finishes, draws the start of this tile's rows of b into L2.
KM_DEVICE void prefetch_b(const km_gemm_params &p, Corner corner) {
#if PREFETCH_K
    const int k = size_k(p) < PREFETCH_K ? size_k(p) / PER_PACKET * PER_PACKET : PREFETCH_K;
    const int n = corner.n + threadIdx.x;
    if (threadIdx.x < TILE_N && n < size_n(p) && k > 0)
        prefetch_bytes(reinterpret_cast<const u8 *>(address<const Element>(p.b, corner.batch, n, 0)),
                       k * ELEMENT_BYTES);
#endif
}

template <typename Family> KM_DEVICE void compute_tile(const km_gemm_params &p) {
    const u32 index = blockIdx.y * gridDim.x + blockIdx.x;
    if (index >= p.tiles)
        return;
    const Tile tile = tile_at(p, index);
    const Corner corner = {tile.batch, tile.m * TILE_M, tile.n * TILE_N};
    const bool multiplies = !LOADER_WAVES || threadIdx.x < MATH_THREADS;
    const bool copies = !LOADER_WAVES || !multiplies;
    Copier copier(p, corner, (threadIdx.x - (THREADS - LOADER_THREADS)) % LOADER_THREADS);
    WaveProduct<Family> product(threadIdx.x % MATH_THREADS);

    prefetch_b(p, corner);
    wait_for_previous_kernel();
#if !RELEASE_LATE
    release_next_kernel();
#endif
    if (copies) {
#pragma unroll 1
        for (int slot = 0; slot < STAGES - 1; slot++) {
            copier.start(slot);
            copier.finish(slot);
        }
        copier.wait<STAGES - 2>();
    }
    sync_block();
    if (multiplies)
        product.read(0, 0);

    // The barrier comes before a stage's last step, whose operands are in registers by then. So it both
    // publishes the next stage and frees this one's slot, and the last step hides the reads that follow it.
    const int stages = (size_k(p) + TILE_K - 1) / TILE_K;
    int slot = 0, free_slot = STAGES - 1;
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++) {
#if RELEASE_LATE
        if (stage == (stages > RELEASE_LATE ? stages - RELEASE_LATE : 0))
            release_next_kernel();
#endif
        if (multiplies) {
#pragma unroll
            for (int step = 0; step < STEPS - 1; step++) {
                product.read(slot, step + 1);
                if (!LOADER_WAVES && (ASYNC_COPY || step == 0))
                    copier.start(free_slot, step, ASYNC_COPY ? STEPS - 1 : 1);
                product.multiply(p, corner, stage, step);
            }
        }
        if (copies) {
            if (LOADER_WAVES)
                copier.start(free_slot);
            copier.finish(free_slot);
            copier.wait<STAGES - 2>();
        }
        sync_block();
        free_slot = slot;
        slot = slot == STAGES - 1 ? 0 : slot + 1;
        if (multiplies) {
            product.read(slot, 0);
            product.multiply(p, corner, stage, STEPS - 1);
        }
    }

    // The sums take the place of the ring, where zeros from beyond the end of K may still be arriving.
    copier.wait<0>();
    sync_block();
    if (multiplies)
        product.stage_sums();
    sync_block();
    store_staged_sums<THREADS>(p, corner);
}
