// What makes the tiled GEMM a convolution. Row m of a is the patch of the input that output pixel m covers:
// the channels of each tap in turn. It is never stored, but gathered on its way to shared memory. The batch
// is the convolution's groups, and m counts through the pixels of all images.
#pragma once

#include "gemm/portable/operand.cuh"
#include "gemm/portable/store.cuh"

// Each tap has whole packets of channels, so a packet lies either in the image or in its padding.
template <int THREADS> struct PatchLoader : Loader<ATile, false, THREADS> {
    using Base = Loader<ATile, false, THREADS>;

    // Where a patch's first tap lies, which may be in the padding.
    struct Corner {
        int at[KM_SPATIAL_RANK];
        u32 packet; // from the start of the group's input, modulo 2^32
    };

    const km_gemm_params &p;
    const Packet *input;
    Corner corners[Base::PASSES];
    Corner tap; // this stage's, from the corner
    bool has_tap;

    KM_METHOD PatchLoader(const km_gemm_params &params, const Tile &tile, u32 thread)
        : Base(params, tile, thread), p(params),
          input(reinterpret_cast<const Packet *>(address<const Element>(p.a, tile.batch, 0, 0))) {
#pragma unroll
        for (int pass = 0; pass < Base::PASSES; pass++) {
            // Rows past the end repeat the last.
            u32 index = tile.m + smaller(this->line + pass * Base::DOWN, p.m - 1 - tile.m);
            corners[pass].packet = 0;
#pragma unroll
            for (int i = KM_SPATIAL_RANK - 1; i >= 0; i--) {
                const km_patch_axis &axis = p.patches.axes[i];
                const u32 rest = divide(index, axis.outputs);
                corners[pass].at[i] = int(index * axis.stride - axis.padding);
                corners[pass].packet += u32(corners[pass].at[i]) * axis.packets;
                index = rest;
            }
            corners[pass].packet += index * p.patches.image_packets;
        }
    }

    KM_METHOD void find_tap() {
        has_tap = this->k_left > 0;
        tap.packet = u32(p.k - this->k_left) / PER_PACKET;
        u32 index = divide(tap.packet, p.patches.tap_packets);
#pragma unroll
        for (int i = KM_SPATIAL_RANK - 1; i >= 0; i--) {
            const km_patch_axis &axis = p.patches.axes[i];
            const u32 rest = i > 0 ? divide(index, axis.taps) : 0;
            tap.at[i] = int(index * axis.dilation);
            tap.packet += u32(tap.at[i]) * axis.packets;
            index = rest;
        }
    }

    KM_METHOD void start(u32 tile, int slice, int slices) {
        if (slice == 0)
            find_tap();
#pragma unroll
        for (int pass = 0; pass < Base::PASSES; pass++) {
            if (pass * slices / Base::PASSES != slice || !this->has_line(pass))
                continue;
            bool inside = has_tap;
#pragma unroll
            for (int i = 0; i < KM_SPATIAL_RANK; i++)
                inside &= u32(corners[pass].at[i]) + u32(tap.at[i]) < p.patches.axes[i].size;
            const Packet *from = input + (inside ? corners[pass].packet + tap.packet : 0);
            if constexpr (!Base::ASYNC)
                this->in_transit[pass] =
                    this->fetch(reinterpret_cast<const Element *>(from), inside ? PER_PACKET : 0);
#if ASYNC_COPY
            else
                copy_async(this->destination(tile, pass), reinterpret_cast<const u8 *>(from),
                           inside ? sizeof(Packet) : 0);
#endif
        }
    }
};

// The store for an output whose rows no one stride walks, as where each image has a plane for each channel.
// Adjacent threads take adjacent pixels.
template <int THREADS> KM_DEVICE void store_shared_planes(const km_gemm_params &p, const Tile &tile) {
    using Out = element<OUT_DTYPE>;
    constexpr int RUN = 4, ACROSS = THREADS / TILE_M;
    static_assert(ACROSS > 0);
    const int row = threadIdx.x % TILE_M;
    if (threadIdx.x >= ACROSS * TILE_M || row >= p.m - tile.m)
        return;
    u32 pixel = tile.m + row;
    const u32 image = divide(pixel, p.patches.out_pixels);
    Out *first = address<Out>(p.out, tile.batch, pixel, tile.n) + image * p.patches.out_image_stride;
    const int columns = smaller(p.n - tile.n, TILE_N);
#pragma unroll 2
    for (int column = threadIdx.x / TILE_M * RUN; column < columns; column += ACROSS * RUN) {
        const Packet four = *reinterpret_cast<const Packet *>(shared_sum(row, column));
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            const float bias = bias_of_bits(p, load_bias_bits(p, tile, column + i));
            if (column + i < columns)
                first[(column + i) * p.out.column_stride] =
                    narrow<OUT_DTYPE>(finish(bits_float(four.word[i]), 1.0f, bias));
        }
    }
}
