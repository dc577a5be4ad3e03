// The epilogue: scale, add the bias, round, and write a warpgroup's part of a tile.
#pragma once

#include "gemm/hopper/multiply.cuh"

constexpr bool OUTER = SCALING == KM_SCALING_OUTER;

// A tile's outer scales and bias. They are requested before the walk along K, which hides their latency. A
// thread holds those of its own rows of P, and fetches a share of those along Q for its warpgroup.
struct Finisher {
    static constexpr int SHARE = (TILE_Q + 127) / 128;
    float p_scale[MMAS][2], q_scale[SHARE], p_bias[MMAS][2];
    u32 p_bias_bits[MMAS][2], q_bias_bits[SHARE];
    Place place;

    static KM_METHOD float scale_at(const km_gemm_params &p, const Corner &corner, bool of_b, int offset) {
        if constexpr (!OUTER)
            return 1.0f;
        return of_b ? column_scale(p, corner.batch, corner.n + offset)
                    : row_scale(p, corner.batch, corner.m + offset);
    }

    KM_METHOD Finisher(const km_gemm_params &p, const Corner &corner, Place where) : place(where) {
#pragma unroll
        for (int i = 0; i < MMAS * 2; i++) {
            const int row = place.row(i / 2, i % 2);
            p_scale[i / 2][i % 2] = scale_at(p, corner, SWAP, row);
            p_bias_bits[i / 2][i % 2] = SWAP ? load_bias_bits(p, corner.n + row) : 0;
        }
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            const int row = i * 128 + threadIdx.x % 128;
            q_scale[i] = scale_at(p, corner, !SWAP, row);
            q_bias_bits[i] = SWAP ? 0 : load_bias_bits(p, corner.n + row);
        }
    }

    KM_METHOD Terms &terms() const {
        return reinterpret_cast<Terms *>(shared_memory() + TERMS_AT)[place.group];
    }

    // Call after the walk along K.
    KM_METHOD void prepare(const km_gemm_params &p) {
        if constexpr (SWAP) {
#pragma unroll
            for (int i = 0; i < MMAS * 2; i++)
                p_bias[i / 2][i % 2] = bias_of_bits(p, p_bias_bits[i / 2][i % 2]);
            pin(p_bias);
        }
        if (!OUTER && (SWAP || !p.bias))
            return;
        sync_warpgroup(place.group); // nobody still reads the last tile's
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            const int row = i * 128 + threadIdx.x % 128;
            if (row < TILE_Q) {
                terms().scale[row] = q_scale[i];
                terms().bias[row] = bias_of_bits(p, q_bias_bits[i]);
            }
        }
        sync_warpgroup(place.group);
    }

    // Items 4 * octet to 4 * octet + 3 of one instruction's sums, ready for rounding.
    KM_METHOD void values(const km_gemm_params &p, const Sums &sums, int mma, int octet,
                          float (&out)[4]) const {
        const int column = octet * 8 + place.column();
        float2 scale = {1.0f, 1.0f}, bias = {0.0f, 0.0f};
        if constexpr (OUTER)
            scale = reinterpret_cast<const float2 &>(terms().scale[column]);
        if (!SWAP && p.bias)
            bias = reinterpret_cast<const float2 &>(terms().bias[column]);
#pragma unroll
        for (int i = 0; i < 4; i++)
            out[i] = finish(sums[mma][octet * 4 + i],
                            combine_scales(p_scale[mma][i / 2], i % 2 ? scale.y : scale.x),
                            SWAP    ? p_bias[mma][i / 2]
                            : i % 2 ? bias.y
                                    : bias.x);
    }
};

#if SLAB_Q == 0

// A small tile goes straight from registers to memory. Its P is the output's columns.
KM_DEVICE void store_tile(const km_gemm_params &p, const Corner &corner, const Finisher &finisher,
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

KM_DEVICE u32 slab_offset_pq(u32 p, u32 q) {
    return SWAP ? slab_offset(q, p) : slab_offset(p, q);
}

KM_DEVICE void fill_slab(const km_gemm_params &p, const Finisher &finisher, const Sums &sums, int mma,
                         int first_q, u8 *slab) {
    const Place place = finisher.place;
#pragma unroll
    for (int q = 0; q < SLAB_Q; q += 16) {
        const int second = q + 8 < SLAB_Q ? 8 : 0; // a last lone octet is written twice
        float values[2][4];
        finisher.values(p, sums, mma, (first_q + q) / 8, values[0]);
        finisher.values(p, sums, mma, (first_q + q + second) / 8, values[1]);
        if constexpr (OUT_DTYPE == F32) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                *reinterpret_cast<float *>(slab +
                                           slab_offset_pq(place.warp * 16 + i / 2 % 2 * 8 + place.lane / 4,
                                                          q + i / 4 * second + place.column() + i % 2)) =
                    values[i / 4][i % 4];
        } else {
            u32 pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                pairs[i] = narrow_pair<OUT_DTYPE>(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
            const u32 lane = place.lane, line = lane % 8;
            const u32 offset = slab_offset_pq(place.warp * 16 + (lane & 8) + (SWAP ? 0 : line),
                                              q + lane / 16 * second + (SWAP ? line : 0));
            store_matrices<SWAP>(shared_address(slab) + offset, pairs);
        }
    }
}

// For a slab that the copy engine cannot write.
KM_DEVICE void scatter_slab(const km_gemm_params &p, const Corner &at, const u8 *slab) {
#pragma unroll 1
    for (u32 i = threadIdx.x % 128; i < SLAB_M * SLAB_N; i += 128) {
        const int m = i / SLAB_N, n = i % SLAB_N;
        if (at.m + m < p.m && at.n + n < size_n(p))
            *address<Output>(p.out, at.batch, at.m + m, at.n + n) =
                *reinterpret_cast<const Output *>(slab + slab_offset(m, n));
    }
}

// Slabs rotate through the warpgroup's SLOTS buffers, and the last ones drain behind the next tile's work.
static_assert(MMAS * SLABS_PER_MMA % SLOTS == 0);
KM_DEVICE void store_tile(const km_gemm_params &p, const Corner &corner, const Finisher &finisher,
                          const Sums &sums) {
    const Place place = finisher.place;
#pragma unroll
    for (int i = 0; i < MMAS * SLABS_PER_MMA; i++) {
        const int mma = i / SLABS_PER_MMA, first_p = place.first_row(mma),
                  first_q = i % SLABS_PER_MMA * SLAB_Q;
        const Corner at = {corner.batch, corner.m + (SWAP ? first_q : first_p),
                           corner.n + (SWAP ? first_p : first_q)};
        u8 *slab = shared_memory() + SLABS_AT + (place.group * SLOTS + i % SLOTS) * SLAB_BYTES;
        if (place.warp == 0)
            wait_for_stores<SLOTS - 1>();
        sync_warpgroup(place.group);
        if (SLAB_P == 64 || place.warp * 16 < SLAB_P)
            fill_slab(p, finisher, sums, mma, first_q, slab);
        publish_shared();
        sync_warpgroup(place.group);
        // The engine writes whole 16-byte units, so it would overrun a row that ends within one.
        if (!p.out_aligned || (size_n(p) * sizeof(Output) % 16 && at.n + SLAB_N > size_n(p))) {
            scatter_slab(p, at, slab);
        } else if (place.warp == 0 && elect_one()) {
#pragma unroll
            for (int n = 0; n < SLAB_N; n += BOX_N)
                store_box({p.tile_maps[2], at.n + n, at.m, 0, at.batch},
                          shared_address(slab) + slab_offset(0, n));
        }
        // Even an empty group counts. A second election here would make ptxas doubt that the warp stays
        // together, and move the walk along K out of uniform registers.
        if (place.warp == 0)
            commit_stores();
    }
}

#endif
