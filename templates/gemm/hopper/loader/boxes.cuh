// The TMA boxes that make up an operand's share of a stage. src/ops/gemm/hopper/tensor_maps.c makes their
// maps.
#pragma once

#include "gemm/hopper/stage.cuh"
#include "primitives/tma.cuh"

// The rows of a that a tile loads. A group's tile may be short, and takes only as many boxes as cover it.
KM_DEVICE int loaded_rows(const km_gemm_params &p, const Tile &tile) {
    if (!GROUPED || K_BLOCKS > 1)
        return p.a_box_rows;
    return (u32(live_rows(p, tile)) + p.a_box_rows - 1) / p.a_box_rows * p.a_box_rows;
}

// Calls copy(offset in the stage, box) for each box of an operand's step-th stage. From the contiguous
// dimension outwards, the map is one of:
//
//   [row][K][1][batch]                     where the operand is not K-major
//   [128 bytes][row][K block][batch]       where one box holds the stage
//   [K][row][1][batch]                     where K has a partial block, whose tail TMA fills with zeros
//   [K][8 rows][branch][every eighth row]  for a gate's b, so that its branches arrive interleaved
template <typename X, typename Copy>
KM_DEVICE void for_each_box(const km_gemm_params &p, const Tile &tile, int step, Copy copy) {
    const void *map = p.tensor_maps[X::IS_B];
    const int row = X::IS_B ? tile.n : tile.m;
    const int batch = (X::IS_B ? p.b : p.a).batch_stride ? tile.batch : 0;
    if constexpr (!X::K_MAJOR) {
#pragma unroll
        for (int i = 0; i < X::ROWS; i += 64)
            copy(X::OFFSET + 16 * X::at(p, i, 0), Box{map, row + i, step * TILE_K, 0, batch});
    } else {
        const auto copy_rows = [&](int first) {
#pragma unroll
            for (int i = 0; i < (X::ONE_BOX ? 1 : K_BLOCKS); i++) {
                const u32 offset = X::OFFSET + 16 * X::at(p, 0, 4 * i) + first * 128;
                const int k = step * TILE_K + i * BLOCK_K;
                if constexpr (X::ONE_BOX)
                    copy(offset, Box{map, 0, row + first, step * K_BLOCKS, batch});
                else if constexpr (X::PER_OUTPUT == 1)
                    copy(offset, Box{map, k, row + first, 0, batch});
                else
                    copy(offset, Box{map, k, 0, 0, batch * p.b_octets_per_batch + row / 8});
            }
        };
        if constexpr (GROUPED && !X::IS_B && K_BLOCKS == 1) {
#pragma unroll 1
            for (int first = 0; first < live_rows(p, tile); first += p.a_box_rows)
                copy_rows(first);
        } else {
            copy_rows(0);
        }
    }
}

// The same for b. A packed one has a box of codes, from [words][K block][branch][octet], and one of scales,
// from [words][1][branch][octet].
template <typename Copy>
KM_DEVICE void for_each_b_box(const km_gemm_params &p, const Tile &tile, int step, Copy copy) {
#if B_FORMAT
    const int octet = tile.batch * p.b_octets_per_batch + tile.n / (ALTERNATING ? 4 : 8);
    copy(0, Box{p.tensor_maps[1], 0, step * K_BLOCKS, 0, octet});
    copy(BTile::SCALES_AT, Box{p.tensor_maps[3], group_offset(step * TILE_K) / 4, 0, 0, octet});
#else
    for_each_box<B>(p, tile, step, copy);
#endif
}

KM_DEVICE void prefetch_b_maps(const km_gemm_params &p) {
    prefetch_map(p.tensor_maps[1]);
    if constexpr (B::PACKED)
        prefetch_map(p.tensor_maps[3]);
}

// Run by one thread. The blocks of a cluster take turns to load b for all of them.
KM_DEVICE void load_b(const km_gemm_params &p, const Tile &tile, int step, Stage stage) {
    if (step % CLUSTER != cluster_rank())
        return;
    for_each_b_box(p, tile, step, [&](u32 offset, Box box) {
        if constexpr (CLUSTER == 1)
            load_box(stage.data(p) + offset, box, stage.full(), p.stream_b);
        else
            multicast_box(stage.data(p) + offset, box, stage.full(), p.stream_b, (1 << CLUSTER) - 1);
    });
}

#if B_FORMAT && !MAX_GROUPS
// Run by a warpgroup as the block begins: starts a packed b's first stage on its way to L2. TMA could do so
// only once it has fetched its tensor map, which takes about as long as the stage itself.
KM_DEVICE void prefetch_codes(const km_gemm_params &p) {
    constexpr int LINE = 128, LINES = BTile::CODE_BYTES / LINE;
    const Tile tile = own_tile(p, blockIdx.x);
    const int codes = code_bytes(size_k(p));
#pragma unroll
    for (u32 i = threadIdx.x % 128; i < BTile::OCTETS * (LINES + 1); i += 128) {
        const u32 octet = i / (LINES + 1), line = i % (LINES + 1);
        const int row =
            ALTERNATING ? min(2 * tile.n + 8 * int(octet), size_n(p) - 1) : b_row(p, tile, 8 * octet);
        prefetch_line(address<const u8>(p.b, 0, row & -8, 0) +
                      (line < LINES ? min(int(line) * LINE, codes) : codes));
    }
}
#endif

// Run by one thread: starts b on its way to L2 while the previous kernel drains. Unlike a load, this is safe
// even if that kernel is still writing b.
KM_DEVICE void prefetch_b(const km_gemm_params &p) {
    const u32 index = blockIdx.x / CLUSTER;
    if (GROUPED && index >= tile_count(p, schedule_table()))
        return;
    const Tile tile = own_tile(p, index);
    if (!GROUPED && tile.m > 0)
        return;
#pragma unroll 1
    for (int step = 0; step < p.prefetch_stages; step++)
        for_each_b_box(p, tile, step, [&](u32, Box box) { prefetch_box(box, p.stream_b && !GROUPED); });
}
