// A packed 4-bit b in the tiled GEMM. Its bytes are copied to shared memory as they are, and each lane
// expands its own share as it reads them.
#pragma once

#include "gemm/formats/packed_tile.cuh"
#include "gemm/portable/operand.cuh"

using BTile = PackedTile<TILE_N, TILE_K>;

// One thread's share of the copying, with the members of Loader. Threads take the tile's packets in turn.
template <int THREADS> struct PackedLoader {
    static constexpr int PACKETS = BTile::BYTES / sizeof(Packet), PASSES = (PACKETS + THREADS - 1) / THREADS;

    const u8 *source[PASSES];
    int bytes_left[PASSES]; // of the octet's codes, or of its scales, from `source` on
    u32 offset;
    Packet in_transit[ASYNC_COPY ? 1 : PASSES];

    KM_METHOD u32 offset_of(int pass) const {
        return offset + pass * THREADS * sizeof(Packet);
    }

    KM_METHOD PackedLoader(const km_gemm_params &p, const Tile &tile, u32 thread)
        : offset(thread * sizeof(Packet)) {
        const int codes = code_bytes(size_k(p)), scales = int(8 * p.b.row_stride) - codes;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const bool is_code = offset_of(pass) < BTile::SCALES_AT;
            const u32 at = offset_of(pass) - (is_code ? 0 : BTile::SCALES_AT);
            const int octet = is_code ? at / BTile::CODE_BYTES : at / BTile::SCALE_BYTES;
            const int along = at - octet * (is_code ? BTile::CODE_BYTES : BTile::SCALE_BYTES);
            const int row =
                ALTERNATING ? smaller(2 * tile.n + 8 * octet, size_n(p) - 1) : b_row(p, tile, 8 * octet);
            source[pass] = address<const u8>(p.b, tile.batch, row / 8 * 8, 0) + (is_code ? 0 : codes) + along;
            bytes_left[pass] = (is_code ? codes : scales) - along;
        }
    }

    KM_METHOD void start(u32 tile, int slice, int slices) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (pass * slices / PASSES != slice || offset_of(pass) >= BTile::BYTES)
                continue;
            const bool inside = bytes_left[pass] > 0;
#if ASYNC_COPY
            copy_async(shared_memory() + tile + offset_of(pass), source[pass], inside ? sizeof(Packet) : 0);
#else
            // Word by word, or AMD's compiler keeps the array in memory.
            const Packet packet = inside ? *reinterpret_cast<const Packet *>(source[pass]) : Packet{};
            in_transit[pass] = {{packet.word[0], packet.word[1], packet.word[2], packet.word[3]}};
#endif
        }
    }

    KM_METHOD void finish(u32 tile) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (!ASYNC_COPY && offset_of(pass) < BTile::BYTES)
                *reinterpret_cast<Packet *>(shared_memory() + tile + offset_of(pass)) =
                    in_transit[ASYNC_COPY ? 0 : pass];
            const int step = offset_of(pass) < BTile::SCALES_AT ? BTile::CODE_BYTES : group_offset(TILE_K);
            source[pass] += step;
            bytes_left[pass] -= step;
        }
    }
};

// The pair of b's values at k and k + 1 of a stage, for a column of the tile. `k` is `first`, a constant
// multiple of 16, plus 8 * `pair`, plus 2 * `quad`.
KM_DEVICE u32 expanded_pair(u32 tile, u32 column, int first, u32 pair, u32 quad, int k_left) {
    const BTile::Row row(shared_memory() + tile, column);
    const u32 word = row.words(quad, first / KM_CODE_BLOCK_K).word[first / 32 % 2];
    return Codes::expand(word, first % 32 / 8 + pair,
                         row.scale(first / KM_CODE_BLOCK_K, first % KM_CODE_BLOCK_K + 8 * pair, k_left));
}
