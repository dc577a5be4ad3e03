// One stage of a packed b in shared memory: the codes of each octet of the tile, and then each one's scales.
#pragma once

#include "gemm/epilogue/epilogue.cuh"
#include "gemm/formats/packed.cuh"

// ROWS rows by DEPTH of K. A gate's halves alternate by octets, as a tile's columns do. Rows that alternate
// in the weight stay in its order.
template <int ROWS, int DEPTH> struct PackedTile {
    static constexpr int OCTETS = ROWS / 8;
    // Of one octet:
    static constexpr int CODE_BYTES = code_bytes(DEPTH);
    static constexpr int SCALE_BYTES = group_offset(DEPTH - 1) + B_GROUP_BYTES;
    static constexpr int SCALES_AT = OCTETS * CODE_BYTES, BYTES = OCTETS * (CODE_BYTES + SCALE_BYTES);
    static_assert(DEPTH % KM_CODE_BLOCK_K == 0 && SCALE_BYTES % 16 == 0);
    static_assert(B_GROUP < 128 || DEPTH == 64 || DEPTH % 128 == 0,
                  "a stage must be whole groups, or lie within one");

    // The row of b behind one column of the tile.
    struct Row {
        const u8 *codes, *scales; // of its octet
        u32 index;                // in the octet

        KM_METHOD Row(const u8 *tile, u32 column) {
            const u32 row = ALTERNATING ? TileColumn(column).n * 2 + TileColumn(column).branch : column;
            codes = tile + row / 8 * CODE_BYTES;
            scales = tile + SCALES_AT + row / 8 * SCALE_BYTES;
            index = row % 8;
        }

        // The row of a column that is a multiple of 16 further on, or of 8 unless rows alternate.
        KM_METHOD Row operator+(int columns) const {
            Row other = *this;
            other.codes += columns / 8 * CODE_BYTES;
            other.scales += columns / 8 * SCALE_BYTES;
            return other;
        }

        // The words that a lane takes of the stage's block-th 64 of K.
        struct alignas(8) Words {
            u32 word[2];
        };
        KM_METHOD Words words(u32 quad, int block) const {
            return reinterpret_cast<const Words *>(
                codes + code_offset(index, quad, 0))[block * KM_CODE_BLOCK_BYTES / 8];
        }

        // The scale at k of the block-th 64 of K, in a stage that has k_left of K from its start on. Past the
        // end of K, a group's scale is zero as loaded. One for all of K must be made so, or it could overflow
        // where a has only zeros.
        KM_METHOD Codes::Scale scale(int block, int k, int k_left) const {
            const int which = k / 32 % Codes::INTERLEAVED;
            k += block * KM_CODE_BLOCK_K;
            Codes::Scale found = Codes::read_scale(scales + group_offset(k - 32 * which), index, which);
            if (!B_GROUP && (!SHAPE_K || SHAPE_K % DEPTH) && k >= k_left)
                found.factors = 0;
            return found;
        }
    };
};
