// Loading an operand element by element, which serves any strides.
#pragma once

#include "gemm/hopper/stage.cuh"

// Run by a warpgroup. Neighbouring threads go along whichever dimension is closer in memory. Rows past the
// edge are left as they are.
template <typename X>
KM_DEVICE void copy_elements(const km_gemm_params &p, const Tile &tile, int first_k, Stage stage) {
    using Element = typename X::Element;
    constexpr int PER_WORD = 4 / sizeof(Element), AT_ONCE = (X::EVENLY_SPACED ? 64 : 32) / PER_WORD,
                  WORDS = 32 * K_BLOCKS;
    static_assert(128 % WORDS == 0 && 128 % X::ROWS == 0 && X::ROWS * WORDS / 128 % AT_ONCE == 0);
    const km_gemm_view &view = X::IS_B ? p.b : p.a;
    // The tile's rows are numbered from first_row on, and those from `end` on lie past the edge.
    const int first_row = X::IS_B ? tile.n : tile.m;
    const int end = !X::IS_B ? tile.rows_end(p) : BRANCHES == 1 ? size_n(p) : first_row + TILE_N;

    // The volatile read keeps the compiler from holding all that follows from it in registers between stages.
    int thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    thread &= 127;
    // An operand of one row has a row stride of 0.
    const bool along_k = view.column_stride <= view.row_stride || end == 1;
    const int row_step = along_k ? 128 / WORDS : 0, word_step = along_k ? 0 : 128 / X::ROWS;
    const i64 stride = row_step * view.row_stride + word_step * PER_WORD * view.column_stride;
    int row = along_k ? thread / WORDS : thread % X::ROWS;
    int word = along_k ? thread % WORDS : thread / X::ROWS;
    const Element *from = address<Element>(view, tile.batch, first_row + row, first_k + word * PER_WORD);
    u8 *to = shared_memory() + stage.offset(p) + X::OFFSET;
#pragma unroll 1
    for (int done = 0; done < X::ROWS * WORDS / 128 && first_row + row < end; done += AT_ONCE) {
        u32 values[AT_ONCE][PER_WORD];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++, from += stride) {
            const int own_row = row + i * row_step, own_k = (word + i * word_step) * PER_WORD;
            const bool inside = first_row + row + i * row_step < end;
            if (!X::EVENLY_SPACED && inside)
                from = address<Element>(view, tile.batch,
                                        X::IS_B ? b_row(p, tile, own_row) : a_row(p, tile.m + own_row),
                                        first_k + own_k);
            const int left = inside ? size_k(p) - first_k - own_k : 0;
#pragma unroll
            for (int j = 0; j < PER_WORD; j++)
                values[i][j] = j < left ? from[j * view.column_stride] : 0;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++, row += row_step, word += word_step) {
            u32 packed = 0;
#pragma unroll
            for (int j = 0; j < PER_WORD; j++)
                packed |= values[i][j] << j * 8 * sizeof(Element);
            const u32 offset = (u32(word) / 32 * X::ROWS + row) * 128 + u32(word) % 32 * 4;
            *reinterpret_cast<u32 *>(to + swizzled<128>(offset)) = packed;
        }
    }
}
