// True FP32 GEMM, for every architecture: each output is one chain of fused multiply-adds in order of K.
#include "gemm/portable/kernel.cuh"

// The rows of one operand that a lane multiplies, where LANES lanes share out a warp's ROWS. A lane reads
// DEPTH elements of K along the tile's lines: a packet from each row, or runs of rows at each K.
template <typename Shared, int ROWS, int LANES, int DEPTH> struct LaneRows {
    static constexpr int COUNT = ROWS / LANES;
    static constexpr int RUN = Shared::K_MAJOR ? 1 : COUNT % 4 == 0 ? 4 : COUNT % 2 == 0 ? 2 : 1;
    static_assert(ROWS % LANES == 0);

    KM_DEVICE int row(int position, int i) {
        return (i / RUN * LANES + position) * RUN + i % RUN;
    }

    // Where `read` leaves a row's element.
    KM_DEVICE int word(int i, int k) {
        return Shared::K_MAJOR ? i * DEPTH + k : k * COUNT + i;
    }

    template <int> KM_DEVICE void read(u32 *words, u32 offset, int first_k) {
        constexpr int ALONG_K = Shared::K_MAJOR ? DEPTH : 1;
#pragma unroll
        for (int k = 0; k < DEPTH; k += ALONG_K)
#pragma unroll
            for (int i = 0; i < COUNT; i += RUN)
                Shared::template read_line<RUN * ALONG_K>(words + word(i, k), offset, row(0, i), first_k + k);
    }
};

// The fragment is all of a warp's share of the tile. The lanes form a grid over it, and each multiplies its
// rows of a by its rows of b.
struct Fma {
    static constexpr int N = WARP_N, M = WARP_M, K = STEP_K < PER_PACKET ? STEP_K : PER_PACKET;
    static constexpr int LANES_M = M < KM_WARP / 8 ? M : KM_WARP / 8, LANES_N = KM_WARP / LANES_M;
    using B = LaneRows<BTile, N, LANES_N, K>;
    using A = LaneRows<ATile, M, LANES_M, K>;
    static constexpr int SUMS = B::COUNT * A::COUNT, B_WORDS = B::COUNT * K, A_WORDS = A::COUNT * K, GAIN = 1;

    // Every four consecutive lanes are a square of the grid, so they read only two packets of each operand.
    // NVIDIA's shared memory then serves a warp in two cycles, and otherwise in four.
    KM_DEVICE int position_n(int lane) {
        return lane / 4 % (LANES_N / 2) * 2 + lane % 2;
    }

    KM_DEVICE int position_m(int lane) {
        return lane / 4 / (LANES_N / 2) * 2 + lane / 2 % 2;
    }

    KM_DEVICE int sum_n(int lane, int i) {
        return B::row(position_n(lane), i / A::COUNT);
    }

    KM_DEVICE int sum_m(int lane, int i) {
        return A::row(position_m(lane), i % A::COUNT);
    }

    KM_DEVICE u32 b_offset(int first, int lane) {
        return BTile::offset_of(first + sum_n(lane, 0), 0);
    }

    KM_DEVICE u32 a_offset(int first, int lane) {
        return ATile::offset_of(first + sum_m(lane, 0), 0);
    }

    // The sums are visited back and forth, so that each FMA shares an operand with the last. A register file
    // cannot supply three new ones in a cycle.
    KM_DEVICE void multiply(float *sums, const u32 *b, const u32 *a) {
#pragma unroll
        for (int k = 0; k < K; k++)
#pragma unroll
            for (int i = 0; i < SUMS; i++) {
                const int n = i / A::COUNT, m = n % 2 ? A::COUNT - 1 - i % A::COUNT : i % A::COUNT;
                float &sum = sums[n * A::COUNT + m];
                sum = add_product(sum, bits_float(a[A::word(m, k)]), bits_float(b[B::word(n, k)]));
            }
    }
};

KM_KERNEL(THREADS, 1) gemm_fma(KM_PARAMS(km_gemm_params) p) {
    compute_tile<Fma>(p);
}
