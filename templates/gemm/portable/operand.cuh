// One operand of a tiled GEMM: how a stage of it lies in shared memory, and how it gets there.
#pragma once

#include "gemm/portable/constants.cuh"
#if ASYNC_COPY
#include "primitives/async_copy.cuh"
#endif

using Element = element<A_DTYPE>;
constexpr int ELEMENT_BYTES = sizeof(Element);
constexpr int PER_PACKET = sizeof(Packet) / ELEMENT_BYTES;
constexpr bool RAGGED_K = SHAPE_K == 0 || SHAPE_K % PER_PACKET != 0;
constexpr int PER_WORD = sizeof(u32) / ELEMENT_BYTES;

// ROWS by TILE_K elements, in the operand's own major order. A line is a run that is contiguous in global
// memory. The packets of each line are permuted so that the same packet of eight lines covers every bank.
template <int ROWS, bool IS_K_MAJOR> struct SharedTile {
    static constexpr bool K_MAJOR = IS_K_MAJOR;
    static constexpr int LINES = K_MAJOR ? ROWS : TILE_K;
    static constexpr int PITCH = (K_MAJOR ? TILE_K : ROWS) * ELEMENT_BYTES;
    static constexpr int BYTES = LINES * PITCH;
    static_assert(PITCH >= 16 && (PITCH & (PITCH - 1)) == 0, "a line must be a power of two of packets");

    KM_DEVICE u32 twist(u32 line) {
        return PITCH >= 128 ? line % 8 * 16 : line * PITCH / 128 % (PITCH / 16) * 16;
    }

    KM_DEVICE u32 offset_of(u32 row, u32 k) {
        const u32 line = K_MAJOR ? row : k;
        return line * PITCH + ((K_MAJOR ? k : row) * ELEMENT_BYTES ^ twist(line));
    }

    // The element that lies `rows` and `k` beyond the one at `offset` in shared memory. With constant
    // distances this costs next to nothing. A distance must be a multiple of 8 lines, or share no bit with
    // the position.
    KM_DEVICE u8 *beyond(u32 offset, u32 rows, u32 k) {
        const u32 lines = K_MAJOR ? rows : k;
        const u32 bytes = (K_MAJOR ? k : rows) * ELEMENT_BYTES;
        return shared_memory() + (offset ^ twist(lines) ^ bytes % 128) + (lines * PITCH + bytes / 128 * 128);
    }

    // Reads WORDS words along K from there.
    template <int WORDS> KM_DEVICE void read(u32 *words, u32 offset, int rows, int k) {
        struct alignas(4 * WORDS) Run {
            u32 word[WORDS];
        } run = {};
        if constexpr (K_MAJOR) {
            run = *reinterpret_cast<const Run *>(beyond(offset, rows, k));
        } else {
#pragma unroll
            for (int i = 0; i < WORDS * PER_WORD; i++)
                run.word[i / PER_WORD] |= u32(*reinterpret_cast<const Element *>(beyond(offset, rows, k + i)))
                                          << i % PER_WORD * 8 * ELEMENT_BYTES;
        }
#pragma unroll
        for (int i = 0; i < WORDS; i++)
            words[i] = run.word[i];
    }
};

// How lanes read fragments of FRAGMENT_ROWS where each takes one packet of one row.
template <typename Shared, int FRAGMENT_ROWS> struct PacketReader {
    template <int ROWS> KM_DEVICE void read(u32 *words, u32 offset, int k) {
#pragma unroll
        for (int i = 0; i < ROWS / FRAGMENT_ROWS; i++)
            Shared::template read<4>(words + 4 * i, offset, i * FRAGMENT_ROWS, k);
    }
};

// One thread's share of the copying of an operand, stage after stage along K. What lies outside the operand
// becomes zeros. Without ASYNC_COPY, packets wait in registers between `start` and `finish`.
template <typename Shared, bool IS_B, int THREADS> struct Loader {
    static constexpr bool K_MAJOR = Shared::K_MAJOR;
    static constexpr int ACROSS = Shared::PITCH / sizeof(Packet);
    static constexpr int DOWN = THREADS / ACROSS; // lines per pass
    static constexpr int PASSES = (Shared::LINES + DOWN - 1) / DOWN;
    static_assert(DOWN > 0 && (DOWN & (DOWN - 1)) == 0, "a pass must be a power of two of whole lines");

    // Rows that a gather or the epilogue's parts pick are not evenly spaced, so each pass then has its own.
    static constexpr bool PICKED = IS_B ? PARTS > 1 : GATHER;
    static_assert(K_MAJOR || !PICKED);

    const Element *source;
    int picked_rows[PICKED ? PASSES : 1];
    i64 line_stride;
    i64 element_stride;
    int line;
    int rows_left; // counted from this thread's first packet
    int k_left;
    u32 offset;
    Packet held[ASYNC_COPY ? 1 : PASSES];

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
        // b_row repeats the last row, so all the lines of a picked b lie inside it.
        rows_left = (!IS_B ? tile.rows_end(p) - tile.m : PICKED ? TILE_N : size_n(p) - tile.n) - row;
        if constexpr (PICKED) {
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++)
                picked_rows[pass] = pass * DOWN >= rows_left ? 0
                                    : IS_B                   ? b_row(p, tile, row + pass * DOWN)
                                                             : a_row(p, tile.m + row + pass * DOWN);
        } else {
            source += (IS_B ? tile.n : tile.m) * view.row_stride + line * line_stride;
        }
        offset = Shared::offset_of(row, k);
    }

    KM_METHOD bool has_line(int pass) const {
        return (pass + 1) * DOWN <= Shared::LINES || line + pass * DOWN < Shared::LINES;
    }

    KM_METHOD u8 *destination(u32 tile, int pass) const {
        return Shared::beyond(tile + offset, K_MAJOR ? pass * DOWN : 0, K_MAJOR ? 0 : pass * DOWN);
    }

    // How many elements of a pass's packet lie inside the operand.
    KM_METHOD int elements_inside(int pass) const {
        const int along = K_MAJOR ? k_left : rows_left;
        const int lines = along <= 0 ? 0 : K_MAJOR ? rows_left : k_left;
        const bool whole = (K_MAJOR && !RAGGED_K) || along >= PER_PACKET;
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

    // Starts one of `parts` equal parts of a stage.
    KM_METHOD void start(u32 tile, int part, int parts) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (pass * parts / PASSES != part)
                continue;
            const Element *from = source;
            if constexpr (PICKED)
                from += picked_rows[pass] * line_stride;
            else
                source += DOWN * line_stride;
            if (!has_line(pass))
                continue;
#if ASYNC_COPY
            copy_async(destination(tile, pass), reinterpret_cast<const u8 *>(from),
                       elements_inside(pass) * ELEMENT_BYTES);
#else
            held[pass] = fetch(from, elements_inside(pass));
#endif
        }
    }

    // Follows the last part, and moves on to the next stage.
    KM_METHOD void finish(u32 tile) {
#if !ASYNC_COPY
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            if (has_line(pass))
                *reinterpret_cast<Packet *>(destination(tile, pass)) = held[pass];
#endif
        source +=
            TILE_K * (K_MAJOR ? element_stride : line_stride) - (PICKED ? 0 : PASSES * DOWN * line_stride);
        k_left -= TILE_K;
    }
};

using ATile = SharedTile<TILE_M, A_K_MAJOR>;
using BTile = SharedTile<TILE_N, B_K_MAJOR>;
