// Many products of tiny matrices, or one with many short rows, which would leave most of a block's tile
// empty. A warp computes one fragment of the output straight from global memory, at any strides. It feeds the
// matrix unit as the tiled kernels do, so its bits are theirs.
#include "gemm/epilogue/terms.cuh"

KM_CONSTANT(USES_MFMA); // and not mma.sync

#if USES_MFMA
#include "primitives/mfma.cuh"
#else
#include "primitives/mma_sync.cuh"
#endif

// A row of a or b. What lies outside the operand reads as zero.
struct OperandRow {
    const element<A_DTYPE> *first;
    i64 stride;
    int length;

    KM_METHOD OperandRow(const km_gemm_params &p, const km_gemm_view &view, int batch, int row, int rows)
        : first(address<const element<A_DTYPE>>(view, batch, row, 0)), stride(view.column_stride),
          length(row < rows ? p.k : 0) {}

    KM_METHOD u32 bits(int k) const {
        return k < length ? first[k * stride] : 0;
    }

    KM_METHOD u32 pair(int k) const {
        return bits(k) | bits(k + 1) << 16;
    }
};

// A fragment has 16 columns, of which a lane holds SUMS sums. Their places are those of the matrix unit.
constexpr int SUMS = 4, FRAGMENT_N = KM_TINY_FRAGMENT_N, FRAGMENT_M = KM_WARP * SUMS / FRAGMENT_N;

KM_DEVICE int sum_m(int lane, int i) {
    return USES_MFMA ? lane % 16 : lane % 4 * 2 + i % 2;
}

KM_DEVICE int sum_n(int lane, int i) {
    return USES_MFMA ? lane / 16 * 4 + i : lane / 4 + i / 2 * 8;
}

KM_DEVICE void multiply(const km_gemm_params &p, const Tile &tile, int lane, float (&sums)[SUMS]) {
    const auto a_at = [&](int row) { return OperandRow(p, p.a, tile.batch, tile.m + row, p.m); };
    const auto b_at = [&](int row) { return OperandRow(p, p.b, tile.batch, tile.n + row, p.n); };
#if A_BITS == 32
#pragma unroll 2
    for (int k = 0; k < p.k; k++) {
#pragma unroll
        for (int i = 0; i < SUMS; i++)
            sums[i] = add_product(sums[i], bits_float(a_at(sum_m(lane, i)).bits(k)),
                                  bits_float(b_at(sum_n(lane, i)).bits(k)));
    }
#elif USES_MFMA
    const OperandRow a = a_at(lane % 16), b = b_at(lane % 16);
    for (int start = 0; start < p.k; start += 32) {
        for (int k = start + lane / 16 * 8, half = 0; half < 2; half++, k += 4)
            mfma<B_DTYPE, A_DTYPE>(sums, b.pair(k) | u64(b.pair(k + 2)) << 32,
                                   a.pair(k) | u64(a.pair(k + 2)) << 32);
    }
#else
    const OperandRow a = a_at(lane / 4), upper = b_at(lane / 4), lower = b_at(lane / 4 + 8);
#pragma unroll 1
    for (int start = 0; start < p.k; start += 16) {
        const int k = start + lane % 4 * 2;
        const u32 x[] = {upper.pair(k), lower.pair(k), upper.pair(k + 8), lower.pair(k + 8)};
        const u32 y[] = {a.pair(k), a.pair(k + 8)};
        mma_sync<B_DTYPE, A_DTYPE>(sums, x, y);
    }
#endif
}

KM_KERNEL(KM_TINY_THREADS, 4) gemm_tiny(KM_PARAMS(km_gemm_params) p) {
    const u32 index =
        (blockIdx.y * gridDim.x + blockIdx.x) * (KM_TINY_THREADS / KM_WARP) + threadIdx.x / KM_WARP;
    const int lane = threadIdx.x % KM_WARP;
    if (index >= p.tiles)
        return;
    const Tile tile = tile_at(p, nullptr, index, FRAGMENT_M, FRAGMENT_N);
    wait_for_previous_kernel();
    float sums[SUMS] = {};
    multiply(p, tile, lane, sums);
#pragma unroll
    for (int i = 0; i < SUMS; i++) {
        const int m = tile.m + sum_m(lane, i), n = tile.n + sum_n(lane, i);
        if (m < p.m && n < p.n)
            *address<element<OUT_DTYPE>>(p.out, tile.batch, m, n) = narrow<OUT_DTYPE>(
                finish(sums[i], 1.0f, bias_of_bits(p, load_bias_bits(p, tile, sum_n(lane, i)))));
    }
}
