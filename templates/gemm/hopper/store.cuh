// Rounding and writing a warpgroup's part of a tile.
#pragma once

#include "gemm/hopper/finish.cuh"

constexpr int ALL_STEPS = -1;

#if SLAB_Q == 0

// A small tile goes straight from registers to memory. Its P is the output's columns.
struct Writer {
    KM_METHOD void store(const km_gemm_params &p, const Corner &corner, const Finisher &finisher,
                         const Sums &sums) {
        static_assert(SWAP);
        const Place place = finisher.place;
        const int m = corner.m + place.column();
        const int columns = min(TILE_P, size_n(p) - corner.n);
#pragma unroll
        for (int mma = 0; mma < MMAS; mma++) {
            Output *to = address<Output>(p.out, corner.batch, m, corner.n + place.row(mma, 0));
#pragma unroll
            for (int octet = 0; octet < TILE_Q / 8; octet++, to += 8 * p.out.row_stride) {
                float values[4];
                finisher.values(p, sums, mma, octet, values);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    if (place.row(mma, i / 2) < columns && octet * 8 + i % 2 < p.m - m)
                        to[i % 2 * p.out.row_stride + i / 2 * 8 * p.out.column_stride] =
                            narrow<OUT_DTYPE>(values[i]);
            }
        }
    }

    KM_METHOD void catch_up(const km_gemm_params &, Place, int) {}
};

#else

// In shared memory a slab is swizzled boxes, 128 bytes wide, side by side. One of any other width is a plain
// box.
constexpr int SLAB_M = SWAP ? SLAB_Q : SLAB_P;
constexpr int SLAB_N = SWAP ? SLAB_P : SLAB_Q;
constexpr bool SWIZZLED = SLAB_N * sizeof(Output) % 128 == 0;
constexpr int BOX_N = SWIZZLED ? 128 / sizeof(Output) : SLAB_N;
constexpr int SLABS_PER_MMA = TILE_Q / SLAB_Q;
static_assert(SLAB_P % 16 == 0 && TILE_P % SLAB_P == 0 && SLAB_Q % 8 == 0 && TILE_Q % SLAB_Q == 0);

KM_DEVICE u32 slab_offset(u32 m, u32 n) {
    if constexpr (!SWIZZLED)
        return (m * SLAB_N + n) * sizeof(Output);
    return n / BOX_N * SLAB_M * 128 + swizzled((m * BOX_N + n % BOX_N) * sizeof(Output));
}

// At row first_q + q of Q. The first is a constant, kept apart so that one register serves all its values.
KM_DEVICE u32 slab_offset_pq(u32 p, u32 first_q, u32 q) {
    return SWAP ? slab_offset(q, p) + slab_offset(first_q, 0)
                : slab_offset(p, first_q % BOX_N + q) + slab_offset(0, first_q / BOX_N * BOX_N);
}

// A thread's share of a slab, rounded to the output's type. For each 16 rows of Q it has 8 values.
struct Rounded {
    u32 words[(SLAB_Q + 15) / 16][2 * sizeof(Output)];

    // A last lone octet is written twice.
    static KM_METHOD int second_octet(int q) {
        return q + 8 < SLAB_Q ? 8 : 0;
    }

    KM_METHOD void take(const km_gemm_params &p, const Finisher &finisher, const Sums &sums, int mma,
                        int first_q, int q) {
        float values[2][4];
        finisher.values(p, sums, mma, (first_q + q) / 8, values[0]);
        finisher.values(p, sums, mma, (first_q + q + second_octet(q)) / 8, values[1]);
#pragma unroll
        for (int i = 0; i < 2 * sizeof(Output); i++)
            if constexpr (OUT_DTYPE == F32)
                words[q / 16][i] = float_bits(values[i / 4][i % 4]);
            else
                words[q / 16][i] =
                    narrow_pair<OUT_DTYPE>(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
    }

    KM_METHOD void put(Place place, int q, u8 *slab) const {
        const u32 lane = place.lane, line = lane % 8;
        if constexpr (OUT_DTYPE == F32) {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const u32 offset = slab_offset_pq(place.warp * 16 + i / 2 % 2 * 8 + place.lane / 4,
                                                  q + i / 4 * second_octet(q), place.column() + i % 2);
                store_word(shared_address(slab) + offset, words[q / 16][i]);
            }
        } else {
            const u32 offset = slab_offset_pq(place.warp * 16 + (lane & 8) + (SWAP ? 0 : line), q,
                                              lane / 16 * second_octet(q) + (SWAP ? line : 0));
            store_matrices<SWAP>(shared_address(slab) + offset, words[q / 16]);
        }
    }
};

// For a slab that TMA cannot write.
KM_DEVICE void scatter_slab(const km_gemm_params &p, const Corner &at, int rows, const u8 *slab) {
#pragma unroll 1
    for (u32 i = threadIdx.x % 128; i < rows * SLAB_N; i += 128) {
        const int m = i / SLAB_N, n = i % SLAB_N;
        if (at.m + m < p.m && at.n + n < size_n(p))
            *address<Output>(p.out, at.batch, at.m + m, at.n + n) =
                *reinterpret_cast<const Output *>(slab + slab_offset(m, n));
    }
}

// Slabs rotate through the warpgroup's SLOTS buffers, and the last ones drain behind the next tile's work.
// fill(q, slab) writes 16 rows of Q.
constexpr int SLABS = MMAS * SLABS_PER_MMA;
static_assert(SLABS % SLOTS == 0 && (!FLEXIBLE || SLOTS == 1));
template <typename Fill>
KM_DEVICE void store_slab(const km_gemm_params &p, const Corner &corner, Place place, int index, Fill fill) {
    const int first_p = place.first_row(index / SLABS_PER_MMA), first_q = index % SLABS_PER_MMA * SLAB_Q;
    const Corner at = {corner.batch, corner.m + (SWAP ? first_q : first_p),
                       corner.n + (SWAP ? first_p : first_q)};
    u8 *slab = shared_memory() + SLABS_AT + (place.group * SLOTS + index % SLOTS) * SLAB_BYTES;
    const int rows = FLEXIBLE ? min(SLAB_M, tile_m(p) - first_q) : SLAB_M;
    if (rows <= 0)
        return;
    // A flexible tile may need many low boxes, which the warps share.
    const bool sends = FLEXIBLE || place.warp == 0;
    const int box_rows = FLEXIBLE ? p.store_rows : SLAB_M;
    if (sends)
        wait_for_stores<SLOTS - 1>();
    sync_warpgroup(place.group);
    if (SLAB_P == 64 || place.warp * 16 < SLAB_P) {
#pragma unroll
        for (int q = 0; q < SLAB_Q; q += 16)
            fill(q, slab);
    }
    publish_shared();
    sync_warpgroup(place.group);
    // The engine writes whole 16-byte units, so it would overrun a row that ends within one.
    if (!p.out_aligned || (size_n(p) * sizeof(Output) % 16 && at.n + SLAB_N > size_n(p))) {
        scatter_slab(p, at, rows, slab);
    } else if (sends && elect_one()) {
#pragma unroll 1
        for (int m = FLEXIBLE ? place.warp * box_rows : 0; m < rows; m += 4 * box_rows)
#pragma unroll
            for (int n = 0; n < SLAB_N; n += BOX_N)
                store_box({p.tensor_maps[2], at.n + n, at.m + m, 0, at.batch},
                          shared_address(slab) + slab_offset(0, n) + m * BOX_N * sizeof(Output));
    }
    // Even an empty group counts. A second election here would make ptxas doubt that the warp stays
    // together, and move the walk along K out of uniform registers.
    if (sends)
        commit_stores();
}

// All blocks finish their tiles at about the same time, so a slot takes long to drain. A tile's last
// HELD_SLABS need not wait for one: they stay in registers until the next tile is under way.
struct Writer {
    Rounded held[HELD_SLABS ? HELD_SLABS : 1];
    Corner held_corner = {-1, 0, 0};

    KM_METHOD void store(const km_gemm_params &p, const Corner &corner, const Finisher &finisher,
                         const Sums &sums) {
#pragma unroll
        for (int i = 0; i < SLABS; i++) {
            const int mma = i / SLABS_PER_MMA, first_q = i % SLABS_PER_MMA * SLAB_Q;
            if (i < SLABS - HELD_SLABS) {
                store_slab(p, corner, finisher.place, i, [&](int q, u8 *slab) {
                    Rounded rounded;
                    rounded.take(p, finisher, sums, mma, first_q, q);
                    rounded.put(finisher.place, q, slab);
                });
            } else {
#pragma unroll
                for (int q = 0; q < SLAB_Q; q += 16)
                    held[i - (SLABS - HELD_SLABS)].take(p, finisher, sums, mma, first_q, q);
            }
        }
        held_corner = corner;
    }

    // Call at each step of the next tile's walk along K, or with ALL_STEPS if there is none.
    KM_METHOD void catch_up(const km_gemm_params &p, Place place, int step) {
#pragma unroll
        for (int i = 0; i < HELD_SLABS; i++)
            if (step == ALL_STEPS ||
                (step == u32(stages_of_k(p)) * (i + 1) / (HELD_SLABS + 1) && held_corner.batch >= 0))
                store_slab(p, held_corner, place, SLABS - HELD_SLABS + i,
                           [&](int q, u8 *slab) { held[i].put(place, q, slab); });
    }
};

#endif
