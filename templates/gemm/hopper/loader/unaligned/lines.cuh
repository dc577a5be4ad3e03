// Loading an operand that is contiguous along one dimension, but whose address or strides TMA cannot take.
//
// Its share of a stage is 128 lines of 128 bytes, each contiguous in global memory. cp.async copies only
// aligned packets of 16 bytes, so it fetches the nine that cover a line: eight into the line's place, and the
// last into a buffer of overhangs. Once they have landed, the line is shifted down to where it belongs.
// That drops the few bytes on either side of it, which may lie outside the operand.
#pragma once

#include "gemm/hopper/stage.cuh"
#include "primitives/async_copy.cuh"

constexpr int LINES = 128, LINE_PACKETS = 8;

// An operand's lines in one tile. If it is K-major, a line is one K block of one row. If it is transposed, a
// line is all the tile's rows at one k.
//
// Lines that are a multiple of 16 apart are misaligned by the same amount, as is a line in every stage.
template <typename X> struct Lines {
    using Element = typename X::Element;
    static_assert(X::ROWS == 64 && K_BLOCKS == 2);

    bool transposed;
    const u8 *first;
    i64 stride; // in bytes, from one line to the next
    int rows;

    static KM_METHOD bool exist(const km_gemm_params &p) {
        if constexpr (X::PACKED)
            return false;
        return X::is_transposed(p) || (X::EVENLY_SPACED && (X::IS_B ? p.b : p.a).column_stride == 1);
    }

    KM_METHOD Lines(const km_gemm_params &p, const Tile &tile) : transposed(X::is_transposed(p)) {
        const km_gemm_view &view = X::IS_B ? p.b : p.a;
        const int row = X::IS_B ? tile.n : tile.m;
        first = reinterpret_cast<const u8 *>(address<Element>(view, tile.batch, row, 0));
        stride = (transposed ? view.column_stride : view.row_stride) * i64(sizeof(Element));
        rows = min((X::IS_B ? size_n(p) : tile.rows_end(p)) - row, X::ROWS);
    }

    // In bytes, from the first line of a stage. Line LINES is the first of the next stage.
    KM_METHOD i64 distance(u32 line) const {
        return transposed ? line * stride : line % X::ROWS * stride + line / X::ROWS * 128;
    }
    KM_METHOD int misalignment(u32 line) const {
        return (u32(u64(first)) + u32(distance(line))) % sizeof(Packet);
    }
    // Rows past the edge are left as they are, since their sums are dropped.
    KM_METHOD bool is_needed(u32 line) const {
        return transposed || int(line % X::ROWS) < rows;
    }
    // How many bytes from a line's start on lie inside the operand, where k_left of K remain.
    KM_METHOD int bytes_inside(u32 line, int k_left) const {
        if (transposed)
            return int(line) < k_left ? rows * int(sizeof(Element)) : -int(sizeof(Packet));
        return min(k_left, 2 * TILE_K) * int(sizeof(Element)) - int(line / X::ROWS) * 128;
    }

    // Where a line's packet is in shared memory.
    static KM_METHOD u32 offset_of(const km_gemm_params &p, Stage stage, u32 line, u32 packet) {
        return packet == LINE_PACKETS
                   ? OVERHANGS_AT + ((stage.index * 2 + X::IS_B) * LINES + line) * sizeof(Packet)
                   : stage.offset(p) + X::OFFSET + swizzled<128>(line * 128 + packet * sizeof(Packet));
    }
};

// One thread's share of a warpgroup's copies: the same packet of every 16th line, and one line's overhang.
template <typename X> struct LineCopier {
    static constexpr int DOWN = 128 / LINE_PACKETS;
    const Lines<X> lines;
    const u32 line = threadIdx.x / LINE_PACKETS, packet = threadIdx.x % LINE_PACKETS;
    // How far each packet starts from its line's start, in bytes.
    const int along = int(packet * sizeof(Packet)) - lines.misalignment(line);
    const int overhang_along = 128 - lines.misalignment(threadIdx.x);
    const u8 *from = lines.first + lines.distance(line) + along;
    const u8 *overhang_from = lines.first + lines.distance(threadIdx.x) + overhang_along;

    KM_METHOD LineCopier(const km_gemm_params &p, const Tile &tile) : lines(p, tile) {}

    // bytes(line, along) says how much of a packet to read. The rest becomes zeros.
    template <typename Bytes> KM_METHOD void copy(const km_gemm_params &p, Stage stage, Bytes bytes) const {
        u8 *to = shared_memory() + lines.offset_of(p, stage, line, packet);
#pragma unroll
        for (u32 further = 0; further < LINES; further += DOWN)
            if (lines.is_needed(line + further))
                copy_async(to + further * 128, from + lines.distance(further), bytes(line + further, along));
        if (overhang_along < 128 && lines.is_needed(threadIdx.x))
            copy_async(shared_memory() + lines.offset_of(p, stage, threadIdx.x, LINE_PACKETS), overhang_from,
                       bytes(threadIdx.x, overhang_along));
    }

    // Starts the copies of a stage. Call it once for each step, in order. Away from the operand's edges, they
    // take a third of the instructions.
    KM_METHOD void load(const km_gemm_params &p, int step, Stage stage) {
        constexpr int WHOLE = sizeof(Packet);
        const int k_left = size_k(p) - step * TILE_K;
        if (k_left >= TILE_K + WHOLE && (!lines.transposed || lines.rows == X::ROWS))
            copy(p, stage, [](u32, int) { return WHOLE; });
        else
            copy(p, stage, [&](u32 own, int start) {
                return max(min(lines.bytes_inside(own, k_left) - start, WHOLE), 0);
            });
        from += lines.distance(LINES);
        overhang_from += lines.distance(LINES);
    }
};

// Moves a line that has landed down by `bytes`. Registers cannot be indexed, so its words move by selection.
template <typename X> KM_DEVICE void shift_line(const km_gemm_params &p, Stage stage, u32 line, int bytes) {
    constexpr int WORDS = 4 * LINE_PACKETS;
    const auto packet_at = [&](u32 packet) -> Packet & {
        return *reinterpret_cast<Packet *>(shared_memory() + Lines<X>::offset_of(p, stage, line, packet));
    };
    u32 words[WORDS + 4];
#pragma unroll
    for (int i = 0; i <= LINE_PACKETS; i++) {
        const Packet landed = packet_at(i);
#pragma unroll
        for (int j = 0; j < 4; j++)
            words[4 * i + j] = landed.word[j];
    }
#pragma unroll
    for (int i = 0; i < WORDS + 2; i++)
        words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < WORDS + 1; i++)
        words[i] = bytes & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; i < LINE_PACKETS; i++) {
        Packet shifted;
#pragma unroll
        for (int j = 0; j < 4; j++)
            shifted.word[j] = __funnelshift_r(words[4 * i + j], words[4 * i + j + 1], bytes % 4 * 8);
        packet_at(i) = shifted;
    }
}
