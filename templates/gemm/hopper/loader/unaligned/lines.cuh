// Loading an operand that is contiguous along one dimension, but whose address or strides TMA cannot take.
//
// Its share of a stage is 128 lines of 128 bytes, each contiguous in global memory. cp.async copies only
// aligned packets of 16 bytes, so it fetches the nine that cover a line: eight into the line's place, and the
// last into a buffer of overhangs. Once they have landed, the line is shifted down to where it belongs.
// That drops the bytes before its start, which may lie before the operand's. None past its end is read.
#pragma once

#include "gemm/hopper/stage.cuh"
#include "primitives/async_copy.cuh"

constexpr int LINES = 128, LINE_PACKETS = 8;

// An operand's lines in one stage. With K_MAJOR, a line is one K block of one row. Otherwise it is all the
// tile's rows at one k.
//
// Lines that are a multiple of 16 apart are misaligned by the same amount, so a thread takes only such lines.
template <typename X, bool K_MAJOR> struct Lines {
    static_assert(X::ROWS * K_BLOCKS == LINES && (K_MAJOR || X::ROWS * sizeof(Input) == 128));

    const u8 *first;
    i64 stride; // in bytes, from one line to the next
    int rows_left, k_left;
    u32 place, overhangs; // offsets in shared memory

    KM_METHOD Lines(const km_gemm_params &p, const Tile &tile, int step, Stage stage) {
        const km_gemm_view &view = X::IS_B ? p.b : p.a;
        const int row = X::IS_B ? tile.n : tile.m;
        first = reinterpret_cast<const u8 *>(address<Input>(view, tile.batch, row, step * TILE_K));
        stride = (K_MAJOR ? view.row_stride : view.column_stride) * i64(sizeof(Input));
        rows_left = min((X::IS_B ? size_n(p) : tile.rows_end(p)) - row, X::ROWS);
        k_left = min(size_k(p) - step * TILE_K, TILE_K);
        place = stage.offset(p) + X::OFFSET;
        overhangs = OVERHANGS_AT + (stage.index * 2 + X::IS_B) * LINES * sizeof(Packet);
    }

    KM_METHOD i64 distance(u32 line) const {
        return K_MAJOR ? line % X::ROWS * stride + line / X::ROWS * 128 : line * stride;
    }
    KM_METHOD int misalignment(u32 line) const {
        return (u32(u64(first)) + u32(distance(line))) % sizeof(Packet);
    }
    // Rows past the edge are left as they are, since their sums are dropped.
    KM_METHOD bool is_needed(u32 line) const {
        return !K_MAJOR || int(line % X::ROWS) < rows_left;
    }
    // How many bytes from a line's start on lie inside the operand. The rest become zeros.
    KM_METHOD int bytes_inside(u32 line) const {
        if constexpr (K_MAJOR)
            return k_left * int(sizeof(Input)) - int(line / X::ROWS) * 128;
        else
            return int(line) < k_left ? rows_left * int(sizeof(Input)) : -int(sizeof(Packet));
    }
    KM_METHOD u32 offset_of(u32 line, u32 packet) const {
        return packet == LINE_PACKETS ? overhangs + line * sizeof(Packet)
                                      : place + swizzled<128>(line * 128 + packet * sizeof(Packet));
    }

    // Starts the copy of one packet in each of PASSES lines, which are 16 apart.
    template <int PASSES> KM_METHOD void copy(u32 line, u32 packet) const {
        const int along = int(packet * sizeof(Packet)) - misalignment(line);
        const u8 *from = first + distance(line) + along;
        const u32 to = shared_address(shared_memory()) + offset_of(line, packet);
#pragma unroll
        for (u32 further = 0; further < 16 * PASSES; further += 16)
            if (is_needed(line + further))
                copy_async(to + further * 128, from + distance(further),
                           max(min(bytes_inside(line + further) - along, int(sizeof(Packet))), 0));
    }
};

// Run by a warpgroup.
template <typename X, bool K_MAJOR> KM_DEVICE void copy_lines(const Lines<X, K_MAJOR> &lines) {
    const u32 thread = threadIdx.x % 128;
    lines.template copy<LINES / 16>(thread / LINE_PACKETS, thread % LINE_PACKETS);
    if (lines.misalignment(thread))
        lines.template copy<1>(thread, LINE_PACKETS);
}

// The 16 bytes that start `bytes` into two consecutive packets. Registers cannot be indexed, so the words
// move by selection.
KM_DEVICE Packet shifted(Packet low, Packet high, int bytes) {
    u32 words[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
        words[i] = (i < 4 ? low : high).word[i % 4];
#pragma unroll
    for (int i = 0; i < 6; i++)
        words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; i++)
        words[i] = bytes & 4 ? words[i + 1] : words[i];
    Packet result;
#pragma unroll
    for (int i = 0; i < 4; i++)
        result.word[i] = __funnelshift_r(words[i], words[i + 1], bytes % 4 * 8);
    return result;
}

// Run by two warpgroups. A line stays within one warp, which reads all of it before it writes any.
template <typename X, bool K_MAJOR> KM_DEVICE void shift_lines(const Lines<X, K_MAJOR> &lines) {
    constexpr int DOWN = 256 / LINE_PACKETS, PASSES = LINES / DOWN;
    const u32 line = threadIdx.x % 256 / LINE_PACKETS, packet = threadIdx.x % LINE_PACKETS;
    const int bytes = lines.misalignment(line);
    if (!__any_sync(~0u, bytes && lines.is_needed(line)))
        return;
    const auto packet_at = [&](int pass, u32 index) -> Packet & {
        return *reinterpret_cast<Packet *>(shared_memory() + lines.offset_of(line + pass * DOWN, index));
    };
    Packet results[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
        results[pass] = shifted(packet_at(pass, packet), packet_at(pass, packet + 1), bytes);
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
        packet_at(pass, packet) = results[pass];
}
