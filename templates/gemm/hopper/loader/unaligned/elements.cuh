// Loading an operand element by element, which serves any strides.
#pragma once

#include "gemm/hopper/stage.cuh"

// An operand's share of a stage, in global memory.
template <typename Element> struct Source {
    const Element *first; // of row 0, if the rows are evenly spaced
    i64 row_stride, column_stride;
    int rows, columns; // that lie inside the operand
    bool along_k;      // its elements are closer along K than across it
};

// Run by a warpgroup. Neighbouring threads go along whichever dimension is closer in memory. Rows past the
// edge are left as they are. Unless the rows are EVENLY_SPACED, row_start(row) gives a row's first element.
template <bool EVENLY_SPACED, typename Element, typename RowStart>
KM_DEVICE void copy_rows(Source<Element> source, u32 destination, RowStart row_start) {
    constexpr int PER_WORD = 4 / sizeof(Element), AT_ONCE = (EVENLY_SPACED ? 64 : 32) / PER_WORD,
                  WORDS = 32 * K_BLOCKS, ROWS = TILE_M;
    static_assert(ROWS == TILE_N && 128 % WORDS == 0 && 128 % ROWS == 0 && ROWS * WORDS / 128 % AT_ONCE == 0);

    // The volatile read keeps the compiler from holding all that follows from it in registers between stages.
    int thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    thread &= 127;
    const int row_step = source.along_k ? 128 / WORDS : 0, word_step = source.along_k ? 0 : 128 / ROWS;
    const i64 stride = row_step * source.row_stride + word_step * PER_WORD * source.column_stride;
    int row = source.along_k ? thread / WORDS : thread % ROWS;
    int word = source.along_k ? thread % WORDS : thread / ROWS;
    const Element *from = source.first + row * source.row_stride + word * PER_WORD * source.column_stride;
    u8 *to = shared_memory() + destination;
#pragma unroll 1
    for (int done = 0; done < ROWS * WORDS / 128 && row < source.rows; done += AT_ONCE) {
        u32 values[AT_ONCE][PER_WORD];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++, from += stride) {
            const int own_row = row + i * row_step, own_k = (word + i * word_step) * PER_WORD;
            const bool inside = own_row < source.rows;
            if constexpr (!EVENLY_SPACED)
                if (inside)
                    from = row_start(own_row) + own_k * source.column_stride;
            const int left = inside ? source.columns - own_k : 0;
            const Element *next = from;
#pragma unroll
            for (int j = 0; j < PER_WORD; j++, next += source.column_stride)
                values[i][j] = j < left ? *next : 0;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++, row += row_step, word += word_step) {
            u32 packed = 0;
#pragma unroll
            for (int j = 0; j < PER_WORD; j++)
                packed |= values[i][j] << j * 8 * sizeof(Element);
            const u32 offset = (u32(word) / 32 * ROWS + row) * 128 + u32(word) % 32 * 4;
            *reinterpret_cast<u32 *>(to + swizzled<128>(offset)) = packed;
        }
    }
}

template <typename X>
KM_DEVICE Source<typename X::Element> source_of(const km_gemm_params &p, const Tile &tile, int first_k) {
    const km_gemm_view &view = X::IS_B ? p.b : p.a;
    // The tile's rows are numbered from first_row on, and those from `end` on lie past the edge.
    const int first_row = X::IS_B ? tile.n : tile.m;
    const int end = !X::IS_B ? tile.rows_end(p) : BRANCHES == 1 ? size_n(p) : first_row + TILE_N;
    // An operand of one row has a row stride of 0.
    const bool along_k = view.column_stride <= view.row_stride || end == 1;
    return {address<typename X::Element>(view, tile.batch, first_row, first_k),
            view.row_stride,
            view.column_stride,
            end - first_row,
            size_k(p) - first_k,
            along_k};
}

template <typename X>
KM_DEVICE void copy_operand(const km_gemm_params &p, const Tile &tile, int first_k, Stage stage) {
    copy_rows<X::EVENLY_SPACED>(source_of<X>(p, tile, first_k), stage.offset(p) + X::OFFSET, [&](int row) {
        return address<typename X::Element>(X::IS_B ? p.b : p.a, tile.batch,
                                            X::IS_B ? b_row(p, tile, row) : a_row(p, tile.m + row), first_k);
    });
}

// Copies b, or else a. Where they are alike, they share the code, which is a quarter of the kernel's.
template <typename X = B>
KM_DEVICE void copy_elements(const km_gemm_params &p, const Tile &tile, int first_k, Stage stage, bool of_b) {
    if constexpr (X::PACKED)
        copy_operand<A>(p, tile, first_k, stage);
    else if constexpr (A::EVENLY_SPACED && X::EVENLY_SPACED)
        copy_rows<true>(of_b ? source_of<X>(p, tile, first_k) : source_of<A>(p, tile, first_k),
                        stage.offset(p) + (of_b ? X::OFFSET : A::OFFSET), nullptr);
    else if (of_b)
        copy_operand<X>(p, tile, first_k, stage);
    else
        copy_operand<A>(p, tile, first_k, stage);
}
