// The GEMM of every instruction family but wgmma. A block computes one tile of the output. Slices of TILE_K
// pass through a ring of STAGES buffers in shared memory, and from there, a step ahead of their use, into two
// sets of registers. WARPS_M by WARPS_N warps multiply. They also copy, unless the block has LOADER_WARPS for
// that: a narrow tile is one long chain of dependent instructions, which copying would hold up.
//
// A family is a struct that describes its instruction:
//   N, M, K              the fragment of the product that it computes for a warp
//   SUMS                 how many of these sums a lane holds; sum_n(lane, i) and sum_m(lane, i) say which
//   B_WORDS, A_WORDS     the registers that a lane holds of each operand
//   b_offset, a_offset   where in a tile a lane starts to read, for a warp whose rows start at `first`
//   B::read, A::read     fill the registers of a warp's fragments, at `k` in a stage
//   expand_b             in place of b_offset and B::read, fills one fragment's registers from a packed b
//   multiply             adds the product, divided by the power of two GAIN, to the sums
#pragma once

#include "gemm/portable/operand.cuh"
#include "gemm/portable/store.cuh"

#if B_FORMAT
#include "gemm/portable/packed_operand.cuh"
template <int THREADS> using BLoader = PackedLoader<THREADS>;
#else
using BTile = SharedTile<TILE_N, B_K_MAJOR>;
template <int THREADS> using BLoader = Loader<BTile, true, THREADS>;
#endif

#if PATCHES
#include "gemm/portable/patches.cuh"
template <int THREADS> using ALoader = PatchLoader<THREADS>;
#else
template <int THREADS> using ALoader = Loader<ATile, false, THREADS>;
#endif

constexpr int MATH_THREADS = WARPS_M * WARPS_N * KM_WARP;
constexpr int THREADS = MATH_THREADS + LOADER_WARPS * KM_WARP;
constexpr int LOADER_THREADS = LOADER_WARPS ? LOADER_WARPS * KM_WARP : MATH_THREADS;
constexpr int WARP_M = TILE_M / WARPS_M;
constexpr int WARP_N = TILE_N / WARPS_N;
constexpr int STEPS = TILE_K / STEP_K;
static_assert(STEPS % 2 == 0, "a stage must end on the set of registers that it did not start on");
static_assert(!FP8 || TILE_K % KM_FP8_BLOCK == 0, "a stage must be whole blocks of FP8");

// Calls body(0) to body(COUNT - 1). Many short bodies compile fastest AS_LOOP. But NVRTC 12 ignores `#pragma
// unroll` on a long body, and would then keep the registers' arrays in memory.
template <int COUNT, bool AS_LOOP = false, typename Body> KM_DEVICE void unrolled(Body body) {
    if constexpr (AS_LOOP) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            body(i);
    } else if constexpr (COUNT > 0) {
        unrolled<COUNT - 1>(body);
        body(COUNT - 1);
    }
}

// Offsets in shared memory. A tile's swizzle relies on its starting at a multiple of 128 bytes.
constexpr int B_BYTES = BFormat::PACKED ? (BTile::BYTES + 127) / 128 * 128 : BTile::BYTES;

KM_DEVICE u32 b_stage(int slot) {
    return slot * (B_BYTES + ATile::BYTES);
}

KM_DEVICE u32 a_stage(int slot) {
    return b_stage(slot) + B_BYTES;
}

// A thread's share of both operands' copies.
struct Copier {
    BLoader<LOADER_THREADS> b;
    ALoader<LOADER_THREADS> a;

    KM_METHOD Copier(const km_gemm_params &p, const Tile &tile, u32 thread)
        : b(p, tile, thread), a(p, tile, thread) {}

    KM_METHOD void start(int slot, int slice = 0, int slices = 1) {
        b.start(b_stage(slot), slice, slices);
        a.start(a_stage(slot), slice, slices);
    }

    KM_METHOD void finish(int slot) {
        b.finish(b_stage(slot));
        a.finish(a_stage(slot));
#if ASYNC_COPY
        group_copies();
#endif
    }

    // Waits for this thread's share of every stage but the newest PENDING.
    template <int PENDING> KM_METHOD void wait() {
#if ASYNC_COPY
        wait_for_copies<PENDING>();
#endif
    }
};

KM_DEVICE int first_row_of_warp(u32 thread) {
    return thread / KM_WARP / WARPS_N * WARP_M;
}

// One warp's WARP_M by WARP_N of the tile.
template <typename Family> struct WarpProduct {
    static constexpr int DOWN = WARP_N / Family::N;
    static constexpr int ACROSS = WARP_M / Family::M;
    static constexpr int DEEP = STEP_K / Family::K;

    int first_m, first_n, lane;
#if !B_FORMAT
    u32 b_offset = Family::b_offset(first_n, lane);
#endif
    u32 a_offset;
    u32 b[2][DEEP][DOWN * Family::B_WORDS];
    u32 a[2][DEEP][ACROSS * Family::A_WORDS];
    float sums[DOWN][ACROSS][Family::SUMS] = {};
    float partials[DOWN][ACROSS][Family::SUMS] = {}; // of the current block of FP8
    float b_scales[DOWN][BRANCHES] = {};
    float a_scales[ACROSS][Family::SUMS] = {};

    KM_METHOD explicit WarpProduct(u32 thread)
        : first_m(first_row_of_warp(thread)), first_n(thread / KM_WARP % WARPS_N * WARP_N),
          lane(thread % KM_WARP), a_offset(Family::a_offset(first_m, lane)) {}

    // `k_left` is what remains of K from the start of the stage.
    KM_METHOD void read(int slot, int step, int k_left) {
#pragma unroll
        for (int d = 0; d < DEEP; d++) {
            const int k = step * STEP_K + d * Family::K;
#if B_FORMAT
#pragma unroll
            for (int i = 0; i < DOWN; i++)
                Family::expand_b(&b[step % 2][d][i * Family::B_WORDS], b_stage(slot), first_n + i * Family::N,
                                 lane, k, k_left);
#else
            Family::B::template read<WARP_N>(b[step % 2][d], b_stage(slot) + b_offset, k);
#endif
            Family::A::template read<WARP_M>(a[step % 2][d], a_stage(slot) + a_offset, k);
        }
    }

    // No fragment's share of one branch of b straddles two blocks of scales.
    KM_METHOD void load_block_scales(const km_gemm_params &p, const Tile &tile, int block) {
        const bool inside = block < (size_k(p) + KM_FP8_BLOCK - 1) / KM_FP8_BLOCK;
#pragma unroll
        for (int i = 0; i < DOWN * BRANCHES; i++) {
            const u32 n = b_row(p, tile, first_n + i / BRANCHES * Family::N + i % BRANCHES * 8);
            b_scales[i / BRANCHES][i % BRANCHES] =
                inside ? *address<const float>(p.b_scale, tile.batch, n / KM_FP8_BLOCK, block) : 0.0f;
        }
#pragma unroll
        for (int j = 0; j < ACROSS; j++) {
#pragma unroll
            for (int s = 0; s < Family::SUMS; s++) {
                const int m = tile.m + first_m + j * Family::M + Family::sum_m(lane, s);
                a_scales[j][s] = inside && m < tile.rows_end(p)
                                     ? *address<const float>(p.a_scale, tile.batch, a_row(p, m), block)
                                     : 0.0f;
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

    KM_METHOD void add_partials() {
        for_each_sum([&](int i, int j, int s) {
            const float partial =
                Family::GAIN == 1 ? partials[i][j][s] : mul_rn(partials[i][j][s], Family::GAIN);
            const float b_scale =
                TileColumn(Family::sum_n(lane, s)).branch ? b_scales[i][BRANCHES - 1] : b_scales[i][0];
            sums[i][j][s] = add_partial(sums[i][j][s], partial, combine_scales(a_scales[j][s], b_scale));
            partials[i][j][s] = 0.0f;
        });
    }

    KM_METHOD void multiply(const km_gemm_params &p, const Tile &tile, int stage, int step) {
#pragma unroll
        for (int d = 0; d < DEEP; d++) {
            const int k = step * STEP_K + d * Family::K;
            if (BLOCK_SCALED && k % KM_FP8_BLOCK == 0)
                load_block_scales(p, tile, stage * (TILE_K / KM_FP8_BLOCK) + k / KM_FP8_BLOCK);
#pragma unroll
            for (int i = 0; i < DOWN; i++)
#pragma unroll
                for (int j = 0; j < ACROSS; j++)
                    Family::multiply(FP8 ? partials[i][j] : sums[i][j], &b[step % 2][d][i * Family::B_WORDS],
                                     &a[step % 2][d][j * Family::A_WORDS]);
            if (FP8 && (k + Family::K) % KM_FP8_BLOCK == 0)
                add_partials();
        }
    }

    KM_METHOD void write_sums() {
        for_each_sum([&](int i, int j, int s) {
            *shared_sum(first_m + j * Family::M + Family::sum_m(lane, s),
                        first_n + i * Family::N + Family::sum_n(lane, s)) = sums[i][j][s];
        });
    }
};

// Warps with different jobs wait at different places in the code, which sync_block does not allow.
KM_DEVICE void sync_jobs() {
#if LOADER_WARPS
    sync_threads_anywhere<THREADS>();
#else
    sync_block();
#endif
}

// The main loop of a warp that MULTIPLIES, COPIES, or does both or neither. It leaves the sums in shared
// memory.
template <typename Family, bool MULTIPLIES, bool COPIES>
KM_DEVICE void walk_k(const km_gemm_params &p, const Tile &tile, u32 thread) {
    Copier copier(p, tile, thread);
    WarpProduct<Family> product(thread);
    wait_for_previous_kernel();
    release_next_kernel();
    if constexpr (COPIES) {
#pragma unroll 1
        for (int slot = 0; slot < STAGES - 1; slot++) {
            copier.start(slot);
            copier.finish(slot);
        }
        copier.wait<STAGES - 2>();
    }
    sync_jobs();
    if constexpr (MULTIPLIES)
        product.read(0, 0, size_k(p));

    // The barrier comes before a stage's last step, whose operands are in registers by then. So it both
    // publishes the next stage and frees this one's slot, and the last step hides the reads that follow it.
    constexpr int SLICES = MULTIPLIES && ASYNC_COPY ? STEPS - 1 : 1;
    const int stages = (size_k(p) + TILE_K - 1) / TILE_K;
    int slot = 0, free_slot = STAGES - 1;
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++) {
        unrolled<STEPS - 1, TRANSPOSING && !COPIES>([&](int step) {
            if constexpr (MULTIPLIES)
                product.read(slot, step + 1, size_k(p) - stage * TILE_K);
            if (COPIES && step < SLICES)
                copier.start(free_slot, step, SLICES);
            if constexpr (MULTIPLIES)
                product.multiply(p, tile, stage, step);
        });
        if constexpr (COPIES) {
            copier.finish(free_slot);
            copier.wait<STAGES - 2>();
        }
        sync_jobs();
        free_slot = slot;
        slot = slot == STAGES - 1 ? 0 : slot + 1;
        if constexpr (MULTIPLIES) {
            product.read(slot, 0, size_k(p) - (stage + 1) * TILE_K);
            product.multiply(p, tile, stage, STEPS - 1);
        }
    }

    // The sums take the place of the ring, where zeros from beyond the end of K may still be arriving.
    if constexpr (COPIES)
        copier.wait<0>();
    sync_jobs();
    if constexpr (MULTIPLIES)
        product.write_sums();
}

// FP32 is short of shared-memory bandwidth, so a warp whose rows all lie beyond a leaves it to the others.
KM_DEVICE bool is_idle(const km_gemm_params &p, const Tile &tile, u32 thread) {
    return A_DTYPE == F32 && thread < MATH_THREADS && first_row_of_warp(thread) >= tile.rows_end(p) - tile.m;
}

template <typename Family> KM_DEVICE void compute_tile(const km_gemm_params &p) {
    const u32 index = blockIdx.y * gridDim.x + blockIdx.x;
    // The grouped schedule keeps its table where the ring will be. Even a block without a tile waits. If no
    // block did, this kernel could end before the previous one, and the next would read unfinished results.
    if constexpr (GROUPED) {
        wait_for_previous_kernel();
        prepare_schedule(p, shared_memory(), TILE_M);
        sync_block();
    }
    if (index >= tile_count(p, shared_memory()))
        return;
    const Tile tile = tile_at(p, shared_memory(), index, TILE_M, TILE_N / BRANCHES);
    if constexpr (GROUPED)
        sync_block();
    if constexpr (!LOADER_WARPS)
        walk_k<Family, true, true>(p, tile, threadIdx.x);
    else if (is_idle(p, tile, threadIdx.x))
        walk_k<Family, false, false>(p, tile, threadIdx.x);
    else if (threadIdx.x < MATH_THREADS)
        walk_k<Family, true, false>(p, tile, threadIdx.x);
    else
        walk_k<Family, false, true>(p, tile, threadIdx.x - MATH_THREADS);
    sync_block();
#if PATCHES
    if (p.patches.has_planes)
        return store_shared_planes<THREADS>(p, tile);
#endif
    store_shared_sums<THREADS>(p, tile);
}
