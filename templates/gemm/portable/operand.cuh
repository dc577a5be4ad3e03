// One operand of a tiled GEMM: how a stage of it lies in shared memory, and how it gets there.
#pragma once

#include "gemm/portable/constants.cuh"
#if ASYNC_COPY
#include "primitives/async_copy.cuh"
#endif

// In shared memory, both operands have elements of this size.
using Element = AFormat::Element;
constexpr int ELEMENT_BYTES = sizeof(Element);
constexpr int PER_PACKET = sizeof(Packet) / ELEMENT_BYTES;
constexpr bool RAGGED_K = SHAPE_K == 0 || SHAPE_K % PER_PACKET != 0;
constexpr int PER_WORD = sizeof(u32) / ELEMENT_BYTES;

// ROWS by TILE_K elements, in the operand's own major order unless the kernel is TRANSPOSING. A line is a run
// that is contiguous here.
template <int ROWS, bool SOURCE_K_MAJOR> struct SharedTile {
    static constexpr bool K_MAJOR = SOURCE_K_MAJOR && !TRANSPOSING;
    static constexpr bool TRANSPOSED = SOURCE_K_MAJOR && TRANSPOSING;
    static constexpr int PITCH = (K_MAJOR ? TILE_K : ROWS) * ELEMENT_BYTES;

    // Where a warp reads across lines, their packets are permuted so that the same packet of eight lines
    // covers every bank. In FP32 with K down the lines, it reads along one.
    static constexpr bool SWIZZLED = K_MAJOR || A_DTYPE != F32;
    static_assert(TRANSPOSED || (PITCH >= 16 && (PITCH & (PITCH - 1)) == 0),
                  "a line must be a power of two of packets");

    // A warp that transposes writes across lines, to one of every PER_PACKET. Padding after each such group
    // of lines, 128 bytes in all, spreads it over the banks.
    static constexpr int PADDING = TRANSPOSED ? 128 * PER_PACKET / TILE_K : 0;
    static_assert(PADDING % sizeof(Packet) == 0);
    static constexpr int BYTES = ROWS * TILE_K * ELEMENT_BYTES + TILE_K / PER_PACKET * PADDING;

    KM_DEVICE u32 swizzle(u32 line) {
        return !SWIZZLED ? 0 : PITCH >= 128 ? line % 8 * 16 : line * PITCH / 128 % (PITCH / 16) * 16;
    }

    KM_DEVICE u32 offset_of(u32 row, u32 k) {
        const u32 line = K_MAJOR ? row : k;
        return line * PITCH + line / PER_PACKET * PADDING +
               ((K_MAJOR ? k : row) * ELEMENT_BYTES ^ swizzle(line));
    }

    // The element that lies `rows` and `k` beyond the one at `offset` in shared memory. With constant
    // distances this costs next to nothing. A distance must be a multiple of 8 lines, or share no bit with
    // the position.
    KM_DEVICE u8 *beyond(u32 offset, u32 rows, u32 k) {
        if constexpr (!SWIZZLED)
            return shared_memory() + offset + offset_of(rows, k);
        const u32 lines = K_MAJOR ? rows : k;
        const u32 bytes = (K_MAJOR ? k : rows) * ELEMENT_BYTES;
        return shared_memory() + (offset ^ swizzle(lines) ^ bytes % 128) +
               (lines * PITCH + bytes / 128 * 128);
    }

    // Stores a packet of the operand, whose first element belongs at `to`.
    KM_DEVICE void write(u8 *to, const Packet &packet) {
        if constexpr (TRANSPOSED) {
#pragma unroll
            for (int k = 0; k < PER_PACKET; k++)
                *reinterpret_cast<u32 *>(to + k * PITCH) = packet.word[k];
        } else {
            *reinterpret_cast<Packet *>(to) = packet;
        }
    }

    // Reads WORDS words along the line from there.
    template <int WORDS> KM_DEVICE void read_line(u32 *words, u32 offset, int rows, int k) {
        struct alignas(4 * WORDS) Run {
            u32 word[WORDS];
        };
        const Run run = *reinterpret_cast<const Run *>(beyond(offset, rows, k));
#pragma unroll
        for (int i = 0; i < WORDS; i++)
            words[i] = run.word[i];
    }

    // Reads WORDS words along K from there.
    template <int WORDS> KM_DEVICE void read(u32 *words, u32 offset, int rows, int k) {
        if constexpr (K_MAJOR) {
            read_line<WORDS>(words, offset, rows, k);
        } else {
            u32 gathered[WORDS] = {};
#pragma unroll
            for (int i = 0; i < WORDS * PER_WORD; i++)
                gathered[i / PER_WORD] |= u32(*reinterpret_cast<const Element *>(beyond(offset, rows, k + i)))
                                          << i % PER_WORD * 8 * ELEMENT_BYTES;
#pragma unroll
            for (int i = 0; i < WORDS; i++)
                words[i] = gathered[i];
        }
    }
};

// One thread's share of the copying of an operand, stage after stage along K. What lies outside the operand
// becomes zeros. Unless the copy is ASYNC, packets wait in registers between `start` and `finish`.
template <typename Shared, bool IS_B, int THREADS> struct Loader {
    static constexpr bool K_MAJOR = IS_B ? B_K_MAJOR : A_K_MAJOR;
    static constexpr bool ASYNC = ASYNC_COPY && !Shared::TRANSPOSED;
    static constexpr int ROWS = IS_B ? TILE_N : TILE_M;
    static constexpr int LINES = K_MAJOR ? ROWS : TILE_K; // as they lie in global memory
    static constexpr int ACROSS = (K_MAJOR ? TILE_K : ROWS) / PER_PACKET;
    static constexpr int DOWN = THREADS / ACROSS; // lines per pass
    static constexpr int PASSES = (LINES + DOWN - 1) / DOWN;
    static_assert(DOWN > 0 && (DOWN & (DOWN - 1)) == 0, "a pass must be a power of two of whole lines");

    // Gathered rows, and a gate's, are not evenly spaced, so each pass then has the index of its own.
    static constexpr bool INDEXED = IS_B ? BRANCHES > 1 : GATHER;
    static_assert(K_MAJOR || !INDEXED);

    const Element *source;
    int row_indices[INDEXED ? PASSES : 1];
    i64 line_stride;
    i64 element_stride;
    int line;
    int rows_left; // counted from this thread's first packet
    int k_left;
    u32 offset;
    Packet in_transit[ASYNC ? 1 : PASSES];

    KM_METHOD Loader(const km_gemm_params &p, const Tile &tile, u32 thread) {
        const km_gemm_view &view = IS_B ? p.b : p.a;
        line = thread / ACROSS;
        const int along = thread % ACROSS * PER_PACKET;
        const int row = K_MAJOR ? line : along;
        const int k = K_MAJOR ? along : line;
        line_stride = K_MAJOR ? view.row_stride : view.column_stride;
        element_stride = UNALIGNED ? view.column_stride : 1;
        source = address<const Element>(view, tile.batch, 0, 0) + along * element_stride;
        k_left = size_k(p) - k;
        // b_row repeats the last row, so all the lines of a gate's b lie inside it.
        rows_left = (!IS_B ? tile.rows_end(p) - tile.m : INDEXED ? TILE_N : size_n(p) - tile.n) - row;
        if constexpr (INDEXED) {
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++)
                row_indices[pass] = pass * DOWN >= rows_left ? 0
                                    : IS_B                   ? b_row(p, tile, row + pass * DOWN)
                                                             : a_row(p, tile.m + row + pass * DOWN);
        } else {
            source += (IS_B ? tile.n : tile.m) * view.row_stride + line * line_stride;
        }
        offset = Shared::offset_of(row, k);
    }

    KM_METHOD bool has_line(int pass) const {
        return (pass + 1) * DOWN <= LINES || line + pass * DOWN < LINES;
    }

    KM_METHOD u8 *destination(u32 tile, int pass) const {
        return Shared::beyond(tile + offset, K_MAJOR ? pass * DOWN : 0, K_MAJOR ? 0 : pass * DOWN);
    }

    // How many elements of a pass's packet lie inside the operand. WHOLE promises all or none.
    template <bool WHOLE> KM_METHOD int elements_inside(int pass) const {
        const int along = K_MAJOR ? k_left : rows_left;
        const int lines = along <= 0 ? 0 : K_MAJOR ? rows_left : k_left;
        const bool whole = WHOLE || along >= PER_PACKET;
        return pass * DOWN >= lines ? 0 : whole ? PER_PACKET : along;
    }

    KM_METHOD Packet fetch(const Element *from, int count) const {
        if (!UNALIGNED && count == PER_PACKET)
            return *reinterpret_cast<const Packet *>(from);
        u64 low = 0, high = 0;
        const auto add = [&](int i) {
            const u64 bits = u64(from[i * element_stride]) << i % (PER_PACKET / 2) * 8 * ELEMENT_BYTES;
            low |= i < PER_PACKET / 2 ? bits : 0;
            high |= i < PER_PACKET / 2 ? 0 : bits;
        };
        if (count == PER_PACKET) {
#pragma unroll
            for (int i = 0; i < PER_PACKET; i++)
                add(i);
        } else {
#pragma unroll 1
            for (int i = 0; i < count; i++)
                add(i);
        }
        return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}};
    }

    template <bool WHOLE> KM_METHOD void start_passes(u32 tile, int slice, int slices) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (pass * slices / PASSES != slice)
                continue;
            const Element *from = source;
            if constexpr (INDEXED)
                from += row_indices[pass] * line_stride;
            else
                source += DOWN * line_stride;
            if (!has_line(pass))
                continue;
            const int count = elements_inside<WHOLE>(pass);
            if constexpr (!ASYNC)
                in_transit[pass] = fetch(from, count);
#if ASYNC_COPY
            else
                copy_async(destination(tile, pass), reinterpret_cast<const u8 *>(from),
                           count * ELEMENT_BYTES);
#endif
        }
    }

    // Starts one of `slices` equal slices of a stage. A warp that transposes has many loads to overlap, so it
    // looks for the end of K once, and not between each two.
    KM_METHOD void start(u32 tile, int slice, int slices) {
        if (Shared::TRANSPOSED && RAGGED_K && k_left >= PER_PACKET)
            start_passes<true>(tile, slice, slices);
        else
            start_passes<K_MAJOR && !RAGGED_K>(tile, slice, slices);
    }

    // Follows the last slice, and moves on to the next stage.
    KM_METHOD void finish(u32 tile) {
        if constexpr (!ASYNC) {
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++)
                if (has_line(pass))
                    Shared::write(destination(tile, pass), in_transit[pass]);
        }
        source +=
            TILE_K * (K_MAJOR ? element_stride : line_stride) - (INDEXED ? 0 : PASSES * DOWN * line_stride);
        k_left -= TILE_K;
    }
};

using ATile = SharedTile<TILE_M, A_K_MAJOR>;
